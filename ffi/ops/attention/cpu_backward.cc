// The gradient of `attention`, CPU.
//
// What:   the weights P come again from the scores and the saved statistics. With g the cotangent,
//             dS = P * (g V^T - sum(g * out))     dV = P^T g     dK = dS^T Q     dQ = dS K
// Layout: as in flash.h, lanes run along the queries, so P and dS are made transposed.
// Tiling: a task takes a slice of one head's keys, and so is the one writer of their gradients.
//         Blocks of queries pass over tiles of the slice. Where few heads need several slices, each
//         leaves its own dQ, and those are added in order. Slices follow from the shapes alone.
#include "ffi/cpu/math.h"
#include "ffi/ops/attention/cpu_terms.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kPanel = 64, kQueryBlock = 4 * kPanel, kKeyTile = 96;
constexpr Index kLeastSlice = 512, kEnoughTasks = 32;

class Slice {
 public:
  Slice(const AttentionBackward& op, Index item, Index head, Index first, Index keys,
        Scratch& scratch)
      : op_(op),
        head_(op, item, head, kKeyTile, scratch),
        first_(first),
        keys_(keys),
        d_(op.width),
        e_(op.value_width),
        rounding_(rounding_for(op.q)),
        d_bias_(op.d_bias[item] + (head * op.bias_rows * op.bias_columns)) {
    const Index block = min(kQueryBlock, round_up(op.queries, kPanel)), panels = block / kPanel;
    const Index tile = padded(min(kKeyTile, keys)), widest = max(d_, e_);
    take_tiles({&q_, &g_}, block, widest, scratch);
    take_tiles({&q_panels_, &g_panels_, &d_q_panels_}, panels * padded(widest), kPanel, scratch);
    take_tiles({&k_, &v_}, tile, widest, scratch);
    take_tiles({&weights_, &d_scores_}, tile, kPanel, scratch);
    take_tiles({&d_k_, &d_v_}, keys, widest, scratch);
    notes_ = take_tile(3, block, scratch);
    spare_ = take_tile(kLanes, max(widest, tile), scratch);
    bias_sums_ = scratch.take(keys);
    copy({}, 2 * keys * d_k_.stride, pointer_to(d_k_.data));
    copy({}, keys, pointer_to(bias_sums_));
  }

  // Writes this slice's share of query i's gradient to the Pointer `d_q(i)`.
  template <class Out>
  void run(const Out& d_q) {
    clear_bias_gradient();
    for (Index start = 0; start < op_.queries; start += kQueryBlock) {
      const Index queries = min(kQueryBlock, op_.queries - start);
      const Index end = op_.is_causal ? min(first_ + keys_, start + queries) : first_ + keys_;
      load_queries(start, queries);
      for (Index tile = first_, length; tile < end; tile += length) {
        length = ceil_div(end - tile, ceil_div(end - tile, kKeyTile));
        attend(start, queries, tile, length);
      }
      for (Index i = 0; op_.d_q && i < queries; i += kLanes) {
        transpose_tile(panel(d_q_panels_, i), d_, kLanes, spare_);
        for (Index lane = 0; lane < min(kLanes, queries - i); ++lane) {
          scale_row(spare_[lane]);
          write_row(spare_[lane], d_, d_q(start + i + lane));
        }
      }
    }
    for (Index j = 0; j < keys_; ++j) {
      if (scales_late()) scale_row(d_k_[j]);
      if (op_.d_k) write_row(d_k_[j], d_, head_.token(op_.d_k, first_ + j, d_));
      if (op_.d_v) write_row(d_v_[j], e_, head_.token(op_.d_v, first_ + j, e_));
    }
    if (has_bias_gradient() && op_.bias_rows == 1) write_row(bias_sums_, keys_, d_bias_ + first_);
  }

 private:
  // One that is the same for all keys changes no weight.
  bool has_bias_gradient() const { return d_bias_ && op_.bias_columns > 1; }

  void clear_bias_gradient() const {
    const Index count = op_.bias_columns > 1 ? keys_ : first_ == 0;
    for (Index row = 0; d_bias_ && count && row < op_.bias_rows; ++row) {
      copy({}, count, d_bias_ + (row * op_.bias_columns + first_));
    }
  }

  // The transposed tile that starts with query `i` of the block.
  Tile panel(Tile panels, Index i) const {
    return panels.from(i / kPanel * padded(max(d_, e_)), i % kPanel);
  }

  bool scales_late() const { return rounding_ != Rounding::kNone; }  // As `Flash` does.
  void scale_row(float* row) const { scale_tile({row, 0}, 1, d_, op_.scale); }

  void load_queries(Index start, Index queries) {
    for (Index i = 0; i < padded(queries); ++i) {
      auto row = [&](const Tensor& tokens, Index width) {
        return i < queries ? head_.token(tokens, start + i, width) : Pointer{};
      };
      load_row(row(op_.q, d_), d_, q_[i]);
      if (!scales_late()) scale_row(q_[i]);
      const float* g = load_row(row(op_.cotangent, e_), e_, g_[i]);
      const float* out = read_row(row(op_.out, e_), e_, spare_[0]);
      const float* statistics = floats(row(op_.statistics, 2));
      for (int j = 0; j < 2; ++j) notes_[j][i] = statistics ? statistics[j] : 0.0f;
      notes_[2][i] = sum_row(e_, [&](Index j) { return load(g + j) * load(out + j); });
    }
    for (Index i = 0; i < queries; i += kPanel) {
      const Index count = min(kPanel, queries - i);
      transpose_tile(q_.from(i, 0), count, d_, panel(q_panels_, i));
      transpose_tile(g_.from(i, 0), count, e_, panel(g_panels_, i));
      copy({}, padded(d_) * d_q_panels_.stride, pointer_to(panel(d_q_panels_, i).data));
    }
  }

