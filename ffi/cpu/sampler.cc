#include "ffi/cpu/sampler.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

template <DType kType>
struct Loader {
  static constexpr Index kBytes = kType == DType::kF32 ? 4 : 2;
  const char *map, *tail, *zeros;
  Index stride;
  uint32_t first_copied;

  JAXOPS_INLINE const char* row(int32_t pixel) const {
    const uint32_t index = static_cast<uint32_t>(pixel);
    if (__builtin_expect(index < first_copied, 1)) return map + index * stride;
    return pixel < 0 ? zeros : tail + (index - first_copied) * stride;
  }
  static JAXOPS_INLINE Vec at(const char* row, Index channel) {
    return load_as<kType>(row + channel * kBytes);
  }

  template <int kVectors>
  JAXOPS_INLINE void mix(Taps taps, Index channel, float* out, bool adds) const {
    Vec sums[kVectors];
    JAXOPS_EACH(v, kVectors) sums[v] = adds ? load(out + v * kLanes) : Vec{};
#pragma GCC unroll 4
    for (Index k = 0; k < taps.count; ++k) {
      const char* from = row(taps.pixels[k * taps.step]);
      const float weight = taps.weights[k * taps.step];
      JAXOPS_EACH(v, kVectors) sums[v] += weight * at(from, channel + v * kLanes);
    }
    JAXOPS_EACH(v, kVectors) store(out + v * kLanes, sums[v]);
  }

  JAXOPS_INLINE void mix(Taps taps, Index channel, Index n, float* out, bool adds) const {
    in_runs(n, [&](auto vectors, Index i) __attribute__((always_inline)) {
      mix<decltype(vectors)::value>(taps, channel + i, out + i, adds);
    });
  }
};

}  // namespace

MapReader::MapReader(Pointer map, Index pixels, Index channels, Scratch& scratch)
    : map_(map), channels_(channels) {
  const Index copied = min(pixels, ceil_div(kLanes, max(channels, 1))), room = channels + kLanes;
  first_copied_ = static_cast<uint32_t>(pixels - copied);
  zeros_ = pointer_to(load_row({}, copied * channels + 2 * room, scratch));
  zeros_.dtype = map.dtype;
  tail_ = zeros_ + room;
  copy(map + first_copied_ * channels, copied * channels, tail_);
}

template <class Body>
JAXOPS_INLINE void MapReader::with_loader(const Body& body) const {
  const Index stride = channels_ * byte_width(map_.dtype);
  if (map_.dtype == DType::kF32) {
    body(Loader<DType::kF32>{map_.bytes, tail_.bytes, zeros_.bytes, stride, first_copied_});
  } else if (map_.dtype == DType::kF16) {
    body(Loader<DType::kF16>{map_.bytes, tail_.bytes, zeros_.bytes, stride, first_copied_});
  } else {
    body(Loader<DType::kBF16>{map_.bytes, tail_.bytes, zeros_.bytes, stride, first_copied_});
  }
}

void MapReader::mix(Taps taps, Index n, float* out, bool adds) const {
  with_loader([&](const auto loader) { loader.mix(taps, 0, n, out, adds); });
}

void MapReader::sample(const TapBlock& block, Index points, Index channel, Index n,
                       Tile out) const {
  with_loader([&](const auto loader) {
    if (n > kLanes || block.count != 4) {
      for (Index i = 0; i < points; ++i) loader.mix(block.of(i), channel, n, out[i], false);
      return;
    }
    // A picture's bilinear samples are too short for any loop inside this one.
    for (Index i = 0; i < points; ++i) {
      const Taps taps = block.of(i);
      loader.template mix<1>({taps.pixels, taps.weights, 4, kLanes}, channel, out[i], false);
    }
  });
}

void MapReader::add_dots(const TapBlock& block, Index channel, Index n, Tile terms,
                         Vec* dots) const {
  const Index last = (n - 1) / kLanes * kLanes;
  const Mask counts = first_lanes(n - last);
  with_loader([&](const auto loader) {
    for (int k = 0; k < block.count; ++k) {
      const char* rows[kLanes];
      Vec sums[kLanes];
      JAXOPS_EACH(i, kLanes) {
        rows[i] = loader.row(block.pixels[k][i]);
        sums[i] = counts ? loader.at(rows[i], channel + last) * load(terms[i] + last) : Vec{};
      }
      for (Index c = 0; c < last; c += kLanes) {
        JAXOPS_EACH(i, kLanes) sums[i] += loader.at(rows[i], channel + c) * load(terms[i] + c);
      }
      const Vec dot = sum_each<kLanes / 2>(sums, Lanes{});
      dots[k] += load<Mask>(block.pixels[k]) >= 0 ? dot : Vec{};
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
