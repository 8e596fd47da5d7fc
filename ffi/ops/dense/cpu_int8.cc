// Dense layers in 8-bit integers, CPU. int8.h has the arithmetic.
//
// Tiling: the weights are packed once a call, and rounded too if they are floats. All tasks share
// them. A block of them
//         stays in L2 while strips of a task's rows pass over it. A row is rounded as a whole, so a
//         task is short and keeps all of its hidden layer.
#include "ffi/cpu/int8.h"
#include "ffi/ops/dense/cpu.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

struct Int8Layer {
  Index inputs, outputs;
  Int8Matrix weight;
  float* bias;

  Int8Layer(Index inputs_, Index outputs_, Context& context)
      : inputs(inputs_),
        outputs(outputs_),
        weight(inputs, outputs, context.shared(Int8Matrix::floats(inputs, outputs))),
        bias(context.shared(padded(outputs))) {}

  void set_weights(Pointer values, Pointer scales, Pointer shifts, Context& context) const {
    load_row(shifts, outputs, bias);
    auto pack = [&](Index first, Index count, Scratch&) {
      for (Index j = first * kTileColumns; j < (first + count) * kTileColumns; j += kTileColumns) {
        const Rows panel{values + j, outputs};
        scales ? weight.set_panel(j, panel, scales + j) : weight.set_panel(j, panel);
      }
    };
    context.parallel_ranges(ceil_div(outputs, kTileColumns), inputs * kTileColumns, pack);
  }

  // out = activation(codes * weight + bias) + residual.
  void apply(Tile codes, Index rows, Activation activation, Rows residual, Rows out,
             Scratch& scratch) const {
    const Index most = weight.block_columns();
    const Tile sums = take_tile(kTileRows + 1, most, scratch);
    for (Index first = 0; first < outputs; first += most) {
      const Index width = min(most, outputs - first);
      const Index pace = ceil_div(kTileRows * kTileColumns, width);
      for (Index row = 0; row < rows; row += kTileRows) {
        const Index count = min(kTileRows, rows - row);
        Upcoming read{residual[row] + first, residual.stride, count, width};
        Upcoming written{out[row] + first, out.stride, count, width};
        for (Index j = 0; j < width; j += kTileColumns) {
          read.fetch(pace);
          written.fetch(pace);
          weight.multiply(codes.from(row, 0), count, first + j, sums.from(0, j));
        }
        finish_strip({row, count, first, width, sums}, bias, activation, residual, out,
                     sums[kTileRows]);
      }
    }
  }
};

// Calls `body(part, codes, scratch)` on parts of the `run` rows from `item`, rounded.
// A task keeps `row_floats` for each of its rows.
template <class Body>
void in_rounded_parts(const DenseInput& op, Index item, Index run, Index row_floats, Index outputs,
                      Context& context, const Body& body) {
  const Index fitting = max(min(16, 12288 / max(row_floats, 1)), 2) * kTileRows;
  const Index height = min(fitting, round_up(ceil_div(run, context.threads()), kTileRows));
  context.parallel_for(ceil_div(run, height), [&](Index task, Scratch& scratch) {
    const Part part{item + task * height, min(height, run - task * height), 0, outputs};
    const Norm norm(op.norm_scale[item], op.norm_bias[item], op.inputs, op.eps, scratch);
    const Tile codes = take_tile(part.count, rounded_floats(op.inputs), scratch);
    float* row = scratch.take(padded(op.inputs));
    for (Index r = 0; r < part.count; ++r) {
      if (norm) norm.apply(op.x[part.first + r], row);
      round_row(norm ? row : read_row(op.x[part.first + r], op.inputs, row), op.inputs, codes[r]);
    }
    body(part, codes, scratch);
  });
}

}  // namespace

void run_in_int8(const Linear& op, Index run, Context& context) {
  Int8Layer layer(op.inputs, op.outputs, context);
  for (Index item = 0; item < op.items; item += run) {
    layer.set_weights(op.weight[item], op.scale[item], op.bias[item], context);
    auto finish = [&](Part part, Tile codes, Scratch& scratch) {
      layer.apply(codes, part.count, op.activation, stage_residual(op.residual, part, scratch),
                  {op.out[part.first], op.outputs}, scratch);
    };
    in_rounded_parts(op, item, run, op.inputs, op.outputs, context, finish);
  }
}

void run_in_int8(const Mlp& op, Index run, Context& context) {
  Int8Layer up(op.inputs, op.hidden, context), down(op.hidden, op.outputs, context);
  for (Index item = 0; item < op.items; item += run) {
    up.set_weights(op.weight1[item], op.scale1[item], op.bias1[item], context);
    down.set_weights(op.weight2[item], op.scale2[item], op.bias2[item], context);
    auto finish = [&](Part part, Tile codes, Scratch& scratch) {
      const Tile hidden = take_tile(part.count, op.hidden, scratch);
      const Tile hidden_codes = take_tile(part.count, rounded_floats(op.hidden), scratch);
      up.apply(codes, part.count, op.activation, {}, {pointer_to(hidden.data), hidden.stride},
               scratch);
      for (Index r = 0; r < part.count; ++r) round_row(hidden[r], op.hidden, hidden_codes[r]);
      down.apply(hidden_codes, part.count, Activation::kNone,
                 stage_residual(op.residual, part, scratch), {op.out[part.first], op.outputs},
                 scratch);
    };
    in_rounded_parts(op, item, run, max(op.inputs, op.hidden), op.outputs, context, finish);
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
