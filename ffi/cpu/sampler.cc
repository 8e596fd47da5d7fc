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
  JAXOPS_INLINE Vec inside(uint32_t pixel, Index channel) const {
    return at(map + pixel * stride, channel);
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

// Lane i of `out[c]` becomes element c of `row(i)`.
template <class Row, int... I>
JAXOPS_INLINE void to_channels(const Row& row, Vec (&out)[4], std::integer_sequence<int, I...>) {
  Vec rows[4];  // Each group of four lanes holds a row.
  JAXOPS_EACH(r, 4) {
    rows[r] = row(r);
    if constexpr (kLanes > 4)
      rows[r] = shuffle<(I / 4 == 1 ? kLanes + I % 4 : I)...>(rows[r], row(r + 4));
    if constexpr (kLanes > 8) {
      const Vec upper = shuffle<(I < 4 ? I : kLanes + I % 4)...>(row(r + 8), row(r + 12));
      rows[r] = shuffle<(I < 8 ? I : kLanes + I - 8)...>(rows[r], upper);
    }
  }
  Vec pairs[4];
  JAXOPS_EACH(r, 2) {
    pairs[r] = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * kLanes)...>(rows[2 * r], rows[2 * r + 1]);
    pairs[r + 2] =
        shuffle<(I / 4 * 4 + 2 + I % 4 / 2 + I % 2 * kLanes)...>(rows[2 * r], rows[2 * r + 1]);
  }
  JAXOPS_EACH(c, 2) {
    out[2 * c] = shuffle<(I & 2 ? kLanes + I - 2 : I)...>(pairs[2 * c], pairs[2 * c + 1]);
    out[2 * c + 1] = shuffle<(I & 2 ? kLanes + I : I + 2)...>(pairs[2 * c], pairs[2 * c + 1]);
  }
}

template <class Row>
JAXOPS_INLINE void to_channels(const Row& row, Vec (&out)[4]) {
  to_channels(row, out, Lanes{});
}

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

JAXOPS_INLINE bool MapReader::is_simple(const TapBlock& block, Index n) const {
  if (n > 4 || block.count != 4) return false;
  Mask is_edge{};
  JAXOPS_EACH(k, 4) is_edge |= load<Bits>(block.pixels[k]) >= first_copied_;
  return largest_lane(-is_edge) == 0;
}

void MapReader::mix(Taps taps, Index n, float* out, bool adds) const {
  with_loader([&](const auto loader) { loader.mix(taps, 0, n, out, adds); });
}

void MapReader::sample(const TapBlock& block, Index points, Index channel, Index n,
                       Tile out) const {
  with_loader([&](const auto loader) {
    if (!is_simple(block, n)) {
      for (Index i = 0; i < points; ++i) loader.mix(block.of(i), channel, n, out[i], false);
      return;
    }
    for (Index i = 0; i < points; ++i) {
      Vec sum{};
      JAXOPS_EACH(k, 4) sum += block.weights[k][i] * loader.inside(block.pixels[k][i], channel);
      store(out[i], sum);
    }
  });
}

void MapReader::add_dots(const TapBlock& block, Index channel, Index n, Tile terms,
                         Vec* dots) const {
  const Index last = (n - 1) / kLanes * kLanes;
  const Mask counts = first_lanes(n - last);
  with_loader([&](const auto loader) {
    if (is_simple(block, n)) {
      Vec g[4];
      to_channels([&](int i) { return load(terms[i]); }, g);
      JAXOPS_EACH(k, 4) {
        Vec values[4], dot{};
        to_channels([&](int i) { return loader.inside(block.pixels[k][i], channel); }, values);
        JAXOPS_EACH(c, 4) dot = c < n ? dot + g[c] * values[c] : dot;
        dots[k] += dot;
      }
      return;
    }
    for (int k = 0; k < block.count; ++k) {
      const char* rows[kLanes];
      Vec sums[kLanes];
      JAXOPS_EACH(i, kLanes) {
        rows[i] = loader.row(block.pixels[k][i]);
        sums[i] =
            (Vec)(counts & (Mask)(loader.at(rows[i], channel + last) * load(terms[i] + last)));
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
