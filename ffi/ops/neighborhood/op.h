// Cross-scale neighbourhood attention. An item is one image. docs/naf.md has the definitions.
//
// The fine map is cut into *tiles*. The windows of a tile's pixels all lie in one rectangle of
// keys, its *span*, so a tile is ordinary attention in which a key may count several times.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// Indices [first, end) of an axis.
struct Range {
  int first, end;

  JAXOPS_INLINE int size() const { return end - first; }
};

// A fine pixel's taps along one axis. Two bits for each coarse index from `first` on count them.
struct AxisTaps {
  int first;
  uint32_t counts;

  JAXOPS_INLINE int at(int index) const {
    const uint32_t step = index - first;
    return step < 16 ? counts >> 2 * step & 3 : 0;
  }
  JAXOPS_INLINE int on_map() const {
    const uint32_t pairs = (counts & 0x33333333) + (counts >> 2 & 0x33333333);
    return ((pairs + (pairs >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
  }
};

// The two pixels around a point along one axis.
struct Between {
  int pixels[2];
  float share;  // Of the second.
  float slope;  // Of `share` by the point's coordinate.

  JAXOPS_INLINE int pixel(int i) const { return i ? pixels[1] : pixels[0]; }
  JAXOPS_INLINE float weight(int i) const { return i ? share : 1.0f - share; }
};

struct NeighborAxis {
  static constexpr Index kLongest = 1 << 22;  // So that f32 holds a pixel's number, and its halves.
  int fine, coarse, taps, step, tile;
  float ratio;  // Of `coarse` to `fine`.
  bool shifts;

  NeighborAxis() = default;
  NeighborAxis(Call& call, Index fine_, Index coarse_)
      : fine(static_cast<int>(fine_)),
        coarse(static_cast<int>(coarse_)),
        taps(static_cast<int>(call.integer("kernel_size", 1, 15))),
        shifts(call.integer("shift", 0, 1)) {
    call.require(1 <= coarse_ && coarse_ <= fine_ && fine_ <= kLongest,
                 "the coarse map must not be empty, nor larger than the fine one");
    call.require(taps % 2 && (!shifts || taps <= coarse), "`kernel_size` must be odd, and fit");
    step = fine / coarse;
    ratio = static_cast<float>(coarse) / static_cast<float>(fine);
    // A tile that is a cell, or an even part of one, has no keys but its pixels' own.
    tile = step < 6 ? 8 / step * step : 16;
    for (int side = 6; side <= 16; ++side) tile = step % side ? tile : side;
  }

  JAXOPS_INLINE int tiles() const { return (fine + tile - 1) / tile; }
  JAXOPS_INLINE Range pixels_of(int index) const {
    return {index * tile, static_cast<int>(min(fine, (index + 1) * tile))};
  }
  // PyTorch's "nearest-exact", whose f32 rounding decides the pixels that lie on a cell's edge.
  // That rounding moves a pixel's centre by less than half a pixel, so the result is on the map.
  JAXOPS_INLINE int coarse_of(Index pixel) const {
    return static_cast<int>((static_cast<float>(static_cast<int>(pixel)) + 0.5f) * ratio);
  }

  JAXOPS_INLINE AxisTaps taps_of(int pixel) const {
    int from = pixel - taps / 2 * step, count = taps;
    const int lowest = pixel % step, highest = pixel + (fine - 1 - pixel) / step * step;
    if (shifts) from = static_cast<int>(max(lowest, min(from, highest - (taps - 1) * step)));
    if (from < lowest) count -= (lowest - from) / step, from = lowest;
    AxisTaps result{coarse_of(from), 0};
    JAXOPS_ROLLED
    for (; count > 0 && from <= highest; --count, from += step) {
      result.counts += 1u << 2 * (coarse_of(from) - result.first);
    }
    return result;
  }

  // Holds the taps of all of `pixels`. Both its ends rise with theirs.
  JAXOPS_INLINE Range span_of(Range pixels) const {
    Index low = pixels.first - taps / 2 * step, high = pixels.end - 1 + taps / 2 * step;
    if (shifts) low = min(low, fine - taps * step), high = max(high, taps * step - 1);
    return {coarse_of(max(low, 0)), coarse_of(min(high, fine - 1)) + 1};
  }

  // The tiles that may have a tap among `keys`.
  JAXOPS_INLINE Range tiles_that_reach(Range keys) const {
    Index low = Index{keys.first} * fine / coarse, high = ceil_div(Index{keys.end} * fine, coarse);
    if (shifts && low < taps * step) low = 0;
    if (shifts && high > fine - taps * step) high = fine;
    return {static_cast<int>(max(low - taps / 2 * step, 0)) / tile,
            static_cast<int>(min(high + taps / 2 * step, fine) - 1) / tile + 1};
  }

  // NaN gives pixel 0.
  JAXOPS_INLINE Between around(float coordinate) const {
    const float x = coordinate * static_cast<float>(fine) - 0.5f, last = fine - 1.0f;
    const float inside = x > 0.0f ? x < last ? x : last : 0.0f;
    const int first = static_cast<int>(inside);
    return {{first, first + (first + 1 < fine)},
            inside - static_cast<float>(first),
            x >= 0.0f && x < last ? static_cast<float>(fine) : 0.0f};
  }
};

// Corner c of a point is at (down.pixel(c / 2), across.pixel(c % 2)).
struct Corners {
  Between down, across;
  bool is_nan;

  JAXOPS_INLINE float weight(int c) const { return down.weight(c / 2) * across.weight(c % 2); }
  // The weight's derivatives by u and v.
  JAXOPS_INLINE float by_u(int c) const {
    return down.weight(c / 2) * (c % 2 ? across.slope : -across.slope);
  }
  JAXOPS_INLINE float by_v(int c) const {
    return across.weight(c % 2) * (c / 2 ? down.slope : -down.slope);
  }
};

// What the four kernels share. Without `uv`, each fine pixel has a row of `out` or `cotangent`.
struct Neighborhood {
  static constexpr Index kMostPixels = 1 << 29, kMostPoints = 1 << 28, kWidest = 1 << 20;
  Tensor q, k, v, uv, out, cotangent, d_q, d_k, d_v, d_uv;
  NeighborAxis down, across;
  Index items;
  int heads, width, value_width, points;
  float scale;
  bool samples;

  Neighborhood(Call& call, bool samples_, bool is_backward)
      : items(call.items()), samples(samples_) {
    q = call.input("q", "YXhd");
    k = call.input("k", "yxhd");
    v = call.input("v", "yxhe");
    uv = out = cotangent = d_q = d_k = d_v = d_uv = {{}, 1, {1}, {0}};
    if (samples) uv = call.input("uv", "n2");
    down = {call, call.size('Y'), call.size('y')};
    across = {call, call.size('X'), call.size('x')};
    call.require(Index{down.fine} * across.fine <= kMostPixels &&
                     max(call.size('h'), max(call.size('d'), call.size('e'))) <= kWidest &&
                     (!samples || call.size('n') <= kMostPoints),
                 "there are too many pixels, heads, channels or points");
    heads = static_cast<int>(call.size('h'));
    width = static_cast<int>(call.size('d'));
    value_width = static_cast<int>(call.size('e'));
    points = samples ? static_cast<int>(call.size('n')) : 0;
    scale = 1.0f / __builtin_sqrtf(static_cast<float>(max(width, 1)));
    const char* result = samples ? "nhe" : "YXhe";
    if (!is_backward) {
      out = call.output("out", result);
      return;
    }
    cotangent = call.input("cotangent", result);
    d_q = call.optional_output("q", "YXhd");
    d_k = call.optional_output("k", "yxhd");
    d_v = call.optional_output("v", "yxhe");
    if (samples) d_uv = call.optional_output("uv", "n2");
  }

  JAXOPS_INLINE int tiles() const { return down.tiles() * across.tiles(); }
  JAXOPS_INLINE int tile_of(int y, int x) const {
    return y / down.tile * across.tiles() + x / across.tile;
  }
  JAXOPS_INLINE Corners point_at(float u, float v_) const {
    return {down.around(v_), across.around(u), u != u || v_ != v_};
  }
};

template <bool kSamples>
struct NeighborhoodForward : Neighborhood {
  explicit NeighborhoodForward(Call& call) : Neighborhood(call, kSamples, false) {}
};

template <bool kSamples>
struct NeighborhoodBackward : Neighborhood {
  explicit NeighborhoodBackward(Call& call) : Neighborhood(call, kSamples, true) {}
};

using NeighborhoodUpsample = NeighborhoodForward<false>;
using NeighborhoodSample = NeighborhoodForward<true>;
using NeighborhoodUpsampleBackward = NeighborhoodBackward<false>;
using NeighborhoodSampleBackward = NeighborhoodBackward<true>;

}  // namespace jaxops

#define JAXOPS_NEIGHBORHOOD_KERNELS(X)                        \
  X(neighborhood_sample, NeighborhoodSample)                  \
  X(neighborhood_sample_backward, NeighborhoodSampleBackward) \
  X(neighborhood_upsample, NeighborhoodUpsample)              \
  X(neighborhood_upsample_backward, NeighborhoodUpsampleBackward)
