// Attention of a block of queries over any number of keys, with an online softmax.
//
// Layout: everything is transposed, so that lanes run along the queries:
//             scores^T = K Q^T        out^T += V^T weights^T
//         K and V are then left operands, which need no packing; the weights come out as a packed
//         panel; and the softmax needs no sum across lanes. Only Q and the result are transposed,
//         once each.
// Tiling: keys come kKeyTile at a time. They are copied side by side as f32, since in their buffer
//         each may lie on a page of its own, and every panel of the block's queries then uses them.
#pragma once

#include "ffi/cpu/math.h"
#include "ffi/ops/attention/cpu_int8.h"

namespace jaxops::JAXOPS_VARIANT {

constexpr Index kFewestQueries = 64;

// The most queries in a block: enough to make copying the keys cheap, and few enough to leave
// several tasks for each thread.
inline Index query_block(const Context& context, Index groups, Index queries) {
  const Index blocks = max(ceil_div(queries, 512), ceil_div(4 * context.threads(), groups));
  return round_up(max(ceil_div(queries, blocks), kFewestQueries), kTileColumns);
}

// The softmax of each query's scores, and its product with the values, a tile of keys at a time.
class OnlineSoftmax {
 public:
  OnlineSoftmax(Index queries, Index keys, Index value_width, Rounding rounding, Scratch& scratch)
      : queries_(queries), value_width_(value_width), rounding_(rounding) {
    const Index columns = round_up(queries, kTileColumns);
    out_ = scratch.take(columns * padded(value_width));
    peaks_ = scratch.take(2 * columns);
    totals_ = peaks_ + columns;
    scores_ = scratch.take(min(round_up(keys, 4), kKeyTile) * kTileColumns);
    rows_ = scratch.take(kLanes * padded(value_width));
    copy({}, columns * padded(value_width), pointer_to(out_));
    for (Index i = 0; i < columns; i += kLanes) {
      store(peaks_ + i, splat(-kInfinity));
      store(totals_ + i, Vec{});
    }
  }

  // Where the scores of one panel of queries go, with a row for each key of the tile.
  Tile scores() const { return {scores_, kTileColumns}; }

  // Takes in those scores, which are of the panel that starts at query `first`.
  void add(Index first, Index keys, Tile values, Upcoming& next_values) {
    multiply_tiles({values.data, values.stride, true, rounding_}, scores(), value_width_,
                   weigh_panel(first, keys), keys, out_panel(first), true, next_values);
  }

  // The same in 8-bit integers.
  void add(Index first, Index keys, const Int8Values& values) {
    weigh_panel(first, keys);
    values.add_product(scores(), keys, tile_peaks_, tile_totals_, out_panel(first));
  }

  // Writes query i's result to the Pointer `out(i)`.
  template <class Out>
  void finish(const Out& out) {
    const Index stride = padded(value_width_);
    for (Index first = 0; first < queries_; first += kLanes) {
      float* column = out_ + first / kTileColumns * kTileColumns * stride + first % kTileColumns;
      const Vec total = load(totals_ + first);
      scale_column(column, value_width_, total == 0.0f ? Vec{} : 1.0f / total);
      for (Index e = 0; e < value_width_; e += kLanes) {
        transpose(column + e * kTileColumns, kTileColumns, rows_ + e, stride);
      }
      for (Index i = first; i < min(first + kLanes, queries_); ++i) {
        write_row(rows_ + (i - first) * stride, value_width_, out(i));
      }
    }
  }

  // Writes query i's two statistics; see op.h.
  void summarize(Index i, float* statistics) const {
    statistics[0] = peaks_[i] == -kInfinity ? 0.0f : peaks_[i];
    statistics[1] = totals_[i] == 0.0f ? 0.0f : 1.0f / totals_[i];
  }

 protected:
  // Scales one vector's width of a panel.
  static JAXOPS_INLINE void scale_column(float* column, Index rows, Vec factor) {
    for (Index i = 0; i < rows * kTileColumns; i += kTileColumns) {
      store(column + i, load(column + i) * factor);
    }
  }

  Index queries_, value_width_;
  Rounding rounding_;

 private:
  Tile out_panel(Index first) const { return {out_ + first * padded(value_width_), kTileColumns}; }

  // Returns how many queries the panel has.
  Index weigh_panel(Index first, Index keys) {
    const Index count = min(kTileColumns, queries_ - first);
    for (Index i = 0; i < count; i += kLanes) {
      weigh(keys, first + i, scores_ + i, out_panel(first).data + i);
    }
    return count;
  }

