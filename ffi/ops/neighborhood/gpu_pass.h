// One pass of neighbourhood attention or its gradients, on matrix cores.
//
// Tiling: a block owns 64 lines, 16 a warp, and a slice of their results' channels. The lines are a
//         tile's queries, or 64 keys; the other kind passes by in steps. A step's weights are
//         worked out in registers, and are then the left factor of the next product. Widths are
//         run-time values, so there is one kernel for each type of factor.
#pragma once

#include "ffi/gpu/tile.h"
#include "ffi/ops/neighborhood/gpu_queries.h"

namespace jaxops::gpu {

// With p the weights, w a corner's, e = <cotangent, v>, m = sum of p e, and delta = w p (e - m):
enum class Pass {
  kForward,     // The sum of w p v.
  kStatistics,  // Each query's log-sum-exp and m.
  kQueries,     // The sum of scale delta k. It also leaves delta for the bias's gradient.
  kKeys,        // The sum of scale delta q.
  kValues,      // The sum of w p cotangent.
};

constexpr int kKeySide = 8, kLines = kKeySide * kKeySide, kStep = 32;
constexpr int kSlice = kIsNvidia ? 128 : 64;  // Wider sums would spill on AMD's chips.

// Within one map, keys are cut into tiles as the queries are.
JAXOPS_INLINE int key_tiles(const NeighborAxis& axis) {
  return axis.crosses_scales ? (axis.coarse + kKeySide - 1) / kKeySide : axis.tiles();
}
JAXOPS_INLINE Range keys_of(const NeighborAxis& axis, int tile) {
  if (!axis.crosses_scales) return axis.pixels_of(tile);
  return {tile * kKeySide, static_cast<int>(min(axis.coarse, (tile + 1) * kKeySide))};
}

struct PassPlan {
  Neighborhood op;
  Queries queries;
  Tensor statistics;  // By query number and head: the log-sum-exp to base 2, and m.
  Tensor result;      // Rows of `width` for each head.
  Tensor deltas;      // By query, head and tap of the window, if the bias has a gradient.
  Pass pass;
  int width;
  Divisor slices, heads, across, down, deep;
};

template <class T>
class PassBlock {
 public:
  static constexpr int kDepth = 8 * kPerChunk<T>, kWarps = kLines / kSide;
  using Layout = typename Path<T>::Layout;
  using Own = FactorTile<T, kLines, kDepth, true>;
  using Other = FactorTile<T, kStep, kDepth, true>;
  using Mixed = FollowingTile<T, kSlice, kStep>;
  using Middle = Sums<T>[1][kStep / kSide];

  // What a line of either kind is. Its `pixel` is -1 if it is none. A key's `entry` less a query's
  // is their entry of the bias, and likewise `tap` gives the key's place in the query's window.
  struct QueryNote {
    int pixel, number;
    AxisTaps deep, down, across;
    float weight, log_total, mean;
    uint32_t entry, tap, unused = 0;
  };
  struct KeyNote {
    int pixel;
    Voxel at;
    uint32_t entry, tap, unused = 0;
  };
  static_assert(sizeof(QueryNote) % 8 == 4 && sizeof(KeyNote) % 8 == 4,
                "With an odd number of words, the notes of a warp's lines lie in different banks.");
  static constexpr int kTileBytes =
      Own::kBytes + Other::kBytes + Mixed::kBytes > kWarps* Strip<kSlice>::kBytes
          ? Own::kBytes + Other::kBytes + Mixed::kBytes
          : kWarps * Strip<kSlice>::kBytes;
  static constexpr int kBytes = kTileBytes + kLines * (sizeof(QueryNote) + sizeof(KeyNote));

  JAXOPS_DEVICE PassBlock(const PassPlan& plan, Index block) : plan_(plan), op_(plan.op) {
    channel_ = static_cast<int>(plan.slices.split(block)) * kSlice;
    head_ = static_cast<int>(plan.heads.split(block));
    tile_.x = static_cast<int>(plan.across.split(block));
    tile_.y = static_cast<int>(plan.down.split(block));
    tile_.z = static_cast<int>(plan.deep.split(block));
    item_ = block;
    bias_ = op_.bias[item_] + Index{head_} * op_.bias_size();
    deltas_ =
        channel_ == 0 ? typed<float>(plan.deltas[item_] + Index{head_} * op_.window()) : nullptr;
  }

