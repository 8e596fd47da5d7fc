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

}  // namespace

void run(const ToFp8& op, Context& context) {
  const bool is_dense = op.x.rank == 1 && op.x.strides[0] == op.width;
  const Extent extent{is_dense ? 1 : op.items, 1, 1, is_dense ? op.items * op.width : op.width};
  for_each_chunk_of<E4M3>(context, extent, ToFp8Body{{}, op});
}

}  // namespace jaxops::gpu
