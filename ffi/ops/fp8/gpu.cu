// Rounding to FP8, GPU.
//
// Tiling: a thread makes 16 codes. Rows that lie side by side are one long row.
#include "ffi/gpu/elementwise.h"
#include "ffi/ops/fp8/op.h"

namespace jaxops::gpu {
namespace {

struct ToFp8Body : Streaming {
  ToFp8 op;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    const auto x = load_any<kPerChunk<T>>(op.x[p.item] + p.channel, p.count);
    Chunk<T>::of(x).store(item_of<T>(op.out, p.item) + p.channel, p.count);
  }
};

struct ExponentialBody : Streaming {
  Fp8Exponential op;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    auto x = Chunk<T>::load(item_of<T>(op.x, p.item) + p.channel, p.count).floats();
    JAXOPS_EACH(i, kPerChunk<T>) x[i] = fp8_exponential(x[i]);
    Chunk<T>::of(x).store(item_of<T>(op.out, p.item) + p.channel, p.count);
  }
};

template <class Op>
Extent extent_of(const Op& op) {
  const bool is_dense = op.x.rank == 1 && op.x.strides[0] == op.width;
  return {is_dense ? 1 : op.items, 1, 1, is_dense ? op.items * op.width : op.width};
}

}  // namespace

void run(const ToFp8& op, Context& context) {
  for_each_chunk_of<E4M3>(context, extent_of(op), ToFp8Body{{}, op});
}

void run(const Fp8Exponential& op, Context& context) {
  for_each_chunk_of<F16>(context, extent_of(op), ExponentialBody{{}, op});
}

}  // namespace jaxops::gpu
