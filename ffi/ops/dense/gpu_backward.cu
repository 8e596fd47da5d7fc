// The gradients of `linear`, GPU.
//
// What:   with h = layer_norm(x) and g = cotangent * activation'(h weight + bias),
//         d_weight = h^T g, d_bias = sum of g, d_h = g weight^T, and the norm's from d_h.
// Tiling: one launch for each. h, g and d_h pass through the workspace, where they are needed.
//         Sums over rows are cut as sums.h says, so their bits follow from the shapes alone.
#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/sums.h"
#include "ffi/ops/dense/gpu.h"
#include "ffi/ops/dense/op.h"
#include "ffi/ops/norm/gpu.h"

namespace jaxops::gpu {
namespace {

// h^T g, where a product is one part of the rows that share a gradient.
struct WeightProblem {
  static constexpr bool kLeftAlongDepth = false, kRightAlongDepth = false;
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

void weight_gradient(const Context& context, const LinearBackward& op, const Tensor& h,
                     const Tensor& g) {
  const Grouping by{op.d_weight};
  const Index tiles = ceil_div(op.inputs, kGemmSide) * ceil_div(op.outputs, kGemmSide);
  const Parts parts(context, by, op.d_weight, op.inputs * op.outputs, tiles);
  run_gemm(context, h, WeightProblem{by(h), by(g), parts, op.outputs}, parts.count(), op.inputs,
           op.outputs);
  parts.join(context);
}

// From the gradient of a norm's result, makes that of its input and the terms of its scale's.
struct NormGradientBody {
  static constexpr int kBlocks = 1;
  Tensor d_h, scale, d_x, scale_terms;
  float eps;

  template <class T, int kHeld>
  JAXOPS_DEVICE void operator()(Index item, const Row<T, kHeld>& row) const {
    constexpr int N = kPerChunk<T>;
    const Moments moments = row.moments(eps);
    const float* gradient = item_of<float>(d_h, item);
    const Pointer scales = scale[item], terms = scale_terms[item], out = d_x[item];
    float along_ones = 0.0f, along_x = 0.0f;
    row.each([&](Index column, int count, Floats<N> x) {
      const auto d = Chunk<float, N>::load(gradient + column, count).floats();
      const auto s = load<N>(scales + column, count);
      JAXOPS_EACH(i, N) {
        x[i] = d[i] * moments.standardize(x[i]);
        along_ones += d[i] * s[i];
        along_x += x[i] * s[i];
      }
      if (terms) Chunk<float, N>::of(x).store(typed<float>(terms) + column, count);
    });
    along_ones = row.mean_of(along_ones);
    along_x = row.mean_of(along_x);
    if (!out) return;
    row.each([&](Index column, int count, Floats<N> x) {
      const auto d = Chunk<float, N>::load(gradient + column, count).floats();
      const auto s = load<N>(scales + column, count);
      JAXOPS_EACH(i, N) {
        x[i] = d[i] * s[i] - along_ones - moments.standardize(x[i]) * along_x;
        x[i] *= moments.inverse_deviation;
      }
      Chunk<T>::of(x).store(typed<T>(out) + column, count);
    });
  }
};

}  // namespace

void run(const LinearBackward& op, Context& context) {
  require_one_dtype("`x`, its gradient, `weight` and `cotangent`", op.x,
                    {op.d_x, op.weight, op.cotangent});
  const Tensor none = absent(op.x);
  const DType dtype = op.x.base.dtype;
  const bool has_norm = static_cast<bool>(op.norm_scale);
  const bool has_activation = op.activation != Activation::kNone;
  // `_linear_workspace` in jaxops/ops/_dense.py makes room for these.
  const Tensor h = has_norm ? context.take_rows(op.x, op.inputs, dtype) : op.x;
  const Tensor d_h = has_norm ? context.take_rows(op.x, op.inputs, DType::kF32) : op.d_x;
  const Tensor terms = op.d_norm_scale ? context.take_rows(op.x, op.inputs, DType::kF32) : none;
  const Tensor g = has_activation ? context.take_rows(op.x, op.outputs, dtype) : op.cotangent;

  if (op.d_residual) copy_rows(context, op.cotangent, op.d_residual, op.items, op.outputs);
  if (has_norm && (has_activation || op.d_weight)) {
    normalize(context, {op.x, op.norm_scale, op.norm_bias, h, op.eps, Activation::kNone}, op.items,
              op.inputs);
  }
  if (has_activation) {
    const Epilogue slopes{op.bias, none, op.cotangent, g, op.activation};
    run_layer<false>(context, {h, none, none, op.weight, slopes, op.inputs, op.outputs, 0.0f});
  }
  if (op.d_weight) weight_gradient(context, op, h, g);
  if (op.d_bias) sum_rows(context, g, op.outputs, op.d_bias);
  if (op.d_x || op.d_norm_scale || op.d_norm_bias) {
    const Epilogue plain{none, none, none, d_h, Activation::kNone};
    run_layer<true>(context, {g, none, none, op.weight, plain, op.outputs, op.inputs, 0.0f});
  }
  if (has_norm && (op.d_x || op.d_norm_scale)) {
    for_each_row(context, op.x, op.items, op.inputs,
                 NormGradientBody{d_h, op.norm_scale, op.d_x, terms, op.eps});
  }
  if (op.d_norm_scale) sum_rows(context, terms, op.inputs, op.d_norm_scale);
  if (op.d_norm_bias) sum_rows(context, d_h, op.inputs, op.d_norm_bias);
}

}  // namespace jaxops::gpu
