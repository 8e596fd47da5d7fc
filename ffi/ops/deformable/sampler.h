// Bilinear samples of a pyramid, on the CPU.
//
// A *row* is the points of one head of one query. Lanes run along the points to find their corners,
// and then along the channels, which are contiguous, so a corner takes plain loads and no gather.
#pragma once

#include "ffi/cpu/sampler.h"
#include "ffi/ops/deformable/op.h"

namespace jaxops::JAXOPS_VARIANT {

// The pixels of one head.
struct Head {
  Pointer data;
  Index stride;
  bool is_padded = false;
};

// A copy of a head in padded f32 rows, one after another. In `value`, they lie so far apart that
// they crowd into few cache sets.
inline Head pack_head(const Pyramid& op, Pointer first, Index pixels, Scratch& scratch) {
  const Index stride = padded(op.width), spacing = op.heads * op.width;
  float* rows = scratch.take(pixels * stride);
  for (Index i = 0; i < pixels; ++i) {
    const Pointer from = first + i * spacing;
    if (i + 8 < pixels) prefetch(from + 8 * spacing, op.width);
    const float* row = read_row(from, op.width, rows + i * stride);
    for (Index c = 0; c < stride; c += kLanes) store(rows + i * stride + c, load(row + c));
  }
  return {pointer_to(rows), stride, true};
}

// Whether a head is read often enough to repay `pack_head`.
JAXOPS_INLINE bool is_worth_packing(const Pyramid& op, Index queries) {
  return queries * op.points >= 2 * op.pixels;
}

// Up to kLanes points. Corners run (top left, top right, bottom left, bottom right).
struct Corners {
  Mask pixels[4];  // -1 for one outside its level, and for all of a point that is not live.
  Vec shares[4];   // The bilinear weights.
  Vec across, down;
};

// What each of a range of levels' points needs to know of its level, in padded rows.
class Sampler {
 public:
  const Index first_point, points, first_pixel, pixels;

  Sampler(const Pyramid& op, int first_level, int levels, Scratch& scratch)
      : first_point(op.levels[first_level].first_point),
        points(total(op, first_level, levels, [](const Level& l) { return l.points; })),
        first_pixel(op.levels[first_level].first_pixel),
        pixels(total(op, first_level, levels, [](const Level& l) { return l.rows * l.columns; })),
        width_(op.width),
        span_(padded(points)),
        is_discrete_(op.is_discrete),
        table_(scratch.take(6 * span_ + padded(width_))) {
    copy({}, 6 * span_ + padded(width_), pointer_to(table_));
    for (const Level* level = op.levels + first_level; level < op.levels + first_level + levels;
         ++level) {
      for (Index i = 0, t = level->first_point - first_point; i < level->points; ++i, ++t) {
        table_[t] = static_cast<float>(level->columns);
        table_[span_ + t] = static_cast<float>(level->rows);
        store(table_ + 2 * span_ + t, static_cast<int32_t>(level->first_pixel - first_pixel));
      }
    }
  }

  JAXOPS_INLINE Vec columns(Index t) const { return load(table_ + t); }
  JAXOPS_INLINE Vec rows(Index t) const { return load(table_ + span_ + t); }

  // A row's (x, y) pairs and weights, in place or in a copy that lasts until the next one's.
  JAXOPS_INLINE const float* read_pairs(Pointer pairs) const {
    if (is_padded_row(pairs, points)) return floats(pairs);
    copy(pairs, 2 * points, pointer_to(table_ + 3 * span_));
    return table_ + 3 * span_;
  }
  JAXOPS_INLINE const float* read_weights(Pointer weights) const {
    return read_row(weights, points, table_ + 5 * span_);
  }

  // The corners of the points from `t` on.
  JAXOPS_INLINE Corners locate(const float* pairs, Index t) const {
    const Vec w = columns(t), h = rows(t);
    Vec u, v;
    split_pairs(pairs + 2 * t, u, v, Lanes{});
    const auto x = interval_at<AllLanes>(u, w, is_discrete_),
               y = interval_at<AllLanes>(v, h, is_discrete_);
    const Mask line = AllLanes::to_int(w), none = Mask{} - 1;
    const Mask first = load<Mask>(table_ + 2 * span_ + t) + y.first() * line + x.first();
    Corners corners;
    JAXOPS_EACH(k, 4) {
      const Mask pixel = first + (k / 2 ? line : Mask{}) + k % 2;
      corners.pixels[k] = (y.has(k / 2, h) & x.has(k % 2, w)) ? pixel : none;
      corners.shares[k] = y.weight(k / 2) * x.weight(k % 2);
    }
    if (is_discrete_) corners.pixels[1] = corners.pixels[2] = corners.pixels[3] = none;
    corners.across = x.share, corners.down = y.share;
    return corners;
  }

