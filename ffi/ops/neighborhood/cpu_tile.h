// One head of one tile: its span's keys and values, and the weights of some of its queries.
//
// Layout: lanes run along the queries, so a softmax needs no sum across lanes. Weights are then
//         broadcast from where they lie, and results come out as rows.
#pragma once

#include "ffi/cpu/panels.h"
#include "ffi/ops/neighborhood/op.h"

namespace jaxops::JAXOPS_VARIANT {

constexpr int kQueries = 4 * kLanes;  // At a time: the corners of one vector of points.

// The taps of every position of each axis, in memory that the tasks share.
struct TapTable {
  const AxisTaps *deep, *down, *across;

  TapTable(const Neighborhood& op, Context& context)
      : deep(list(op.deep, context)),
        down(list(op.down, context)),
        across(list(op.across, context)) {}

  static const AxisTaps* list(const NeighborAxis& axis, Context& context) {
    auto* taps =
        reinterpret_cast<AxisTaps*>(context.shared(Index{axis.positions()} * sizeof(AxisTaps) / 4));
    for (int tile = 0; tile < axis.tiles(); ++tile) {
      const Range pixels = axis.pixels_of(tile);
      for (int i = pixels.first; i < pixels.end; ++i) taps[i] = axis.taps_of(i);
    }
    return taps;
  }
};

// A query, and its pixel in `q`.
struct Query {
  Voxel at;
  int pixel;
};

// Calls `body(index, voxel, pixel)` for each of a cuboid of queries or keys, on a map of that size.
template <class Body>
JAXOPS_INLINE void for_each_voxel(const Neighborhood& op, const Cuboid& cuboid, int rows,
                                  int columns, const Body& body) {
  const int left = op.across.place(cuboid.xs.first);
  for (int z = cuboid.zs.first, index = 0; z < cuboid.zs.end; ++z) {
    for (int y = cuboid.ys.first; y < cuboid.ys.end; ++y) {
      int pixel = (op.deep.place(z) * rows + op.down.place(y)) * columns + left;
      for (int x = cuboid.xs.first; x < cuboid.xs.end; ++x, pixel += op.across.dilation) {
        body(index++, Voxel{z, y, x}, pixel);
      }
    }
  }
}

// All the queries of a tile. The last is repeated, to fill whole runs of kQueries and one more.
struct TileQueries {
  static constexpr int kMost = 256;
  Query all[kMost + 2 * kQueries];
  const int count;

  TileQueries(const Neighborhood& op, const Cuboid& tile) : count(tile.size()) {
    for_each_voxel(op, tile, op.down.fine, op.across.fine,
                   [&](int i, Voxel at, int pixel) { all[i] = {at, pixel}; });
    for (int i = count; count > 0 && i < round_up(count, kQueries) + kQueries; ++i)
      all[i] = all[i - 1];
  }
};

inline Query corner_of(const Neighborhood& op, const Corners& point, int c) {
  const int y = point.down.pixel(c / 2), x = point.across.pixel(c % 2);
  return {{0, y, x}, y * op.across.fine + x};
}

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

class TileAttention {
 public:
  const Cuboid span;
  const Index keys;
  const Tile k, v;  // By key.
  const Tile p;     // By key, with a column for each query.

  TileAttention(const Neighborhood& op, const TapTable& table, Index item, Index head,
                const Cuboid& queries, Scratch& scratch)
      : span(op.span_of(queries)),
        keys(span.size()),
        k(take_tile(keys, op.width, scratch)),
        v(take_tile(keys, op.value_width, scratch)),
        p(take_tile(keys + padded(op.width) + span.zs.size() + span.ys.size() + span.xs.size(),
                    kQueries, scratch)),
        op_(op),
        table_(table),
        queries_(op.q[item] + head * op.width),
        spares_(take_tile(kLanes, op.width, scratch)) {
    const Pointer all_keys = op.k[item], all_values = op.v[item];
    for_each_key([&](int key, Voxel, int pixel) {
      const Index row = Index{pixel} * op.heads + head;
      load_row(all_keys + row * op.width, op.width, k[key]);
      load_row(all_values + row * op.value_width, op.value_width, v[key]);
    });
    if (!op.bias) return;
    bias_ = load_row(op.bias[item] + head * op.bias_size(), op.bias_size(), scratch);
    scale_tile({bias_, 0}, 1, op.bias_size(), kLog2E);
  }

  // Calls `body(key, voxel, pixel)`.
  template <class Body>
  JAXOPS_INLINE void for_each_key(const Body& body) const {
    for_each_voxel(op_, span, op_.down.coarse, op_.across.coarse, body);
  }