  // Turns one vector of queries' scores into weights, and rescales what they have summed so far.
  void weigh(Index keys, Index query, float* scores, float* out) {
    const Vec before = load(peaks_ + query);
    Vec peaks[kInterleave];
    JAXOPS_EACH(i, kInterleave) peaks[i] = splat(-kInfinity);
    const Index whole = keys / kInterleave * kInterleave;
    auto at = [&](Index j) { return scores + j * kTileColumns; };
    for (Index j = 0; j < whole; j += kInterleave) {
      JAXOPS_EACH(i, kInterleave) peaks[i] = larger(load(at(j + i)), peaks[i]);
    }
    Vec own = peaks[0];
    JAXOPS_EACH(i, kInterleave) own = larger(peaks[i], own);
    for (Index j = whole; j < keys; ++j) own = larger(load(at(j)), own);
    const Vec peak = larger(own, before);

    // While all of a query's keys are masked, its weights must be 0 and not exp(-inf + inf).
    const Vec shift = peak == -kInfinity ? Vec{} : peak;
    Vec total{};
    for (Index j = 0; j < whole; j += kInterleave) {
      Vec weights[kInterleave];
      JAXOPS_EACH(i, kInterleave) weights[i] = load(at(j + i)) - shift;
      exp_negative(weights);
      JAXOPS_EACH(i, kInterleave) store(at(j + i), weights[i]);
      JAXOPS_EACH(i, kInterleave) total += weights[i];
    }
    for (Index j = whole; j < keys; ++j) {
      store(at(j), exp_negative(load(at(j)) - shift));
      total += load(at(j));
    }
    Vec ends[] = {before - shift, own - shift};
    exp_negative(ends);
    const Vec decay = ends[0];
    store(tile_peaks_ + query % kTileColumns, ends[1]);
    store(tile_totals_ + query % kTileColumns, total);
    store(peaks_ + query, peak);
    store(totals_ + query, load(totals_ + query) * decay + total);
    scale_column(out, value_width_, decay);
  }

  float* out_;              // Panels of kTileColumns queries.
  float *peaks_, *totals_;  // Each query's largest score, and sum of weights relative to it.
  float *scores_, *rows_;
  float tile_peaks_[kTileColumns] = {}, tile_totals_[kTileColumns] = {};  // Of the last weights.
};

// That, with scores that are the products of queries and keys.
class Flash : public OnlineSoftmax {
 public:
  // `query(i, spare)` gives a Pointer to query i, and may build it in the padded row `spare`.
  template <class Query>
  Flash(Index queries, Index keys, Index width, Index value_width, float scale, Rounding rounding,
        const Query& query, Scratch& scratch)
      : OnlineSoftmax(queries, keys, value_width, rounding, scratch), width_(width), scale_(scale) {
    const Index tile = min(keys, kKeyTile);
    q_ = scratch.take(round_up(queries, kTileColumns) * padded(width));
    keys_ = take_tile(tile, width, scratch);
    values_ = take_tile(tile, value_width, scratch);
    spare_ = scratch.take((kLanes + 1) * padded(width));

    float* pooled = spare_ + kLanes * padded(width);
    for (Index first = 0; first < queries; first += kTileColumns) {
      const Index count = min(kTileColumns, queries - first);
      float* panel = q_ + first * padded(width);
      pack_transposed([&](Index j) { return query(first + j, pooled); }, count, width, panel,
                      spare_);
      if (!scales_late()) scale_tile({panel, kTileColumns}, width, count, scale);
    }
  }

  // Has both products taken in 8-bit integers. It comes before the first key.
  void use_int8(Scratch& scratch) {
    int8_ = {width_, queries_, scratch.take(Int8Matrix::floats(width_, queries_))};
    for (Index first = 0; first < queries_; first += kTileColumns) {
      int8_.set_panel(first, {pointer_to(q_ + first * padded(width_)), kTileColumns});
    }
    keys_ = take_tile(kKeyTile, rounded_floats(width_), scratch);
    int8_values_ = {value_width_, scratch.take(Int8Values::floats(value_width_))};
  }

  // Makes `key` and `value` number `slot` of the next tile. Null gives zeros.
  void set_key(Index slot, Pointer key, Pointer value) {
    if (int8_) {
      round_row(read_row(key, width_, spare_), width_, keys_[slot]);
    } else {
      copy(key, width_, pointer_to(keys_[slot]));
    }
    load_row(value, value_width_, values_[slot]);
  }

  // Has the next tile read where it lies, instead. Few queries do not repay copying it.
  void set_tile(Tile keys, Tile values) { keys_ = keys, values_ = values; }

  // Attends to the first `keys` slots. `adjust(first, count, scores)` may change the scores of the
  // `count` queries from `first`: that of slot j and query `first + i` is `scores[j][i]`.
  template <class Adjust>
  void attend(Index keys, Upcoming next_keys, Upcoming next_values, const Adjust& adjust) {
    if (int8_) int8_values_.set(values_, keys);
    for (Index first = 0; first < queries_; first += kTileColumns) {
      const Index count = min(kTileColumns, queries_ - first);
      for (Index j = 0; int8_ && j < keys; j += kTileRows) {
        next_keys.fetch(1);
        next_values.fetch(1);
        int8_.multiply(keys_.from(j, 0), min(kTileRows, keys - j), first, scores().from(j, 0));
      }
      if (!int8_) {
        multiply_tiles({keys_, rounding_}, {q_ + first * padded(width_), kTileColumns}, keys, count,
                       width_, scores(), false, next_keys);
      }
      if (scales_late()) scale_tile(scores(), keys, count, scale_);
      adjust(first, count, scores());
      int8_ ? add(first, keys, int8_values_) : add(first, keys, values_, next_values);
    }
  }

 private:
  // Scaling bf16 queries first would round them a second time.
  bool scales_late() const { return rounding_ != Rounding::kNone; }

  Index width_;
  float scale_;
  float* q_;         // Panels of kTileColumns queries.
  Int8Matrix int8_;  // The same queries, rounded. The keys are then codes.
  Int8Values int8_values_;
  Tile keys_, values_;
  float* spare_;
};

}  // namespace jaxops::JAXOPS_VARIANT
