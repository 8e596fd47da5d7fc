// From the coordinates of a vector of points to their taps, and back to their gradients.
#pragma once

#include "ffi/cpu/scatter.h"
#include "ffi/ops/sampling/op.h"

namespace jaxops::JAXOPS_VARIANT {

template <Interpolation kMode, int kRank>
void locate(const SampledMap& map, const Vec* coordinates, TapBlock& block) {
  constexpr int N = taps_of(kMode), kLayers = kRank == 3 ? N : 1;
  Mask pixels[3][N];
  Vec weights[3][N];
  JAXOPS_EACH(axis, kRank) {
    const Stencil<AllLanes> stencil(map.axes[axis], kMode, coordinates[axis]);
    JAXOPS_EACH(i, N) {
      pixels[axis][i] = stencil.pixel(map.axes[axis], kMode, i);
      weights[axis][i] = stencil.weight(kMode, i);
    }
  }
  auto join = [](Mask outer, int size, Mask inner) {
    return (outer | inner) < 0 ? Mask{} - 1 : outer * size + inner;
  };
  const int columns = map.axes[0].size, rows = map.axes[1].size;
  block.count = kLayers * N * N;
  for (int k = 0, tap = 0; k < kLayers; ++k) {
    for (int j = 0; j < N; ++j, tap += N) {
      const Mask line = kRank == 3 ? join(pixels[2][k], rows, pixels[1][j]) : pixels[1][j];
      const Vec share = kRank == 3 ? weights[2][k] * weights[1][j] : weights[1][j];
      JAXOPS_EACH(i, N) {
        store(block.pixels[tap + i], join(line, columns, pixels[0][i]));
        store(block.weights[tap + i], share * weights[0][i]);
      }
    }
  }
}

// `dots` has each tap's pixel times the cotangent.
template <Interpolation kMode, int kRank>
void differentiate(const SampledMap& map, const Vec* coordinates, const Vec* dots, Vec* gradients) {
  constexpr int N = taps_of(kMode);
  Vec weights[3][N], slopes[3][N], sums[3] = {};
  JAXOPS_EACH(axis, kRank) {
    const Stencil<AllLanes> stencil(map.axes[axis], kMode, coordinates[axis]);
    JAXOPS_EACH(i, N) {
      weights[axis][i] = stencil.weight(kMode, i);
      slopes[axis][i] = stencil.slope(kMode, i);
    }
  }
  for (int k = 0; k < (kRank == 3 ? N : 1); ++k) {
    for (int j = 0; j < N; ++j, dots += N) {
      Vec value{}, slope{};
      JAXOPS_EACH(i, N) value += weights[0][i] * dots[i], slope += slopes[0][i] * dots[i];
      const Vec layer = kRank == 3 ? weights[2][k] : splat(1.0f);
      sums[0] += layer * weights[1][j] * slope;
      sums[1] += layer * slopes[1][j] * value;
      if (kRank == 3) sums[2] += slopes[2][k] * weights[1][j] * value;
    }
  }
  JAXOPS_EACH(axis, kRank) gradients[axis] = kMode == Interpolation::kNearest ? Vec{} : sums[axis];
}

}  // namespace jaxops::JAXOPS_VARIANT
