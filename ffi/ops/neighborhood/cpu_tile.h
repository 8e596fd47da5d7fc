// One head of one tile: its span's keys and values, and the weights of some of its queries.
//
// Layout: lanes run along the queries, so a softmax needs no sum across lanes. Weights are then
//         broadcast from where they lie, and results come out as rows.
#pragma once

#include "ffi/cpu/panels.h"
#include "ffi/ops/neighborhood/op.h"

namespace jaxops::JAXOPS_VARIANT {

constexpr int kQueries = 4 * kLanes;  // At a time: the corners of one vector of points.

// Every fine row's and column's taps, in memory that the tasks share.
struct TapTable {
  AxisTaps *down, *across;

  TapTable(const Neighborhood& op, Context& context)
      : down(reinterpret_cast<AxisTaps*>(context.shared(2 * (op.down.fine + op.across.fine)))),
        across(down + op.down.fine) {
    for (int y = 0; y < op.down.fine; ++y) down[y] = op.down.taps_of(y);
    for (int x = 0; x < op.across.fine; ++x) across[x] = op.across.taps_of(x);
  }
};

inline Corners read_point(const Neighborhood& op, Index item, Index index) {
  float uv[2];
  copy(op.uv[item] + 2 * index, 2, pointer_to(uv));
  return op.point_at(uv[0], uv[1]);
}

// Each item's corners, as `4 * point + corner`, in the order of their tiles and then their own.
// Those of NaN points come last, as if in one more tile.
class SortedCorners {
 public:
  // `corners` is 4, or 1 for only the first of each point.
  SortedCorners(const Neighborhood& op, int corners, Context& context)
      : starts_(op.tiles() + 3), size_(starts_ + Index{corners} * op.points) {
    if (!op.samples) return;
    data_ = reinterpret_cast<int*>(context.shared(op.items * size_));
    context.parallel_for(op.items, [&](Index item, Scratch&) {
      int *next = data_ + item * size_ + 1, *sorted = data_ + item * size_ + starts_;
      auto each = [&](const auto& body) {
        for (int i = 0; i < op.points; ++i) {
          const Corners p = read_point(op, item, i);
          for (int c = 0; c < corners; ++c) {
            body(p.is_nan ? op.tiles() : op.tile_of(p.down.pixel(c / 2), p.across.pixel(c % 2)),
                 4 * i + c);
          }
        }
      };
      __builtin_memset(next - 1, 0, starts_ * sizeof(int));
      each([&](int tile, int) { ++next[tile + 1]; });
      for (int tile = 0; tile < op.tiles(); ++tile) next[tile + 1] += next[tile];
      each([&](int tile, int corner) { sorted[next[tile]++] = corner; });
    });
  }

  const int* begin(Index item, Index tile) const {
    return data_ + item * size_ + starts_ + data_[item * size_ + tile];
  }
  int count(Index item, Index tile) const {
    return data_[item * size_ + tile + 1] - data_[item * size_ + tile];
  }

 private:
  Index starts_, size_;
  int* data_ = nullptr;
};

struct Pixel {
  int y, x;
};

class TileAttention {
 public:
  const Range rows, columns;  // Of the span.
  const Index keys;
  const Tile k, v;  // By key.
  const Tile p;     // By key, with a column for each query.

  TileAttention(const Neighborhood& op, const TapTable& table, Index item, Index head, Range ys,
                Range xs, Scratch& scratch)
      : rows(op.down.span_of(ys)),
        columns(op.across.span_of(xs)),
        keys(rows.size() * columns.size()),
        k(take_tile(keys, op.width, scratch)),
        v(take_tile(keys, op.value_width, scratch)),
        p(take_tile(keys + padded(op.width) + rows.size() + columns.size(), kQueries, scratch)),
        op_(op),
        table_(table),
        queries_(op.q[item] + head * op.width),
        spares_(take_tile(kLanes, op.width, scratch)) {
    const Pointer all_keys = op.k[item], all_values = op.v[item];
    for (Index key = 0; key < keys; ++key) {
      const Index row = coarse_pixel(key) * op.heads + head;
      load_row(all_keys + row * op.width, op.width, k[key]);
      load_row(all_values + row * op.value_width, op.value_width, v[key]);
    }
  }