  // Calls `body(vectors, channel, pixel)` for runs of up to four vectors that cover a head's
  // channels. `pixel(i)(v)` is the run's vector `v` of pixel `i`, and zeros for pixel -1.
  template <class Body>
  JAXOPS_INLINE void for_channels(Head head, const Body& body) const {
    if (head.data.dtype == DType::kF32) return for_channels_of<DType::kF32>(head, body);
    if (head.data.dtype == DType::kF16) return for_channels_of<DType::kF16>(head, body);
    for_channels_of<DType::kBF16>(head, body);
  }

  // Starts fetching what `sample` would read.
  void foresee(Head head, const float* pairs) const {
    for (Index t = 0; t < points; t += kLanes) {
      const Corners corners = locate(pairs, t);
      int32_t at[4][kLanes];
      JAXOPS_EACH(k, 4) store(at[k], corners.pixels[k] < 0 ? Mask{} : corners.pixels[k]);
      for (Index i = 0; i < min(kLanes, points - t); ++i) {
        JAXOPS_EACH(k, 4) prefetch(head.data + at[k][i] * head.stride, width_);
      }
    }
  }

  // Writes the padded row of a head's weighted samples.
  void sample(Head head, const float* pairs, const float* weights, float* out) const {
    for (Index t = 0; t < points; t += kLanes) {
      const Corners corners = locate(pairs, t);
      int32_t at[4][kLanes];
      float scales[4][kLanes];
      JAXOPS_EACH(k, 4) {
        store(at[k], corners.pixels[k]);
        store(scales[k], corners.pixels[k] >= 0 ? corners.shares[k] * load(weights + t) : Vec{});
      }
      const Index count = min(kLanes, points - t);
      for_channels(head, [&](auto vectors, Index channel, const auto& pixel) {
        constexpr int kVectors = decltype(vectors)::value;
        // Two sets of sums, to have enough that do not wait for each other.
        Vec sums[2][kVectors] = {};
        for (Index i = 0; i < count; ++i) {
          JAXOPS_EACH(k, 4) {
            const auto read = pixel(at[k][i]);
            JAXOPS_EACH(v, kVectors) sums[k % 2][v] += scales[k][i] * read(v);
          }
        }
        JAXOPS_EACH(v, kVectors) {
          float* to = out + channel + v * kLanes;
          store(to, sums[0][v] + sums[1][v] + (t > 0 ? load(to) : Vec{}));
        }
      });
    }
    if (points == 0) copy({}, padded(width_), pointer_to(out));
  }

 private:
  template <class Size>
  static JAXOPS_INLINE Index total(const Pyramid& op, int first, int levels, const Size& size) {
    Index sum = 0;
    for (int i = first; i < first + levels; ++i) sum += size(op.levels[i]);
    return sum;
  }

  template <DType kType, class Body>
  JAXOPS_INLINE void for_channels_of(Head head, const Body& body) const {
    constexpr Index kBytes = kType == DType::kF32 ? 4 : 2;
    const char* zeros = reinterpret_cast<const char*>(table_ + 6 * span_);
    const Index stride = head.stride * kBytes;
    const Index whole = head.is_padded ? head.stride : width_ / kLanes * kLanes;
    Index channel = 0;
    auto address = [&](int32_t pixel) {
      const char* inside = head.data.bytes + channel * kBytes + pixel * stride;
      return __builtin_expect_with_probability(pixel >= 0, 1, 0.5) ? inside : zeros;
    };
    auto vectors = [&](int32_t pixel) {
      return
          [first = address(pixel)](int v) { return load_as<kType>(first + v * kLanes * kBytes); };
    };
    for (; channel + 4 * kLanes <= whole; channel += 4 * kLanes) body(Count<4>{}, channel, vectors);
    for (; channel + 2 * kLanes <= whole; channel += 2 * kLanes) body(Count<2>{}, channel, vectors);
    for (; channel < whole; channel += kLanes) body(Count<1>{}, channel, vectors);
    if (channel >= width_) return;
    body(Count<1>{}, channel, [&](int32_t pixel) {
      char tail[4 * kLanes] = {};
      __builtin_memcpy(tail, address(pixel), (width_ - channel) * kBytes);
      return [vector = load_as<kType>(tail)](int) { return vector; };
    });
  }

  const Index width_, span_;
  const bool is_discrete_;
  float* const table_;  // Columns, rows, first pixels; a copy of pairs and of weights; zeros.
};

}  // namespace jaxops::JAXOPS_VARIANT
