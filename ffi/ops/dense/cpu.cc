// Dense layers, forward, CPU.
//
// What:   linear  out = activation(norm(x) W + b) + residual
//         mlp     out = activation(norm(x) W1 + b1) W2 + b2 + residual
// Tiling: a task is some hundreds of rows that share their weights. The norm is applied while the
//         rows are staged, and bias, activation and residual while the product is still in L1. The
//         hidden layer exists only as kBlockDepth columns of one task's rows. In int8, a row is
//         rounded as a whole, so tasks are shorter and keep all of their hidden rows.
#include "ffi/cpu/int8.h"
#include "ffi/cpu/layer.h"
#include "ffi/ops/dense/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// The rows of `part`, normalised if asked, as a left operand.
Left stage_rows(const DenseInput& op, Part part, Scratch& scratch) {
  const Pointer first = op.x[part.first];
  if (first && first.dtype == DType::kF32 && !op.norm_scale &&
      op.x.is_evenly_spaced(part.first, part.count)) {
    return {floats(first), op.x.strides[0]};
  }
  const Norm norm(op.norm_scale[part.first], op.norm_bias[part.first], op.inputs, op.eps, scratch);
  const Tile tile = take_tile(part.count, op.inputs, scratch);
  for (Index r = 0; r < part.count; ++r) norm.apply(op.x[part.first + r], tile[r]);
  return tile;
}

// The residual of `part`, copied if the way that it broadcasts leaves its rows unevenly spaced.
Rows stage_residual(const Tensor& residual, Part part, Scratch& scratch) {
  if (!residual || residual.is_evenly_spaced(part.first, part.count)) {
    return {residual[part.first] + part.column, residual.strides[0]};
  }
  const Tile tile = take_tile(part.count, part.columns, scratch);
  for (Index r = 0; r < part.count; ++r) {
    load_row(residual[part.first + r] + part.column, part.columns, tile[r]);
  }
  return {pointer_to(tile.data), tile.stride};
}

// Calls `body(part, codes, scratch)` on parts of the `run` rows from `item`, rounded for `layer`.
// A task keeps `row_floats` for each of its rows.
template <class Body>
void in_rounded_parts(const DenseInput& op, const Int8Layer& layer, Index item, Index run,
                      Index row_floats, Index outputs, Context& context, const Body& body) {
  const Index fitting = max(min(16, 12288 / max(row_floats, 1)), 2) * kTileRows;
  const Index height = min(fitting, round_up(ceil_div(run, context.threads()), kTileRows));
  context.parallel_for(ceil_div(run, height), [&](Index task, Scratch& scratch) {
    const Part part{item + task * height, min(height, run - task * height), 0, outputs};
    const Norm norm(op.norm_scale[item], op.norm_bias[item], op.inputs, op.eps, scratch);
    const Tile codes = layer.take_codes(part.count, scratch);
    float* row = scratch.take(padded(op.inputs));
    for (Index r = 0; r < part.count; ++r) {
      if (norm) norm.apply(op.x[part.first + r], row);
      layer.round(norm ? row : read_row(op.x[part.first + r], op.inputs, row), codes[r]);
    }
    body(part, codes, scratch);
  });
}

void run_in_int8(const Linear& op, Index run, Context& context) {
  Int8Layer layer(op.inputs, op.outputs, context);
  for (Index item = 0; item < op.items; item += run) {
    layer.set_weights(op.weight[item], op.bias[item], context);
    auto finish = [&](Part part, Tile codes, Scratch& scratch) {
      layer.apply(codes, part.count, op.activation, stage_residual(op.residual, part, scratch),
                  {op.out[part.first], op.outputs}, scratch);
    };
    in_rounded_parts(op, layer, item, run, op.inputs, op.outputs, context, finish);
  }
}