  Index coarse_pixel(Index key) const {
    const int index = static_cast<int>(key), across = columns.size();
    return Index{rows.first + index / across} * op_.across.coarse + columns.first + index % across;
  }
  Index fine_pixel(Pixel at) const { return Index{at.y} * op_.across.fine + at.x; }
  Pointer query(Pixel at) const { return queries_ + fine_pixel(at) * op_.heads * op_.width; }

  // Leaves in `p` what the first `count` of `pixels` weigh each key by, once multiplied by
  // `inverses`. The other pixels of the last vector must be in the tile too.
  void weigh(const Pixel* pixels, Index count, float* inverses) const {
    const Tile q = p.from(keys, 0), down = q.from(padded(op_.width), 0);
    const Tile across = down.from(rows.size(), 0);
    gather_columns(
        [&](Index j, float* spare) { return read_row(query(pixels[j]), op_.width, spare); }, count,
        op_.width, q, spares_);
    multiply<Form::kByRows>({k.data, k.stride, keys, op_.width, q, p}, count);
    const float unit = op_.scale * 1.44269504f;
    for (Index j = 0; j < count; j += kLanes) {
      const Vec on_map =
          count_taps([&](int i) { return table_.down[pixels[j + i].y]; }, rows, down.from(0, j)) *
          count_taps([&](int i) { return table_.across[pixels[j + i].x]; }, columns,
                     across.from(0, j));
      const Vec off_map = static_cast<float>(op_.down.taps * op_.down.taps) - on_map;
      auto each_key = [&](const auto& body) {
        float* score = p.data + j;
        for (int y = 0; y < rows.size(); ++y) {
          for (int x = 0; x < columns.size(); ++x, score += p.stride) {
            body(score, load(down[y] + j) * load(across[x] + j));
          }
        }
      };
      Vec peak = off_map > 0.0f ? Vec{} : splat(-kInfinity), total{};
      each_key([&](float* score, Vec times) {
        const Vec s = times > 0.0f ? load(score) : splat(-kInfinity);
        store(score, s);
        peak = larger(s, peak);
      });
      transform(p.from(0, j), keys, 1, [&](auto& x) {
        for (Vec& s : x) s = (s - peak) * unit;
        power_of_two(x);
      });
      each_key([&](float* score, Vec times) {
        store(score, load(score) * times);
        total += load(score);
      });
      total += off_map * exp_negative(smaller(Vec{}, peak * -op_.scale));
      store(inverses + j, 1.0f / total);
    }
  }

  // Multiplies the first `count` columns of `p`.
  void scale(const float* factors, Index count) const {
    for (Index j = 0; j < count; j += kLanes) {
      const Vec factor = load(factors + j);
      transform_each(p.from(0, j), keys, 1, [&](Vec x) { return x * factor; });
    }
  }

 private:
  // Row i of `counts` gets how often each lane taps index i of the span. Returns their sum.
  template <class TapsOf>
  static Vec count_taps(const TapsOf& taps_of, Range span, Tile counts) {
    Bits first, packed;
    for (int i = 0; i < kLanes; ++i) first[i] = taps_of(i).first, packed[i] = taps_of(i).counts;
    Vec sum{};
    for (int i = 0; i < span.size(); ++i) {
      const Bits step = static_cast<uint32_t>(span.first + i) - first;
      const Bits times = step < 16u ? packed >> (2u * step & 31u) & 3u : Bits{};
      store(counts[i], __builtin_convertvector((Mask)times, Vec));
      sum += load(counts[i]);
    }
    return sum;
  }

  const Neighborhood& op_;
  const TapTable& table_;
  const Pointer queries_;
  const Tile spares_;
};

}  // namespace jaxops::JAXOPS_VARIANT
