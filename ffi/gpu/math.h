// Activations and their derivatives. NaN in gives NaN out.
#pragma once

#include "ffi/common/normal_tail.h"
#include "ffi/gpu/chunk.h"

namespace jaxops::gpu {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLog2E = 1.44269504f;

// Unlike `fmaxf`, it gives NaN if either is.
JAXOPS_DEVICE float larger(float a, float b) { return a > b || a != a ? a : b; }

JAXOPS_DEVICE float tail_argument(float x) { return fminf(fabsf(x), NormalTailFit::kEnd); }

// erfc(x / sqrt(2)) / 2 for a `tail_argument`.
JAXOPS_DEVICE float normal_tail(float x) {
  constexpr NormalTailFit kFit;
  float y = kFit.coefficients[0];
  JAXOPS_EACH(i, 8) y = y * x + kFit.coefficients[i + 1];
  return fast_exp2(y);
}

JAXOPS_DEVICE float relu(float x) { return x < 0.0f ? 0.0f : x; }
JAXOPS_DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(-kLog2E * x)); }

template <int N>
JAXOPS_DEVICE void activate(Activation activation, float (&x)[N]) {
  if (activation == Activation::kGelu) {
    JAXOPS_EACH(i, N) x[i] = relu(x[i]) - tail_argument(x[i]) * normal_tail(tail_argument(x[i]));
  } else if (activation == Activation::kRelu) {
    JAXOPS_EACH(i, N) x[i] = relu(x[i]);
  } else if (activation == Activation::kSilu) {
    JAXOPS_EACH(i, N) x[i] *= sigmoid(x[i]);
  } else if (activation == Activation::kGeluTanh) {
    JAXOPS_EACH(i, N) x[i] *= sigmoid(x[i] * (TanhGelu::kLinear + TanhGelu::kCubic * x[i] * x[i]));
  }
}

// The derivative of `activate`.
JAXOPS_DEVICE float slope(Activation activation, float x) {
  if (activation == Activation::kGelu) {
    const float size = tail_argument(x);
    const float below = normal_tail(size) - size * 0.39894228f * fast_exp2(-0.5f * kLog2E * x * x);
    return x < 0.0f ? below : 1.0f - below;
  }
  if (activation == Activation::kRelu) return x > 0.0f ? 1.0f : 0.0f;
  if (activation == Activation::kSilu) return sigmoid(x) * (1.0f + x * sigmoid(-x));
  if (activation == Activation::kGeluTanh) {
    const float near = x != x ? x : fminf(fmaxf(x, -TanhGelu::kEnd), TanhGelu::kEnd);
    const float cubic = TanhGelu::kCubic * near * near, u = near * (TanhGelu::kLinear + cubic);
    return sigmoid(u) * (1.0f + near * (TanhGelu::kLinear + 3.0f * cubic) * sigmoid(-u));
  }
  return 1.0f;
}

// The maximum of a 2x2 cell whose tokens are `right` and `down` elements apart.
template <class T>
JAXOPS_DEVICE Chunk<T> pool_cell(const T* first, Index right, Index down, int count) {
  Chunk<T> cell[4];
  JAXOPS_EACH(i, 4) cell[i] = Chunk<T>::load(first + i % 2 * right + i / 2 * down, count);
  auto peak = cell[0].floats();
  JAXOPS_EACH(other, 3) {
    const auto x = cell[other + 1].floats();
    JAXOPS_EACH(i, kPerChunk<T>) peak[i] = larger(peak[i], x[i]);
  }
  return Chunk<T>::of(peak);
}

}  // namespace jaxops::gpu
