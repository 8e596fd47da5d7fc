// The gradients of a layer norm, GPU.
//
// Tiling: a team holds a row, as in gpu.cu. The terms of the scale's gradient pass through the
//         workspace, and are summed as sums.h says.
#include "ffi/gpu/rows.h"
#include "ffi/gpu/sums.h"
#include "ffi/ops/norm/gpu.h"
#include "ffi/ops/norm/op.h"

namespace jaxops::gpu {
namespace {

// Takes the cotangent back through the GELU after a norm, into f32.
struct GeluGradientBody {
  static constexpr int kBlocks = 1;
  Tensor scale, bias, cotangent, out;
  float eps;

  template <class T, int kHeld>
  JAXOPS_DEVICE void operator()(Index item, const Row<T, kHeld>& row) const {
    constexpr int N = kPerChunk<T>;
    const Moments moments = row.moments(eps);
    const Pointer scales = scale[item], biases = bias[item];
    const T* from = item_of<T>(cotangent, item);
    float* to = item_of<float>(out, item);
    row.each([&](Index column, int count, Floats<N> x) {
      x = moments.normalize(x, load<N>(scales + column, count), load<N>(biases + column, count));
      const auto g = Chunk<T>::load(from + column, count).floats();
      JAXOPS_EACH(i, N) x[i] = g[i] * slope(Activation::kGelu, x[i]);
      Chunk<float, N>::of(x).store(to + column, count);
    });
  }
};

// From the gradient of a norm's result, makes that of its input and the terms of its scale's.
struct NormGradientBody {
  static constexpr int kBlocks = 1;
  Tensor d_out, scale, d_x, scale_terms;
  float eps;

  template <class T, int kHeld>
  JAXOPS_DEVICE void operator()(Index item, const Row<T, kHeld>& row) const {
    constexpr int N = kPerChunk<T>;
    const Moments moments = row.moments(eps);
    const Pointer gradient = d_out[item], scales = scale[item], terms = scale_terms[item],
                  out = d_x[item];
    float along_ones = 0.0f, along_x = 0.0f;
    row.each([&](Index column, int count, Floats<N> x) {
      const auto d = load<N>(gradient + column, count);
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
      const auto d = load<N>(gradient + column, count);
      const auto s = load<N>(scales + column, count);
      JAXOPS_EACH(i, N) {
        x[i] = d[i] * s[i] - along_ones - moments.standardize(x[i]) * along_x;
        // A single channel has no gradient, but a fused product would not cancel its own mean.
        x[i] *= column == 0 && count == 1 ? 0.0f : moments.inverse_deviation;
      }
      Chunk<T>::of(x).store(typed<T>(out) + column, count);
    });
  }
};

}  // namespace

void differentiate_norm(Context& context, const NormGradients& norm, Index items, Index width) {
  require_one_dtype("`x` and its gradient", norm.x, {norm.d_x});
  const Tensor terms =
      norm.d_scale ? context.take_rows(norm.x, width, DType::kF32) : absent(norm.x);
  if (norm.d_x || norm.d_scale) {
    for_each_row(context, norm.x, items, width,
                 NormGradientBody{norm.d_out, norm.scale, norm.d_x, terms, norm.eps});
  }
  if (norm.d_scale) sum_rows(context, terms, width, norm.d_scale);
  if (norm.d_bias) sum_rows(context, norm.d_out, width, norm.d_bias);
}

void run(const LayerNormBackward& op, Context& context) {
  require_one_dtype("`x` and `cotangent`", op.x, {op.cotangent});
  const Tensor d_out = op.gelu ? context.take_rows(op.x, op.width, DType::kF32) : op.cotangent;
  if (op.gelu) {
    for_each_row(context, op.x, op.items, op.width,
                 GeluGradientBody{op.scale, op.bias, op.cotangent, d_out, op.eps});
  }
  differentiate_norm(context, {op.x, op.scale, d_out, op.d_x, op.d_scale, op.d_bias, op.eps},
                     op.items, op.width);
}

}  // namespace jaxops::gpu
