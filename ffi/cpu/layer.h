// A dense layer on a tile of rows, and how a layer's rows and columns are cut into tasks.
#pragma once

#include "ffi/cpu/gemm.h"

namespace jaxops::JAXOPS_VARIANT {

// `count` rows from `first`, which share their weights, and a range of output columns.
struct Part {
  Index first, count, column, columns;
};

// Cuts `total` rows, in runs of `run` that share weights, into about equal tasks.
//
// Each task packs the weights anew, so tall tasks are cheaper: at kMostRows packing is about 1% of
// the work. Tasks get shorter to keep `row_floats` per row within kTileFloats, and to give every
// thread the same number. Where that would make them too short, columns are split instead.
class Partition {
 public:
  static constexpr Index kMostRows = 576, kFewRows = 96, kTileFloats = 512 * 1024;
  static constexpr Index kLeastWork = 1 << 19;  // Multiply-adds that take some 10 us.

  Partition(const Context& context, Index total, Index run, Index row_floats, Index columns,
            Index work_per_row, bool split_columns)
      : run_(run), runs_(total / run), columns_(columns), width_(max(columns, 1)) {
    const Index worth = ceil_div(total, ceil_div(kLeastWork, max(work_per_row, 1)));
    const bool is_heavy = work_per_row >= kLeastWork;
    const Index threads = is_heavy ? context.threads() : min(context.threads(), worth);
    const Index per_run = ceil_div(threads, runs_);
    const Index most = max(min(kMostRows, kTileFloats / max(row_floats, 1)), kTileRows);
    Index parts = ceil_div(run, most);
    if (split_columns && parts < per_run) {
      parts = max(parts, min(per_run, run / kFewRows));
      width_ = round_up(ceil_div(width_, ceil_div(per_run, parts)), kTileColumns);
    } else {
      parts = round_up(parts, per_run);
    }
    height_ = round_up(ceil_div(run, parts), kTileRows);
    down_ = ceil_div(run, height_);
    across_ = ceil_div(max(columns, 1), width_);
  }

  Index tasks() const { return runs_ * down_ * across_; }

  Part operator[](Index task) const {
    const Index column = task % across_ * width_, row = task / across_ % down_ * height_;
    return {task / across_ / down_ * run_ + row, min(height_, run_ - row), column,
            min(width_, columns_ - column)};
  }

 private:
  Index run_, runs_, columns_, width_, height_, down_, across_;
};

// Finishes a strip of a product that `bias`, `residual` and `out` span.
JAXOPS_INLINE void finish_strip(const Strip& strip, const float* bias, Activation activation,
                                Rows residual, Rows out, float* spare) {
  finish_rows(strip.values, strip.rows, strip.columns, bias + strip.column, activation,
              {residual[strip.row] + strip.column, residual.stride},
              {out[strip.row] + strip.column, out.stride}, spare);
}

// out = activation(a[rows, depth] * weight[depth, columns] + bias) + residual.
inline void dense_layer(Left a, Right weight, Pointer bias, Activation activation, Index rows,
                        Index columns, Index depth, Rows residual, Rows out, Scratch& scratch) {
  const Index most = min(columns, rows <= kUnpackedRows ? kUnpackedColumns : block_columns(depth));
  Gemm gemm(scratch);
  gemm.discard_products();
  const Tile sums = take_tile(rows, most, scratch);
  float *shift = scratch.take(padded(most)), *spare = scratch.take(padded(most));
  for (Index first = 0; first < columns; first += most) {
    const Index width = min(most, columns - first), next = first + width;
    const Rows added{residual.first + first, residual.stride},
        result{out.first + first, out.stride};
    load_row(bias + first, width, shift);
    gemm.expect(weight.from(0, next), columns - next, depth);
    gemm.expect_epilogue(result, added);
    gemm.multiply(
        a, weight.from(0, first), rows, width, depth, sums, false,
        [&](const Strip& strip) { finish_strip(strip, shift, activation, added, result, spare); });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
