// Bilinear samples of a pyramid, on a GPU.
#pragma once

#include "ffi/gpu/math.h"
#include "ffi/ops/deformable/op.h"

namespace jaxops::gpu {

struct Point {
  float x, y, weight;
};

// Where a point lies in its level. Corners run (top left, top right, bottom left, bottom right).
struct Cell {
  Interval<OneLane> x, y;
  int corners = 0;  // A bit for each that counts.

  JAXOPS_DEVICE Cell(const Level& level, bool is_discrete, float u, float v) {
    const float w = static_cast<float>(level.columns), h = static_cast<float>(level.rows);
    x = interval_at<OneLane>(u, w, is_discrete), y = interval_at<OneLane>(v, h, is_discrete);
    const int columns = (x.has(0, w) ? 0b0101 : 0) | (x.has(1, w) ? 0b1010 : 0);
    const int rows = (y.has(0, h) ? 0b0011 : 0) | (y.has(1, h) ? 0b1100 : 0);
    corners = columns & rows & (is_discrete ? 0b0001 : 0b1111);
  }

  JAXOPS_DEVICE bool has(int k) const { return corners >> k & 1; }
  JAXOPS_DEVICE float share(int k) const { return y.weight(k / 2) * x.weight(k % 2); }
  JAXOPS_DEVICE int pixel(const Level& level, int k) const {
    return level.first_pixel + (y.first() + k / 2) * level.columns + x.first() + k % 2;
  }

  // `first` is a chunk of pixel 0, and pixels lie `stride` apart. Corners that do not count are
  // zeros.
  template <class T>
  JAXOPS_DEVICE void read(const Level& level, const T* first, Index stride, int count,
                          Chunk<T> (&chunks)[4]) const {
    if (count >= kPerChunk<T> && stride % kPerChunk<T> == 0 && Chunk<T>::is_aligned(first)) {
      JAXOPS_EACH(k, 4)
        chunks[k] = has(k) ? Chunk<T>::at(first + pixel(level, k) * stride) : Chunk<T>{};
    } else {
      JAXOPS_EACH(k, 4)
        chunks[k] = Chunk<T>::gather(first + pixel(level, k) * stride, 1, has(k) ? count : 0);
    }
  }
};

// A row of `locations` and one of `weights`.
struct PointRow {
  Pointer pairs, weights;

  JAXOPS_DEVICE PointRow(const DeformableInput& op, Index item, Index row)
      : pairs(op.locations[item] + row * op.points * 2),
        weights(op.weights[item] + row * op.points) {}

  JAXOPS_DEVICE Point operator()(int t) const {
    return {load_one(pairs, 2 * t, true), load_one(pairs, 2 * t + 1, true),
            load_one(weights, t, true)};
  }
};

// One chunk of a head's weighted samples at each `point(t)`.
template <class T, class Points>
JAXOPS_DEVICE Chunk<T> sample(const Pyramid& op, const T* first, int count, const Points& point) {
  Floats<kPerChunk<T>> sum{};
  // A point is read a step ahead, so that its corners' loads do not wait for it.
  Point next = op.points > 0 ? point(0) : Point{};
  JAXOPS_ROLLED
  for (int l = 0; l < op.depth; ++l) {
    const Level& level = op.levels[l];
    JAXOPS_ROLLED
    for (int t = level.first_point; t < level.first_point + level.points; ++t) {
      const Point p = next;
      next = point(t + 1 < op.points ? t + 1 : t);
      const Cell cell(level, op.is_discrete, p.x, p.y);
      Chunk<T> corners[4];
      cell.read(level, first, op.heads * op.width, count, corners);
      JAXOPS_EACH(k, 4) {
        const float scale = cell.has(k) ? cell.share(k) * p.weight : 0.0f;
        const auto x = corners[k].floats();
        JAXOPS_EACH(i, kPerChunk<T>) sum[i] += scale * x[i];
      }
    }
  }
  return Chunk<T>::of(sum);
}

}  // namespace jaxops::gpu
