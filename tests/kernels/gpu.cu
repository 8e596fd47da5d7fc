#include "ffi/gpu/elementwise.h"
#include "tests/kernels/op.h"

namespace jaxops::gpu {
namespace {

struct ExponentialBody : Streaming {
  Fp8Exponential op;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    auto x = Chunk<T>::load(item_of<T>(op.x, p.item) + p.channel, p.count).floats();
    JAXOPS_EACH(i, kPerChunk<T>) x[i] = fp8_exponential(x[i]);
    Chunk<T>::of(x).store(item_of<T>(op.out, p.item) + p.channel, p.count);
  }
};

}  // namespace

void run(const Fp8Exponential& op, Context& context) {
  for_each_chunk_of<F16>(context, {op.items, 1, 1, op.width}, ExponentialBody{{}, op});
}

}  // namespace jaxops::gpu
