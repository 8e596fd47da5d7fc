// Dense layers, forward, CPU.
//
// What:   linear  out = activation(norm(x) W + b) + residual
//         mlp     out = activation(norm(x) W1 + b1) W2 + b2 + residual
// Tiling: a task is some hundreds of rows that share their weights. The norm is applied while the
//         rows are staged, and bias, activation and residual while the product is still in L1. The
//         hidden layer exists only as kBlockDepth columns of one task's rows.
#include "ffi/ops/dense/cpu.h"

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
  return {tile, rounding_for(op.x)};
}

// For so few rows that threads must share out the weights instead. The two layers run in turn, and
// give the same bits as when they are fused.
void run_by_columns(const Mlp& op, Index run, Context& context) {
  const Tile hidden = shared_tile(op.items, op.hidden, context);
  const Partition up(context, op.items, run, op.inputs, op.hidden, op.inputs * op.hidden, true);
  context.parallel_for(up.tasks(), [&](Index task, Scratch& scratch) {
    const Part part = up[task];
    dense_layer(stage_rows(op, part, scratch), {op.weight1[part.first] + part.column, op.hidden},
                op.bias1[part.first] + part.column, op.activation, part.count, part.columns,
                op.inputs, {}, {pointer_to(hidden[part.first] + part.column), hidden.stride},
                scratch);
  });
  const Partition down(context, op.items, run, op.hidden, op.outputs, op.hidden * op.outputs, true);
  context.parallel_for(down.tasks(), [&](Index task, Scratch& scratch) {
    const Part part = down[task];
    dense_layer({hidden.from(part.first, 0), rounding_for(op.x)},
                {op.weight2[part.first] + part.column, op.outputs},
                op.bias2[part.first] + part.column, Activation::kNone, part.count, part.columns,
                op.hidden, stage_residual(op.residual, part, scratch),
                {op.out[part.first] + part.column, op.outputs}, scratch);
  });
}

}  // namespace

void run(const Linear& op, Context& context) {
  const Index run = shared_run(op.weight, op.scale, op.bias, op.norm_scale, op.norm_bias);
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
  const Index run = shared_run(op.weight1, op.scale1, op.bias1, op.weight2, op.scale2, op.bias2,
                               op.norm_scale, op.norm_bias);
  if (op.is_int8) return run_in_int8(op, run, context);
  if (op.items < Partition::kFewRows / 2 * context.threads() && op.hidden > kBlockDepth) {
    return run_by_columns(op, run, context);
  }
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
      gemm.multiply({hidden, x.rounding}, down.from(first, 0), rows, op.outputs, width, sums,
                    first > 0, [&](const Strip& strip) {
                      if (is_last)
                        finish_strip(strip, bias2, Activation::kNone, residual, out, spare);
                    });
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
