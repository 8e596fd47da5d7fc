// Layer norm and softmax, GPU.
//
// Tiling: a team of 1 to 512 threads holds a row of up to 32 KB in registers, so memory sees one
//         read and one write. Of a longer row, the rest is read again from the cache.
#include "ffi/gpu/rows.h"
#include "ffi/ops/norm/gpu.h"
#include "ffi/ops/norm/op.h"

namespace jaxops::gpu {
namespace {

struct NormBody : Normalization {
  static constexpr int kBlocks = 2;

  template <class T, int kHeld>
  JAXOPS_DEVICE void operator()(Index item, const Row<T, kHeld>& row) const {
    constexpr int N = kPerChunk<T>;
    const Moments moments = row.moments(eps);
    const Pointer scales = scale[item], biases = bias[item];
    T* to = item_of<T>(out, item);
    row.each([&](Index column, int count, Floats<N> y) {
      // One operand at a time, or the registers would not allow two blocks.
      const auto factors = load<N>(scales + column, count);
      JAXOPS_EACH(i, N) y[i] = moments.standardize(y[i]) * factors[i];
      add(y, biases + column, count);
      if (activation == Activation::kGelu) activate(Activation::kGelu, y.v);
      Chunk<T>::of(y).store(to + column, count);
    });
  }
};

struct SoftmaxBody {
  static constexpr int kBlocks = 2;
  Tensor out;

  template <class T, int kHeld>
  JAXOPS_DEVICE void operator()(Index item, const Row<T, kHeld>& row) const {
    constexpr int N = kPerChunk<T>;
    float peak = -kInfinity, total = 0.0f;
    row.each([&](Index, int count, const Floats<N>& x) {
      JAXOPS_EACH(i, N) peak = i < count ? fmaxf(peak, x[i]) : peak;
    });
    peak = row.team.peak(peak);
    auto weight = [&](float x) { return fast_exp2((x - peak) * kLog2E); };
    row.each([&](Index, int count, const Floats<N>& x) {
      JAXOPS_EACH(i, N) total += i < count ? weight(x[i]) : 0.0f;
    });
    const float inverse = fast_reciprocal(row.team.sum(total));
    T* to = item_of<T>(out, item);
    row.each([&](Index column, int count, Floats<N> x) {
      JAXOPS_EACH(i, N) x[i] = weight(x[i]) * inverse;
      Chunk<T>::of(x).store(to + column, count);
    });
  }
};

}  // namespace

void normalize(const Context& context, const Normalization& norm, Index items, Index width) {
  require_one_dtype("`x` and `out`", norm.out, {norm.x});
  for_each_row(context, norm.x, items, width, NormBody{norm});
}

void run(const LayerNorm& op, Context& context) {
  const Activation activation = op.gelu ? Activation::kGelu : Activation::kNone;
  normalize(context, {op.x, op.scale, op.bias, op.out, op.eps, activation}, op.items, op.width);
}

void run(const Softmax& op, Context& context) {
  require_one_dtype("`x` and `out`", op.out, {op.x});
  for_each_row(context, op.x, op.items, op.width, SoftmaxBody{op.out});
}

}  // namespace jaxops::gpu
