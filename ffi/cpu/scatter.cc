#include "ffi/cpu/scatter.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

using Quad = float __attribute__((vector_size(16)));

constexpr Index kCachedFloats = 1 << 16, kMostFloats = 1 << 21;  // Of a band: 256 KiB and 8 MiB.
// Every band looks at the reach of every source, and may have to visit them all.
constexpr Index kMostBands = 256, kMostRevisits = 16;

}  // namespace

void Reach::include(const TapBlock& block) {
  Mask least = Mask{} + INT32_MAX, most = Mask{} - 1;
  for (int k = 0; k < block.count; ++k) {
    const Mask pixels = load<Mask>(block.pixels[k]),
               inside = pixels & INT32_MAX;  // -1 is now last.
    least = inside < least ? inside : least;
    most = pixels > most ? pixels : most;
  }
  include(Reach{-largest_lane(-least), largest_lane(most) + 1});
}

Band::Band(Index first_, Index count_, Index channels, const Reach* reaches, Index sources,
           Scratch& scratch)
    : first(first_),
      count(count_),
      channels_(channels),
      sources_(sources),
      reaches_(reaches),
      sums_{load_row({}, (count + 1) * stride(channels) + kLanes, scratch) + stride(channels),
            stride(channels)} {}

// Lanes beyond the `n` channels add zeros.
JAXOPS_INLINE void Band::add_point(Taps taps, Index channel, Index n, const float* terms) const {
  const Tile sums = sums_.from(0, channel);
  if (channels_ <= 4) {
    const Vec all = first_lanes(n) ? load(terms) : Vec{};
    const Quad few[] = {load<Quad>(&all)};
    return add_taps(taps, few, sums);
  }
  in_runs(n, [&](auto vectors, Index i) __attribute__((always_inline)) {
    constexpr int kVectors = decltype(vectors)::value, kLast = kVectors - 1;
    Vec run[kVectors];
    JAXOPS_EACH(v, kVectors) run[v] = load(terms + i + v * kLanes);
    run[kLast] = first_lanes(n - i - kLast * kLanes) ? run[kLast] : Vec{};
    add_taps(taps, run, sums.from(0, i));
  });
}

void Band::add(Taps taps, Index channel, Index n, const float* terms) const {
  add_point(taps, channel, n, terms);
}

bool Band::localize(TapBlock& block) const {
  Mask hits{};
  for (int k = 0; k < block.count; ++k) {
    const Bits place = load<Bits>(block.pixels[k]) - static_cast<uint32_t>(first);
    const Mask is_own = place < static_cast<uint32_t>(count);
    store(block.pixels[k], is_own ? (Mask)place : Mask{} - 1);
    hits |= is_own;
  }
  return largest_lane(-hits) > 0;
}

void Band::add(const TapBlock& block, Index points, Index channel, Index n, Tile terms) const {
  Mask hits{};
  for (int k = 0; k < block.count; ++k) hits |= load<Mask>(block.pixels[k]) >= 0;
  if (channels_ <= 4 && block.count == 4) {  // A picture's bilinear taps, with no inner loop.
    const Tile sums{sums_.data + channel, 4};
    const Mask counts = first_lanes(n);
    for (Index i = 0; i < points; ++i) {
      const Mask all = counts & load<Mask>(terms[i]);
      const Quad few[] = {load<Quad>(&all)};
      if (hits[i]) add_taps(block.of<4>(i), few, sums);
    }
    return;
  }
  for (Index i = 0; i < points; ++i) {
    if (hits[i]) add_point(block.of(i), channel, n, terms[i]);
  }
}

const float* Band::finish() const {
  for (Index pixel = 1; sums_.stride != channels_ && pixel < count; ++pixel) {
    for (Index i = 0; i < channels_; i += 4) {
      store(sums_.data + pixel * channels_ + i, load<Quad>(sums_[pixel] + i));
    }
  }
  return sums_.data;
}

// Small bands stay in the cache, but a source that reaches several is visited for each of them.
Index band_size(const Context& context, const Reach* reaches, Index items, Index sources,
                Index pixels, Index channels) {
  Index reached = 0;
  for (Index i = 0; i < items * sources; ++i)
    reached += max(Index{reaches[i].end} - reaches[i].first, 0);
  const Index floats = Band::stride(channels), typical = reached / max(items * sources, 1);
  const Index least = max(kCachedFloats / floats, ceil_div(pixels, kMostBands));
  const Index most = max(kMostFloats / floats, ceil_div(pixels, kMostRevisits));
  const Index share = ceil_div(pixels, ceil_div(context.threads(), items));
  const Index size = min(max(least, min(4 * typical, most)), share);
  return max(size, ceil_div(Context::kElementsPerTask / 8, floats));
}

}  // namespace jaxops::JAXOPS_VARIANT