  // Both kinds of block run the same loops, so that a step is compiled once.
  JAXOPS_DEVICE void run() {
    Cuboid keys, reach{{0, 1}, {0, 1}, {0, 1}};  // The latter is of tiles.
    Range own{0, 1};
    if (owns_keys()) {
      keys = {keys_of(op_.deep, tile_.z), keys_of(op_.down, tile_.y), keys_of(op_.across, tile_.x)};
      if (keys.size() == 0) return;
      reach = {op_.deep.tiles_that_reach(keys.zs), op_.down.tiles_that_reach(keys.ys),
               op_.across.tiles_that_reach(keys.xs)};
    } else {
      keys = op_.queries_of(tile_);
      if (keys.size() == 0) return;
      if (merges()) ++keys.ys.end, ++keys.xs.end;
      keys = op_.span_of(keys);
      own = {start_of(tile_), start_of({tile_.z, tile_.y, tile_.x + 1})};
    }
    JAXOPS_ROLLED
    for (; own.first < own.end; own.first += kLines) {
      sync_block();
      owns_keys() ? note_keys(keys, 0, kLines) : note_queries(own, kLines);
      sync_block();
      Running running = begin();
      JAXOPS_ROLLED
      for (int band = 0; band < reach.zs.size() * reach.ys.size(); ++band) {
        Range others{0, keys.size()};
        if (owns_keys()) {
          const int z = reach.zs.first + band / reach.ys.size(),
                    y = reach.ys.first + band % reach.ys.size();
          others = {start_of({z, y, reach.xs.first}), start_of({z, y, reach.xs.end})};
        }
        JAXOPS_ROLLED
        for (; others.first < others.end; others.first += kStep) {
          owns_keys() ? note_queries(others, kStep) : note_keys(keys, others.first, kStep);
          sync_block();
          step(running);
          sync_block();
        }
      }
      finish(running);
    }
  }

 private:
  // A warp's results, and for the first two passes its online softmax.
  struct Running {
    Sums<T> sums[1][kSlice / kSide];
    float peak[Layout::kRows], total[Layout::kRows], mean[Layout::kRows];
  };

  JAXOPS_DEVICE bool owns_keys() const { return plan_.pass >= Pass::kKeys; }
  JAXOPS_DEVICE bool is_online() const { return plan_.pass <= Pass::kStatistics; }
  JAXOPS_DEVICE bool merges() const { return op_.samples && plan_.pass == Pass::kForward; }
  JAXOPS_DEVICE int start_of(Voxel tile) const {
    const Index row = tile.z * Index{op_.down.tiles()} + tile.y;
    return plan_.queries.start(op_, item_, static_cast<int>(row * op_.across.tiles() + tile.x));
  }
  static JAXOPS_DEVICE int line(int r) { return warp() * kSide + Layout::row(r); }

  static JAXOPS_DEVICE QueryNote* query_notes() {
    return reinterpret_cast<QueryNote*>(shared_memory() + kTileBytes);
  }
  static JAXOPS_DEVICE KeyNote* key_notes() {
    return reinterpret_cast<KeyNote*>(query_notes() + kLines);
  }
  JAXOPS_DEVICE float* statistics_of(int number) const {
    return item_of<float>(plan_.statistics, item_) + 2 * (Index{number} * op_.heads + head_);
  }

  // A voxel's number in a cuboid of that many rows and columns. Only differences of two are used,
  // so it may wrap around.
  static JAXOPS_DEVICE uint32_t number_in(Voxel at, uint32_t rows, uint32_t columns) {
    return (at.z * rows + at.y) * columns + at.x;
  }
  JAXOPS_DEVICE uint32_t entry_of(Voxel at) const {
    return number_in(at, op_.down.offsets(), op_.across.offsets());
  }
  JAXOPS_DEVICE uint32_t tap_of(Voxel at) const {
    return number_in(at, op_.down.taps, op_.across.taps);
  }

  JAXOPS_DEVICE void note_keys(const Cuboid& keys, int first, int count) const {
    if (thread() >= count) return;
    KeyNote& note = key_notes()[thread()];
    note = {-1, {-1, -1, -1}, 0, 0};
    if (first + thread() >= keys.size()) return;
    const Voxel at = keys.at(first + thread());
    note = {op_.key_pixel(at), at, entry_of(at), tap_of(at)};
  }

