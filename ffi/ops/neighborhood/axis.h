// Which keys each query of a neighbourhood attends to, along one axis.
//
// With a dilation, the pixels that are a multiple of it apart form a *phase*, and attend only to
// one another. *Positions* number the pixels phase by phase, so that every window is a range of
// them. Without a dilation, a position is a pixel.
#pragma once

#include "ffi/common/call.h"
#include "ffi/common/sampler.h"

namespace jaxops {

// Positions [first, end) of an axis.
struct Range {
  int first, end;

  JAXOPS_INLINE int size() const { return end - first; }
};

// A query's taps, on `length` keys from `first` on. Two bits for each of those count its taps, and
// they repeat after 16 keys.
struct AxisTaps {
  static constexpr uint32_t kOnce = 0x55555555;
  int first;
  uint32_t length, counts;

  JAXOPS_INLINE int at(int index) const {
    const uint32_t step = index - first;
    return step < length ? counts >> (2 * step & 31) & 3 : 0;
  }
  // Across scales, the number of taps.
  JAXOPS_INLINE int on_map() const {
    const uint32_t pairs = (counts & 0x33333333) + (counts >> 2 & 0x33333333);
    return ((pairs + (pairs >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
  }
};

// The two pixels around a point.
struct Between {
  int pixels[2];
  float share;  // Of the second.
  float slope;  // Of `share` by the point's coordinate.

  JAXOPS_INLINE int pixel(int i) const { return i ? pixels[1] : pixels[0]; }
  JAXOPS_INLINE float weight(int i) const { return i ? share : 1.0f - share; }
};

// The default is an axis of one pixel.
struct NeighborAxis {
  int fine = 1, coarse = 1;  // The pixels of the queries, and of the keys.
  int taps = 1, tile = 1;
  bool crosses_scales = false;
  // Within one map. A phase starts every `period` positions, which is a whole number of tiles.
  int dilation = 1, period = 1, stride = 1;
  bool is_causal = false;
  // Across scales. Taps lie `step` fine pixels apart, and `ratio` is that of `coarse` to `fine`.
  int step = 1;
  float ratio = 1.0f;
  bool shifts = true;

  // Axis `index` of `rank`.
  static NeighborAxis within_a_map(Call& call, Index size, int index, int rank) {
    auto option = [&](const char* name, Index least, Index most) {
      Index values[3];
      call.require(call.integers(name, least, most, values, 3) == rank,
                   "each option must have a value for each axis");
      return static_cast<int>(values[index]);
    };
    NeighborAxis axis;
    axis.taps = option("kernel_size", 1, kLongestSide);
    axis.dilation = option("dilation", 1, kLongestSide);
    axis.stride = option("stride", 1, kLongestSide);
    axis.is_causal = option("is_causal", 0, 1);
    call.require(Index{axis.taps} * axis.dilation <= size && size <= kLongestSide &&
                     axis.stride <= axis.taps,
                 "a dilated window must fit the map, and `stride` the window");
    axis.fine = axis.coarse = static_cast<int>(size);
    // A tile has 64 queries. In a short window of one axis, most of their scores would be wasted.
    axis.tile = rank == 3 ? 4 : rank == 2 ? 8 : axis.taps < 64 ? 32 : 64;
    axis.period = static_cast<int>(round_up(ceil_div(size, axis.dilation), axis.tile));
    return axis;
  }

  static NeighborAxis across_scales(Call& call, Index fine, Index coarse) {
    NeighborAxis axis;
    axis.crosses_scales = true;
    axis.taps = static_cast<int>(call.integer("kernel_size", 1, 15));
    axis.shifts = call.integer("shift", 0, 1);
    call.require(1 <= coarse && coarse <= fine && fine <= kLongestSide,
                 "the coarse map must not be empty, nor larger than the fine one");
    call.require(axis.taps % 2 && (!axis.shifts || axis.taps <= coarse),
                 "`kernel_size` must be odd, and fit");
    axis.fine = static_cast<int>(fine), axis.coarse = static_cast<int>(coarse);
    const int step = axis.step = axis.fine / axis.coarse;
    axis.ratio = static_cast<float>(coarse) / static_cast<float>(fine);
    // A tile that is a cell, or an even part of one, has no keys but its pixels' own.
    axis.tile = step < 6 ? 8 / step * step : 16;
    for (int side = 6; side <= 16; ++side) axis.tile = step % side ? axis.tile : side;
    axis.period = static_cast<int>(round_up(fine, axis.tile));
    return axis;
  }

  JAXOPS_INLINE int positions() const { return dilation * period; }
  JAXOPS_INLINE int tiles() const { return positions() / tile; }
  JAXOPS_INLINE int offsets() const { return 2 * taps - 1; }

  // The pixel at a position.
  JAXOPS_INLINE int place(int position) const {
    return dilation == 1 ? position : position % period * dilation + position / period;
  }
  // The pixels of a position's phase. Some positions after them have none.
  JAXOPS_INLINE Range phase_of(int position) const {
    if (dilation == 1) return {0, fine};
    const int phase = position / period;
    return {phase * period, phase * period + (fine - phase + dilation - 1) / dilation};
  }
  // The last tile of a short phase may be empty.
  JAXOPS_INLINE Range pixels_of(int index) const {
    return {index * tile, static_cast<int>(min(phase_of(index * tile).end, (index + 1) * tile))};
  }

  JAXOPS_INLINE AxisTaps taps_of(int position) const {
    if (crosses_scales) return taps_across_scales(position);
    const Range window = window_of(position);
    return {window.first, static_cast<uint32_t>(window.size()), AxisTaps::kOnce};
  }

  // Holds the taps of all of `pixels`. Both its ends rise with theirs.
  JAXOPS_INLINE Range span_of(Range pixels) const {
    if (pixels.size() == 0) return pixels;
    if (!crosses_scales) return {window_of(pixels.first).first, window_of(pixels.end - 1).end};
    Index low = pixels.first - taps / 2 * step, high = pixels.end - 1 + taps / 2 * step;
    if (shifts) low = min(low, fine - taps * step), high = max(high, taps * step - 1);
    return {coarse_of(max(low, 0)), coarse_of(min(high, fine - 1)) + 1};
  }

  // The tiles that may have a tap among `keys`, which lie in one phase.
  JAXOPS_INLINE Range tiles_that_reach(Range keys) const {
    const Range phase = phase_of(keys.first);
    Index low = keys.first, high = keys.end, reach = taps / 2 * step + stride / 2;
    if (crosses_scales) low = low * fine / coarse, high = ceil_div(high * fine, coarse);
    if (is_causal) {
      high += taps - 1, reach = 0;
    } else if (shifts) {
      if (low < phase.first + taps * step) low = phase.first;
      if (high > phase.end - taps * step) high = phase.end;
    }
    return {static_cast<int>(max(low - reach, phase.first)) / tile,
            static_cast<int>(min(high + reach, phase.end) - 1) / tile + 1};
  }

  // For a coordinate that spans the fine map from 0 to 1, and is clamped to it. NaN gives pixel 0.
  JAXOPS_INLINE Between around(float coordinate) const {
    const SampledAxis axis{fine, Padding::kBorder, 0.0f, static_cast<float>(fine), -0.5f};
    const Stencil<OneLane> stencil(axis, Interpolation::kLinear, coordinate);
    const int first = stencil.around().first();
    return {{first, first + (first + 1 < fine)},
            stencil.around().share,
            stencil.slope(Interpolation::kLinear, 1)};
  }

 private:
  // NATTEN's rule: each run of `stride` queries takes the window of its leader.
  JAXOPS_INLINE Range window_of(int position) const {
    const Range phase = phase_of(position);
    const int run = stride == 1 ? position : position - (position - phase.first) % stride;
    const Index leader = min(run + (is_causal ? stride - 1 : stride / 2), phase.end - 1);
    if (is_causal) return {static_cast<int>(max(leader - taps + 1, phase.first)), position + 1};
    const int first = static_cast<int>(max(min(leader - taps / 2, phase.end - taps), phase.first));
    return {first, first + taps};
  }

  // PyTorch's "nearest-exact", whose f32 rounding decides the pixels that lie on a cell's edge.
  // That rounding moves a pixel's centre by less than half a pixel, so the result is on the map.
  JAXOPS_INLINE int coarse_of(Index pixel) const {
    return static_cast<int>((static_cast<float>(static_cast<int>(pixel)) + 0.5f) * ratio);
  }

  JAXOPS_INLINE AxisTaps taps_across_scales(int pixel) const {
    int from = pixel - taps / 2 * step, count = taps;
    const int lowest = pixel % step, highest = pixel + (fine - 1 - pixel) / step * step;
    if (shifts) from = static_cast<int>(max(lowest, min(from, highest - (taps - 1) * step)));
    if (from < lowest) count -= (lowest - from) / step, from = lowest;
    AxisTaps result{coarse_of(from), 16, 0};
    JAXOPS_ROLLED
    for (; count > 0 && from <= highest; --count, from += step) {
      result.counts += 1u << 2 * (coarse_of(from) - result.first);
    }
    return result;
  }
};

}  // namespace jaxops
