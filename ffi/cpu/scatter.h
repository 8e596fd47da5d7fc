// The gradient of a sampled map: each tap adds to its pixel, and the sums must have a fixed order.
//
// A task owns a *band* of consecutive pixels. It visits, in order, the *sources* of taps that reach
// the band, and ignores their other taps. A pixel so sums its terms in the sources' order, however
// the map is cut, and the bands may follow the thread count and the data.
#pragma once

#include "ffi/cpu/sampler.h"

namespace jaxops::JAXOPS_VARIANT {

// Adds `terms`, times each tap's weight, to the row of that tap's pixel. Row -1 takes what falls
// outside. V is a vector type.
template <class V, int kVectors>
JAXOPS_INLINE void add_taps(Taps taps, const V (&terms)[kVectors], Tile sums) {
#pragma GCC unroll 4
  for (Index k = 0; k < taps.count; ++k) {
    float* row = sums[taps.pixels[k * taps.step]];
    const float weight = taps.weights[k * taps.step];
    JAXOPS_EACH(v, kVectors) store(row + v * kLanes, load<V>(row + v * kLanes) + weight * terms[v]);
  }
}

// The pixels [first, end) hold all the taps of a source.
struct Reach {
  int32_t first = INT32_MAX, end = 0;

  JAXOPS_INLINE void include(Reach other) {
    first = other.first < first ? other.first : first;
    end = other.end > end ? other.end : end;
  }
  void include(const TapBlock& block);
};

inline Reach* shared_reaches(Index count, Context& context) {
  return reinterpret_cast<Reach*>(context.shared(2 * count));
}

class Band {
 public:
  const Index first, count;

  // Its sums start as zeros. `reaches` are those of its map's sources.
  Band(Index first, Index count, Index channels, const Reach* reaches, Index sources,
       Scratch& scratch);

  // The floats that a pixel's sums take.
  static JAXOPS_INLINE Index stride(Index channels) { return channels <= 4 ? 4 : padded(channels); }

  template <class Body>
  JAXOPS_INLINE void for_each_source(const Body& body) const {
    for (Index i = 0; i < sources_; ++i) {
      if (reaches_[i].first < first + count && reaches_[i].end > first) body(i);
    }
  }

  // Adds `n` terms to the channels from `channel` on. The taps count from the band's first pixel.
  void add(Taps taps, Index channel, Index n, const float* terms) const;
  // Makes a block's taps count from there too, and drops the others. Returns whether any are left.
  bool localize(TapBlock& block) const;
  // Adds each point of such a block, with its row of `terms`.
  void add(const TapBlock& block, Index points, Index channel, Index n, Tile terms) const;

  // Ends the sums, and gives them with no gaps between the pixels.
  const float* finish() const;

 private:
  JAXOPS_INLINE void add_point(Taps taps, Index channel, Index n, const float* terms) const;

  const Index channels_, sources_;
  const Reach* const reaches_;
  const Tile sums_;
};

// How many pixels each band should have.
Index band_size(const Context& context, const Reach* reaches, Index items, Index sources,
                Index pixels, Index channels);

// Calls `body(item, band, scratch)` on bands that cover the pixels [first, end) of each item's map.
template <class Body>
void for_each_band(Context& context, const Reach* reaches, Index items, Index sources, Index first,
                   Index end, Index channels, const Body& body) {
  if (first >= end) return;
  const Index size = band_size(context, reaches, items, sources, end - first, channels);
  const Index bands = ceil_div(end - first, size);
  context.parallel_for(items * bands, [&](Index task, Scratch& scratch) {
    const Index item = task / bands, start = first + task % bands * size;
    const Band band(start, min(size, end - start), channels, reaches + item * sources, sources,
                    scratch);
    body(item, band, scratch);
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