  JAXOPS_DEVICE void note_queries(Range range, int count) const {
    if (thread() >= count) return;
    QueryNote& note = query_notes()[thread()];
    note = {-1, -1, {}, {}, {}, 0.0f, 0.0f, 0.0f, 0, 0};
    if (thread() >= range.size()) return;
    const Query query = plan_.queries.at(op_, item_, range.first + thread());
    if (query.pixel < 0) return;
    note.pixel = query.pixel, note.number = query.number, note.weight = query.weight;
    note.deep = op_.deep.taps_of(query.at.z);
    note.down = op_.down.taps_of(query.at.y);
    note.across = op_.across.taps_of(query.at.x);
    note.entry = entry_of(query.at) - op_.bias_entry(0, 0, 0);
    note.tap = tap_of({note.deep.first, note.down.first, note.across.first});
    if (is_online()) return;
    note.log_total = statistics_of(query.number)[0];
    note.mean = statistics_of(query.number)[1];
  }

  // Starts to copy channels from `first` on: of the keys or queries, or else of the values or
  // cotangents.
  template <class Tile>
  JAXOPS_DEVICE void stage_lines(const Tile& tile, bool of_keys, bool of_values, int first) const {
    const int width = of_values ? op_.value_width : op_.width;
    const Tensor& tensor = of_keys ? of_values ? op_.v : op_.k : of_values ? op_.cotangent : op_.q;
    const T* data = item_of<T>(tensor, item_) + (Index{head_} * width + first);
    const int count = remaining(width, first, Tile::kColumns);
    stage(tile, Tile::kRows, Tile::kRows, count, [&](int i) -> const T* {
      int row = of_keys ? key_notes()[i].pixel : query_notes()[i].pixel;
      if (!of_keys && of_values && op_.samples) row = query_notes()[i].number >> 2;
      return row < 0 ? nullptr : data + Index{row} * op_.heads * width;
    });
    commit_copies();
  }

  // A tap off the map has a score of 0, and counts in the total.
  JAXOPS_DEVICE Running begin() const {
    Running running{};
    JAXOPS_EACH(r, Layout::kRows) {
      if (!is_online()) continue;
      const QueryNote& note = query_notes()[line(r)];
      const int off_map = op_.pads() ? op_.window() - note.down.on_map() * note.across.on_map() : 0;
      running.peak[r] = off_map ? 0.0f : -kInfinity;
      running.total[r] = Layout::mate() == 0 ? static_cast<float>(off_map) : 0.0f;
    }
    return running;
  }

  JAXOPS_DEVICE void step(Running& running) const {
    const Own own{{shared_memory()}};
    const Other other{{own.bytes + Own::kBytes}};
    const Mixed mixed{{other.bytes + Other::kBytes}};
    const bool mixes_values = plan_.pass == Pass::kForward || plan_.pass == Pass::kValues;
    const bool mixes = plan_.pass != Pass::kStatistics;
    if (mixes) stage_lines(mixed, !owns_keys(), mixes_values, channel_);

    // The products with the values come first, if they are needed, and then the scores.
    Middle s = {}, e = {};
    JAXOPS_ROLLED
    for (int of_values = !mixes_values; of_values >= 0; --of_values) {
      JAXOPS_EACH(n, kStep / kSide) e[0][n] = s[0][n], s[0][n] = {};
      JAXOPS_ROLLED
      for (int first = 0; first < max(of_values ? op_.value_width : op_.width, 1);
           first += kDepth) {
        stage_lines(own, owns_keys(), of_values, first);
        stage_lines(other, !owns_keys(), of_values, first);
        wait_copies<0>();
        round_own(own);
        round_own(other);
        if (mixes && of_values == 0 && first == 0) round_own(mixed);
        sync_block();
        multiply<T, kDepth>(s, own, warp() * kSide, other, 0);
        sync_block();
      }
    }
    JAXOPS_EACH(r, Layout::kRows) weigh(running, r, s, e, mixes_values);
    if (mixes) multiply<T>(running.sums, s, mixed);
  }