  // Calls `body(key, entry of the bias)` for each key in a query's window.
  template <class Body>
  JAXOPS_INLINE void for_each_tap(Voxel query, const Body& body) const {
    const AxisTaps zs = table_.deep[query.z], ys = table_.down[query.y],
                   xs = table_.across[query.x];
    const int rows = span.ys.size(), columns = span.xs.size(), offsets = op_.across.offsets();
    for (int z = zs.first; z < zs.first + static_cast<int>(zs.length); ++z) {
      Index key = ((z - span.zs.first) * rows + ys.first - span.ys.first) * columns + xs.first -
                  span.xs.first;
      Index entry = op_.bias_entry(z - query.z, ys.first - query.y, xs.first - query.x);
      for (uint32_t y = 0; y < ys.length; ++y, key += columns, entry += offsets) {
        for (uint32_t x = 0; x < xs.length; ++x) body(key + x, entry + x);
      }
    }
  }

  Pointer query(const Query& one) const {
    return queries_ + Index{one.pixel} * op_.heads * op_.width;
  }

  // Leaves in `p` what the first `count` of `queries` weigh each key by, once multiplied by
  // `inverses`. The other queries of the last vector must be in the tile too.
  void weigh(const Query* queries, Index count, float* inverses) const {
    const Tile q = p.from(keys, 0), deep = q.from(padded(op_.width), 0);
    const Tile down = deep.from(span.zs.size(), 0), across = down.from(span.ys.size(), 0);
    gather_columns(
        [&](Index j, float* spare) { return read_row(query(queries[j]), op_.width, spare); }, count,
        op_.width, q, spares_);
    scale_tile(q, op_.width, count, op_.scale * kLog2E);  // Scores are in powers of two.
    multiply<Form::kByRows>({k.data, k.stride, keys, op_.width, q, p}, count);
    for (Index j = 0; bias_ && j < count; ++j) {
      const Tile column = p.from(0, j);
      for_each_tap(queries[j].at, [&](Index key, Index entry) { *column[key] += bias_[entry]; });
    }
    for (Index j = 0; j < count; j += kLanes) {
      const Query* own = queries + j;
      count_taps([&](int i) { return table_.deep[own[i].at.z]; }, span.zs, deep.from(0, j));
      const Vec on_map =
          count_taps([&](int i) { return table_.down[own[i].at.y]; }, span.ys, down.from(0, j)) *
          count_taps([&](int i) { return table_.across[own[i].at.x]; }, span.xs, across.from(0, j));
      const Vec off_map = op_.pads() ? static_cast<float>(op_.window()) - on_map : Vec{};
      auto each_key = [&](const auto& body) {
        float* score = p.data + j;
        const Index columns = span.xs.size(), stride = p.stride;
        for (int z = 0; z < span.zs.size(); ++z) {
          for (int y = 0; y < span.ys.size(); ++y) {
            const Vec line = load(deep[z] + j) * load(down[y] + j);
            for (Index x = 0; x < columns; ++x, score += stride) {
              body(score, line * load(across[x] + j));
            }
          }
        }
      };
      Vec peak = off_map > 0.0f ? Vec{} : splat(-kInfinity), total{};
      each_key([&](float* score, Vec times) {
        const Vec s = times > 0.0f ? load(score) : splat(-kInfinity);
        store(score, s);
        peak = larger(s, peak);
      });
      peak = peak == -kInfinity ? Vec{} : peak;  // A bias of -inf may have masked every key.
      transform(p.from(0, j), keys, 1, [&](auto& x) {
        for (Vec& s : x) s -= peak;
        power_of_two(x);
      });
      each_key([&](float* score, Vec times) {
        store(score, load(score) * times);
        total += load(score);
      });
      total += off_map * exp_negative(smaller(Vec{}, peak / -kLog2E));
      store(inverses + j, total == 0.0f ? Vec{} : 1.0f / total);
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
  static constexpr float kLog2E = 1.44269504f;

  // Row i of `counts` gets how often each lane taps index i of the span. Returns their sum.
  template <class TapsOf>
  static Vec count_taps(const TapsOf& taps_of, Range span, Tile counts) {
    Bits first, length, packed;
    for (int i = 0; i < kLanes; ++i) {
      const AxisTaps taps = taps_of(i);
      first[i] = taps.first, length[i] = taps.length, packed[i] = taps.counts;
    }
    Vec sum{};
    for (int i = 0; i < span.size(); ++i) {
      const Bits step = static_cast<uint32_t>(span.first + i) - first;
      const Bits times = step < length ? packed >> (2u * step & 31u) & 3u : Bits{};
      store(counts[i], __builtin_convertvector((Mask)times, Vec));
      sum += load(counts[i]);
    }
    return sum;
  }

  const Neighborhood& op_;
  const TapTable& table_;
  const Pointer queries_;
  const Tile spares_;
  float* bias_ = nullptr;
};

}  // namespace jaxops::JAXOPS_VARIANT
