// Weighted sums of a map's pixels. Lanes run along the points to find their taps, and then along
// the channels, which are contiguous, so a tap takes plain loads and no gather.
#pragma once

#include "ffi/common/sampler.h"
#include "ffi/cpu/elements.h"
#include "ffi/cpu/rows.h"

namespace jaxops::JAXOPS_VARIANT {

struct AllLanes {
  using Real = Vec;
  using Int = Mask;

  static JAXOPS_INLINE Mask to_int(Vec x) { return __builtin_convertvector(x, Mask); }
  static JAXOPS_INLINE Vec floor(Vec x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return _mm256_floor_ps(x);
#else
    const Mask truncated = to_int(x);
    return __builtin_convertvector(truncated + (__builtin_convertvector(truncated, Vec) > x), Vec);
#endif
  }
};

// The taps of one point, which lie `step` apart. A pixel of -1 counts for nothing.
struct Taps {
  const int32_t* pixels;
  const float* weights;
  Index count, step;
};

// Those of up to kLanes points.
struct TapBlock {
  static constexpr int kMost = 64;
  int count;
  int32_t pixels[kMost][kLanes];
  float weights[kMost][kLanes];

  // `kCount` is the count, where the caller knows it.
  template <int kCount = 0>
  JAXOPS_INLINE Taps of(Index point) const {
    return {&pixels[0][0] + point, &weights[0][0] + point, kCount ? kCount : count, kLanes};
  }
};

template <int kDistance = kLanes / 2>
JAXOPS_INLINE int32_t largest_lane(Mask v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    const Mask other = (Mask)swap_lanes<kDistance>((Vec)v);
    return largest_lane<kDistance / 2>(v > other ? v : other);
  }
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `body(Count<vectors>, channel)` for runs of up to four vectors that cover `n` channels.
template <class Body>
JAXOPS_INLINE void in_runs(Index n, const Body& body) {
  Index channel = 0;
  for (; channel + 3 * kLanes < n; channel += 4 * kLanes) body(Count<4>{}, channel);
  if (channel + kLanes < n) body(Count<2>{}, channel), channel += 2 * kLanes;
  if (channel < n) body(Count<1>{}, channel);
}

template <int... I>
JAXOPS_INLINE void split_pairs(const float* pairs, Vec& x, Vec& y,
                               std::integer_sequence<int, I...>) {
  const Vec low = load(pairs), high = load(pairs + kLanes);
  x = shuffle<(2 * I)...>(low, high);
  y = shuffle<(2 * I + 1)...>(low, high);
}

template <int... I>
JAXOPS_INLINE void join_pairs(Vec x, Vec y, float* pairs, std::integer_sequence<int, I...>) {
  store(pairs, shuffle<(I / 2 + I % 2 * kLanes)...>(x, y));
  store(pairs + kLanes, shuffle<(kLanes / 2 + I / 2 + I % 2 * kLanes)...>(x, y));
}

// Lane `i` of the result is the sum of the lanes of `rows[i]`.
template <int kSide, int... I>
JAXOPS_INLINE Vec sum_each(Vec (&rows)[kLanes], std::integer_sequence<int, I...> lanes) {
  JAXOPS_EACH(r, kSide) {
    const Vec a = rows[r], b = rows[r + kSide];
    rows[r] = shuffle<(I & kSide ? kLanes + I - kSide : I)...>(a, b) +
              shuffle<(I & kSide ? kLanes + I : I + kSide)...>(a, b);
  }
  if constexpr (kSide > 1) return sum_each<kSide / 2>(rows, lanes);
  return rows[0];
}

// Reads whole vectors from any channel of any pixel, in any float type. Such a vector may run into
// the next pixel, so the map's last pixels are read from a copy that has room after it.
//
// Rows of results are whole vectors too, and are written in order, so they may overlap.
class MapReader {
 public:
  MapReader(Pointer map, Index pixels, Index channels, Scratch& scratch);

  // out (+)= the weighted sum of channels [0, n).
  void mix(Taps taps, Index n, float* out, bool adds) const;
  // Row i of `out` becomes the sample of point i, in `n` channels from `channel` on.
  void sample(const TapBlock& block, Index points, Index channel, Index n, Tile out) const;
  // Adds to lane i of `dots[k]` the product of row i of `terms` and the pixel of that point's tap
  // k. `terms` has kLanes rows.
  void add_dots(const TapBlock& block, Index channel, Index n, Tile terms, Vec* dots) const;

 private:
  template <class Body>
  JAXOPS_INLINE void with_loader(const Body& body) const;

  // Whether these are a picture's bilinear taps, and all can be read where they lie. Such samples
  // are too short for any loop or check inside them.
  JAXOPS_INLINE bool is_simple(const TapBlock& block, Index n) const;

  Pointer map_, tail_, zeros_;
  Index channels_;
  uint32_t first_copied_;
};

}  // namespace jaxops::JAXOPS_VARIANT
