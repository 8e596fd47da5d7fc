// Samples of a map at lists of points, and their gradients, on a GPU.
#pragma once

#include "ffi/gpu/scatter.h"
#include "ffi/ops/sampling/op.h"

namespace jaxops::gpu {

struct GridPoint {
  Stencil<OneLane> stencils[3];
  float factor;
};

// Each item has `lists` of `count` points, and each list samples its own `width` channels. A grid
// is one list. A tap of a convolution has one for each group of offsets.
struct PointLists {
  SampledMap map;
  Tensor coordinates, factors;  // The factors may be absent.
  Index count, lists, width;
  // A point's number among those is `(point * lists + list) * spacing + start`.
  Index spacing = 1, start = 0;
  // A convolution adds the place of that tap, for the output pixel that the point belongs to.
  TapAxis across{}, down{};
  Divisor line{};
  Index tap_x = 0, tap_y = 0;

  JAXOPS_DEVICE Index number(Index list, Index point) const {
    return (point * lists + list) * spacing + start;
  }

  JAXOPS_DEVICE GridPoint read(Index item, Index list, Index point) const {
    const Index at = number(list, point), x = line.split(point);
    const Pointer given = coordinates[item] + at * map.rank;
    const float origins[] = {across.place(x, tap_x), down.place(point, tap_y), 0.0f};
    GridPoint result;
    JAXOPS_EACH(axis, 3) {
      const float coordinate = origins[axis] + load_one(given, axis, axis < map.rank);
      result.stencils[axis] = {map.axes[axis], mode_along(axis), coordinate};
    }
    result.factor = factors ? load_one(factors[item] + at, 0, true) : 1.0f;
    return result;
  }

  // A plane's one layer is sampled at its centre, with a single tap.
  JAXOPS_DEVICE Interpolation mode_along(int axis) const {
    return axis < 2 || map.rank == 3 ? map.mode : Interpolation::kNearest;
  }
  JAXOPS_DEVICE int pixel(const GridPoint& p, int axis, int tap) const {
    return p.stencils[axis].pixel(map.axes[axis], mode_along(axis), tap);
  }
  JAXOPS_DEVICE float weight(const GridPoint& p, int axis, int tap) const {
    return p.stencils[axis].weight(mode_along(axis), tap);
  }
  JAXOPS_DEVICE float slope(const GridPoint& p, int axis, int tap) const {
    return p.stencils[axis].slope(mode_along(axis), tap);
  }

  // Calls `body(values, i, j, k)` with `n` channels of each tap that is on the map. `first` is
  // those channels of pixel 0. Two taps at a time are read together.
  template <class T, class Body>
  JAXOPS_DEVICE void for_each_tap(const GridPoint& p, const T* first, int n,
                                  const Body& body) const {
    const int taps = taps_of(map.mode);
    JAXOPS_ROLLED
    for (int k = 0; k < taps_of(mode_along(2)); ++k) {
      JAXOPS_ROLLED
      for (int j = 0; j < taps; ++j) {
        const int z = pixel(p, 2, k), y = pixel(p, 1, j);
        if ((z | y) < 0) continue;
        const T* row = first + Index{(z * map.axes[1].size + y) * map.axes[0].size} * map.channels;
        JAXOPS_ROLLED
        for (int i = 0; i < taps; i += 2) {
          const int xs[] = {pixel(p, 0, i), taps > 1 ? pixel(p, 0, i + 1) : -1};
          Chunk<T> chunks[2] = {};
          JAXOPS_EACH(t, 2) {
            if (xs[t] >= 0) chunks[t] = Chunk<T>::load(row + xs[t] * map.channels, n);
          }
          JAXOPS_EACH(t, 2) {
            if (xs[t] >= 0) body(chunks[t].floats(), i + t, j, k);
          }
        }
      }
    }
  }

  // For the sort of scatter.h: a point's cell. One with no tap on the map has the cell after the
  // last.
  JAXOPS_DEVICE int operator()(Index item, Index list, int point) const {
    const GridPoint p = read(item, list, point);
    int cell = 0;
    bool has_taps = true;
    JAXOPS_EACH(i, 3) {
      const int axis = 2 - i, size = map.axes[axis].size, taps = taps_of(mode_along(axis));
      bool is_on = false;
      JAXOPS_ROLLED
      for (int tap = 0; tap < taps; ++tap) is_on |= pixel(p, axis, tap) >= 0;
      has_taps &= is_on;
      cell = cell * size + cell_of(p.stencils[axis].around(), size);
    }
    return has_taps ? cell : static_cast<int>(map.pixels);
  }

  JAXOPS_DEVICE Term term(Index item, Index list, int point, Pixel at) const {
    const GridPoint p = read(item, list, point);
    const int wanted[] = {at.x, at.y, at.z};
    Term result{true, p.factor, (point * lists + list) * width};
    JAXOPS_EACH(axis, 3) {
      float sum = 0.0f;
      bool is_tap = false;
      JAXOPS_ROLLED
      for (int tap = 0; tap < taps_of(mode_along(axis)); ++tap) {
        if (pixel(p, axis, tap) == wanted[axis]) is_tap = true, sum += weight(p, axis, tap);
      }
      result.counts &= is_tap;
      result.weight *= sum;
    }
    return result;
  }
};

// Rows of samples and of their gradients lie point by point, and within a point list by list.
void sample_points(const Context& context, const PointLists& points, Index items,
                   const Tensor& out);

// The gradients of the coordinates and the factors. Either may be absent.
void differentiate_points(const Context& context, const PointLists& points, Index items,
                          const Tensor& terms, const Tensor& d_coordinates,
                          const Tensor& d_factors);

SortedLists room_to_sort(Context& context, const PointLists& points, Index items);
// out = before + the map's gradient.
void scatter_points(const Context& context, const PointLists& points, Index items,
                    const SortedLists& sorted, const Tensor& terms, const Tensor& before,
                    const Tensor& out);

}  // namespace jaxops::gpu