  void attend(Index start, Index queries, Index key, Index keys) {
    const Index next = key + keys, ahead = min(kKeyTile, first_ + keys_ - next);
    head_.trim(key, keys);
    if (keys == 0) return;
    for (Index j = 0; j < keys; ++j) {
      copy(head_.valid_token(op_.k, key + j, d_), d_, pointer_to(k_[j]));
      copy(head_.valid_token(op_.v, key + j, e_), e_, pointer_to(v_[j]));
    }
    Upcoming next_keys{head_.token(op_.k, next, d_), op_.heads * d_, ahead, d_};
    Upcoming next_values{head_.token(op_.v, next, e_), op_.heads * e_, ahead, e_};
    for (Index i = 0; i < queries; i += kPanel) {
      const Index count = min(kPanel, queries - i);
      if (op_.is_causal && key >= start + i + count) continue;
      multiply_tiles({k_, rounding_}, panel(q_panels_, i), keys, count, d_, weights_, false,
                     next_keys);
      if (scales_late()) scale_tile(weights_, keys, count, op_.scale);
      head_.adjust(start + i, count, key, keys, weights_);
      multiply_tiles({v_, rounding_}, panel(g_panels_, i), keys, count, e_, d_scores_, false,
                     next_values);
      for (Index j = 0; j < count; j += kLanes) weigh(i + j, j, keys);
      if (op_.d_v) {
        multiply_tiles({weights_, rounding_}, g_.from(i, 0), keys, e_, count,
                       d_v_.from(key - first_, 0), true);
      }
      if (op_.d_k) {
        multiply_tiles({d_scores_, rounding_}, q_.from(i, 0), keys, d_, count,
                       d_k_.from(key - first_, 0), true);
      }
      if (op_.d_q) {
        multiply_tiles({k_.data, k_.stride, true, rounding_}, d_scores_, d_, count, keys,
                       panel(d_q_panels_, i), true);
      }
      if (has_bias_gradient()) add_to_bias(start + i, count, key, keys);
    }
  }

  // Turns one vector of queries' scores into P, and their g V^T into dS.
  template <int N = kInterleave>
  void weigh(Index query, Index column, Index keys, Index j = 0) const {
    const Vec shift = load(notes_[0] + query), inverse = load(notes_[1] + query);
    const Vec mean = load(notes_[2] + query);
    const Tile weights = weights_.from(0, column), d_scores = d_scores_.from(0, column);
    for (; j + N <= keys; j += N) {
      Vec p[N];
      JAXOPS_EACH(n, N) p[n] = load(weights[j + n]) - shift;
      exp_negative(p);
      JAXOPS_EACH(n, N) {
        store(weights[j + n], p[n] *= inverse);
        store(d_scores[j + n], p[n] * (load(d_scores[j + n]) - mean));
      }
    }
    if constexpr (N > 1) weigh<1>(query, column, keys, j);
  }

  void add_to_bias(Index query, Index queries, Index key, Index keys) const {
    for (Index j = 0; op_.bias_rows == 1 && j < keys; ++j) {
      bias_sums_[key - first_ + j] +=
          sum_row(queries, [&](Index i) { return load(d_scores_[j] + i); });
    }
    for (Index i = 0; op_.bias_rows > 1 && i < queries; i += kLanes) {
      transpose_tile(d_scores_.from(0, i), keys, kLanes, spare_);
      for (Index lane = 0; lane < min(kLanes, queries - i); ++lane) {
        write_row(spare_[lane], keys, d_bias_ + ((query + i + lane) * op_.keys + key));
      }
    }
  }

  const AttentionBackward& op_;
  const Head head_;
  const Index first_, keys_, d_, e_;
  const Rounding rounding_;
  const Pointer d_bias_;
  Tile q_, g_, q_panels_, g_panels_, d_q_panels_;  // Of the block.
  Tile notes_;                                     // Its two statistics, and sum(g * out).
  Tile k_, v_, weights_, d_scores_;                // Of the tile.
  Tile d_k_, d_v_, spare_;
  float* bias_sums_;
};

}  // namespace

void run(const AttentionBackward& op, Context& context) {
  const Index groups = op.items * op.heads, d = op.width;
  const Index slices = max(min(ceil_div(op.keys, kLeastSlice), ceil_div(kEnoughTasks, groups)), 1);
  const bool has_shares = slices > 1 && op.d_q;
  const Tile shares{context.shared(has_shares * groups * slices * op.queries * padded(d)),
                    padded(d)};
  auto d_q = [&](Index group, Index query) {
    return op.d_q[group / op.heads] + (query * op.heads + group % op.heads) * d;
  };
  context.parallel_for(groups * slices, [&](Index task, Scratch& scratch) {
    const Index group = task / slices, length = ceil_div(op.keys, slices);
    const Index first = task % slices * length;
    Slice(op, group / op.heads, group % op.heads, first, min(length, op.keys - first), scratch)
        .run([&](Index i) {
          return has_shares ? pointer_to(shares[task * op.queries + i]) : d_q(group, i);
        });
  });
  context.parallel_ranges(has_shares * groups * op.queries, slices * d,
                          [&](Index first, Index count, Scratch&) {
                            for (Index row = first; row < first + count; ++row) {
                              const Index group = row / op.queries, query = row % op.queries;
                              float* total = shares[group * slices * op.queries + query];
                              for (Index slice = 1; slice < slices; ++slice) {
                                const float* share = total + slice * op.queries * shares.stride;
                                for (Index i = 0; i < d; ++i) total[i] += share[i];
                              }
                              write_row(total, d, d_q(group, query));
                            }
                          });
}

}  // namespace jaxops::JAXOPS_VARIANT