void run_in_int8(const Mlp& op, Index run, Context& context) {
  Int8Layer up(op.inputs, op.hidden, context), down(op.hidden, op.outputs, context);
  for (Index item = 0; item < op.items; item += run) {
    up.set_weights(op.weight1[item], op.bias1[item], context);
    down.set_weights(op.weight2[item], op.bias2[item], context);
    auto finish = [&](Part part, Tile codes, Scratch& scratch) {
      const Tile hidden = take_tile(part.count, op.hidden, scratch);
      const Tile hidden_codes = down.take_codes(part.count, scratch);
      up.apply(codes, part.count, op.activation, {}, {pointer_to(hidden.data), hidden.stride},
               scratch);
      for (Index r = 0; r < part.count; ++r) down.round(hidden[r], hidden_codes[r]);
      down.apply(hidden_codes, part.count, Activation::kNone,
                 stage_residual(op.residual, part, scratch), {op.out[part.first], op.outputs},
                 scratch);
    };
    in_rounded_parts(op, up, item, run, max(op.inputs, op.hidden), op.outputs, context, finish);
  }
}

}  // namespace

void run(const Linear& op, Context& context) {
  const Index run = shared_run(op.weight, op.bias, op.norm_scale, op.norm_bias);
  if (op.is_int8) return run_in_int8(op, run, context);
  const Partition parts(context, op.items, run, op.inputs, op.outputs, op.inputs * op.outputs,
                        true);
  context.parallel_for(parts.tasks(), [&](Index task, Scratch& scratch) {
    const Part part = parts[task];
    const Left x = stage_rows(op, part, scratch);
    const Rows residual = stage_residual(op.residual, part, scratch);
    dense_layer(x, {op.weight[part.first] + part.column, op.outputs},
                op.bias[part.first] + part.column, op.activation, part.count, part.columns,
                op.inputs, residual, {op.out[part.first] + part.column, op.outputs}, scratch);
  });
}

void run(const Mlp& op, Context& context) {
  const Index run =
      shared_run(op.weight1, op.bias1, op.weight2, op.bias2, op.norm_scale, op.norm_bias);
  if (op.is_int8) return run_in_int8(op, run, context);
  const Partition parts(context, op.items, run, op.inputs + kBlockDepth + op.outputs, op.outputs,
                        op.hidden * (op.inputs + op.outputs), false);
  context.parallel_for(parts.tasks(), [&](Index task, Scratch& scratch) {
    const Part part = parts[task];
    const Index item = part.first, rows = part.count;
    const Left x = stage_rows(op, part, scratch);
    const Right up{op.weight1[item], op.hidden}, down{op.weight2[item], op.outputs};
    const Rows residual = stage_residual(op.residual, part, scratch), out{op.out[item], op.outputs};
    Gemm gemm(scratch);
    const Tile hidden = take_tile(rows, min(op.hidden, kBlockDepth), scratch);
    const Tile sums = take_tile(rows, op.outputs, scratch);
    const float* bias1 = load_row(op.bias1[item], op.hidden, scratch);
    const float* bias2 = load_row(op.bias2[item], op.outputs, scratch);
    float* spare = scratch.take(padded(op.outputs));

    for (Index first = 0; first < max(op.hidden, 1); first += kBlockDepth) {
      const Index width = min(kBlockDepth, op.hidden - first);
      const Index next = first + width;
      gemm.expect(down.from(first, 0), op.outputs, width);
      gemm.multiply(
          x, up.from(0, first), rows, width, op.inputs, hidden, false, [&](const Strip& s) {
            activate_rows(s.values, s.rows, s.columns, bias1 + first + s.column, op.activation);
          });
      const bool is_last = next >= op.hidden;
      gemm.expect(up.from(0, next), op.hidden - next, op.inputs);
      if (is_last) gemm.expect_epilogue(out, residual);
      gemm.multiply(hidden, down.from(first, 0), rows, op.outputs, width, sums, first > 0,
                    [&](const Strip& strip) {
                      if (is_last)
                        finish_strip(strip, bias2, Activation::kNone, residual, out, spare);
                    });
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