  // Turns one of this lane's rows of scores into the left factor of the last product.
  JAXOPS_DEVICE void weigh(Running& running, int r, Middle& s, const Middle& e,
                           bool mixes_values) const {
    float peak = running.peak[r];
    JAXOPS_EACH(n, kStep / kSide) {
      JAXOPS_EACH(c, Layout::kColumns) {
        const int own = line(r), other = n * kSide + Layout::column(c);
        const QueryNote& query = query_notes()[owns_keys() ? other : own];
        const KeyNote& key = key_notes()[owns_keys() ? own : other];
        const int times =
            query.deep.at(key.at.z) * query.down.at(key.at.y) * query.across.at(key.at.x);
        float& x = s[0][n].v[r][c];
        x *= op_.scale;
        if (bias_) x += load_one(bias_, static_cast<int>(key.entry - query.entry), times > 0);
        x = times ? x * kLog2E + fast_log2(static_cast<float>(times)) : -kInfinity;
        peak = fmaxf(peak, x);
        if (is_online()) continue;
        x = query.weight * fast_exp2(x - query.log_total);
        if (mixes_values) continue;
        x *= e[0][n].v[r][c] - query.mean;
        if (deltas_ && times)
          deltas_[Index{query.pixel} * op_.heads * op_.window() + (key.tap - query.tap)] = x;
        x *= op_.scale;
      }
      fence_schedule();
    }
    if (!is_online()) return;
    peak = Layout::across_row(peak, [](float a, float b) { return fmaxf(a, b); });
    const float shift = peak == -kInfinity ? 0.0f : peak,
                decay = fast_exp2(running.peak[r] - shift);
    running.peak[r] = peak;
    running.total[r] *= decay;
    running.mean[r] *= decay;
    JAXOPS_EACH(c, Layout::kColumns) {
      JAXOPS_EACH(n, kStep / kSide) {
        const float weight = s[0][n].v[r][c] = fast_exp2(s[0][n].v[r][c] - shift);
        running.total[r] += weight;
        running.mean[r] += weight * e[0][n].v[r][c];
      }
      JAXOPS_EACH(n, kSlice / kSide) running.sums[0][n].v[r][c] *= decay;
    }
  }

  JAXOPS_DEVICE void finish(Running& running) const {
    JAXOPS_EACH(r, Layout::kRows) {
      if (!is_online()) continue;
      auto sum = [](float a, float b) { return a + b; };
      const float total = Layout::across_row(running.total[r], sum);
      const float mean = Layout::across_row(running.mean[r], sum);
      // A bias of -inf may have masked every key.
      const float inverse = total == 0.0f ? 0.0f : fast_reciprocal(total);
      const QueryNote& note = query_notes()[line(r)];
      if (plan_.pass == Pass::kStatistics && note.pixel >= 0 && Layout::mate() == 0) {
        statistics_of(note.number)[0] = total == 0.0f ? 0.0f : running.peak[r] + fast_log2(total);
        statistics_of(note.number)[1] = mean * inverse;
      }
      // A point's corners are four neighbouring rows.
      constexpr int kRowStride = Layout::kMateStride == 1 ? Layout::kMates : 1;
      JAXOPS_EACH(n, kSlice / kSide) {
        JAXOPS_EACH(c, Layout::kColumns) {
          float& x = running.sums[0][n].v[r][c];
          x *= note.weight * inverse;
          if (!merges()) continue;
          x += shuffle(x, lane() ^ kRowStride);
          x += shuffle(x, lane() ^ 2 * kRowStride);
        }
      }
    }
    if (!plan_.result) return;
    const int count = remaining(plan_.width, channel_, kSlice);
    const Pointer result = plan_.result[item_] + (Index{head_} * plan_.width + channel_);
    write_out<T>(running.sums, kSide, count, [&](int i, int j, const auto& x) {
      i += warp() * kSide;
      const int row = owns_keys() ? key_notes()[i].pixel : query_notes()[i].number;
      if (row < 0 || (merges() && row % 4)) return;
      store(result + (Index{merges() ? row / 4 : row} * op_.heads * plan_.width + j), count - j, x);
    });
  }

  const PassPlan& plan_;
  const Neighborhood& op_;
  Index item_;
  int channel_, head_;
  Voxel tile_;
  Pointer bias_;
  float* deltas_;
};

template <class T>
struct NeighborhoodKernel {
  static constexpr int kThreads = PassBlock<T>::kWarps * kWarp, kBlocks = 1;
  PassPlan plan;

  JAXOPS_DEVICE void operator()(Index block) const { PassBlock<T>(plan, block).run(); }
};

}  // namespace jaxops::gpu
