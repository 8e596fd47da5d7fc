// The gradients of `linear` and `mlp`, GPU.
//
// What:   with h = layer_norm(x) and g = cotangent * activation'(h weight + bias),
//         d_weight = h^T g, d_bias = sum of g, d_h = g weight^T, and the norm's from d_h. An MLP
//         first makes its hidden layer again, and that layer's gradient then takes its place.
// Tiling: one launch for each. h, g and d_h pass through the workspace, where they are needed.
//         Sums over rows are cut as sums.h says, so their bits follow from the shapes alone.
#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/sums.h"
#include "ffi/ops/dense/gpu.h"
#include "ffi/ops/dense/gpu_backward.h"
#include "ffi/ops/dense/op.h"
#include "ffi/ops/norm/gpu.h"

namespace jaxops::gpu {
namespace {

// h^T g, where a product is one part of the rows that share a gradient.
struct WeightProblem {
  static constexpr bool kLeftAlongDepth = false, kRightAlongDepth = false;
  static constexpr int kBlocks = 2;
  using Note = char;
  Tensor h, g;
  Parts parts;
  Index outputs;

  template <class T>
  struct Task {
    const WeightProblem& problem;
    const Corner corner;
    const Part part;
    const Index depth;

    JAXOPS_DEVICE Task(const WeightProblem& problem_, const Corner& corner_, Note*)
        : problem(problem_),
          corner(corner_),
          part(problem.parts[corner.product]),
          depth(part.rows) {}

    template <class Left, class Right>
    JAXOPS_DEVICE void stage(const Left& left, const Right& right, Index first, int count) const {
      const Index item = part.item + first;
      stage_items(left, Left::kRows, count, corner.rows, problem.h, item, corner.row);
      stage_items(right, Right::kRows, count, corner.columns, problem.g, item, corner.column);
    }

    template <class Left>
    JAXOPS_DEVICE void adjust(const Left&, Index, int) const {}

    template <int N>
    JAXOPS_DEVICE void write(int row, int column, int count, const Floats<N>& x) const {
      const Index offset = (corner.row + row) * problem.outputs + corner.column + column;
      Chunk<float, N>::of(x).store(part.sum + offset, count);
    }
  };
};

// `g` is the gradient of the layer's result, before any activation.
void layer_gradients(const Context& context, const LayerGradients& layer, const Tensor& input,
                     const Tensor& g, const Tensor& d_input) {
  if (layer.d_weight)
    weight_gradient(context, input, g, layer.inputs, layer.outputs, layer.d_weight);
  if (layer.d_bias) sum_rows(context, g, layer.outputs, layer.d_bias);
  if (d_input) input_gradient(context, g, layer.weight, layer.inputs, layer.outputs, d_input);
}

void differentiate(const DenseBackward& op, Context& context) {
  const LayerGradients& first = op.first;
  require_one_dtype("`x`, its gradient, the weights and `cotangent`", op.cotangent,
                    {op.x, op.d_x, first.weight, op.last.weight});
  const Tensor none = absent(op.x);
  const DType dtype = op.x.base.dtype;
  const bool has_norm = static_cast<bool>(op.norm_scale);
  const bool has_activation = op.activation != Activation::kNone;
  const Tensor h = has_norm ? context.take_rows(op.x, op.inputs, dtype) : op.x;
  const Tensor d_h = has_norm ? context.take_rows(op.x, op.inputs, DType::kF32) : op.d_x;
  const Tensor g =
      has_activation || op.has_two ? context.take_rows(op.x, first.outputs, dtype) : op.cotangent;
  auto first_layer = [&](const Tensor& cotangent) {
    const Epilogue epilogue{first.bias, none, cotangent, g, op.activation};
    run_layer<false>(context,
                     {h, none, none, first.weight, epilogue, op.inputs, first.outputs, 0.0f});
  };

  if (op.d_residual) copy_rows(context, op.cotangent, op.d_residual, op.items, op.last.outputs);
  if (has_norm && (has_activation || first.d_weight || op.last.d_weight)) {
    normalize(context, {op.x, op.norm_scale, op.norm_bias, h, op.eps, Activation::kNone}, op.items,
              op.inputs);
  }
  if (op.has_two) {
    if (op.last.d_weight) first_layer(none);
    layer_gradients(context, op.last, g, op.cotangent, g);
  }
  if (has_activation) first_layer(op.has_two ? g : op.cotangent);
  layer_gradients(context, first, h, g, op.d_x || op.d_norm_scale || op.d_norm_bias ? d_h : none);
  if (has_norm) {
    differentiate_norm(context,
                       {op.x, op.norm_scale, d_h, op.d_x, op.d_norm_scale, op.d_norm_bias, op.eps},
                       op.items, op.inputs);
  }
}

}  // namespace

void weight_gradient(const Context& context, const Tensor& x, const Tensor& g, Index inputs,
                     Index outputs, const Tensor& d_weight) {
  const Grouping by{d_weight};
  const Index tiles = ceil_div(inputs, kGemmSide) * ceil_div(outputs, kGemmSide);
  const Parts parts(context, by, d_weight, inputs * outputs, tiles);
  run_gemm(context, x, WeightProblem{by(x), by(g), parts, outputs}, parts.count(), inputs, outputs);
  parts.join(context);
}

void input_gradient(const Context& context, const Tensor& g, const Tensor& weight, Index inputs,
                    Index outputs, const Tensor& d_x) {
  const Tensor none = absent(g);
  const Epilogue plain{none, none, none, d_x, Activation::kNone};
  run_layer<true>(context, {g, none, none, weight, plain, outputs, inputs, 0.0f});
}

void run(const LinearBackward& op, Context& context) { differentiate(op, context); }
void run(const MlpBackward& op, Context& context) { differentiate(op, context); }

}  // namespace jaxops::gpu
