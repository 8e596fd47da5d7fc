// Rounding to FP8, CPU.
//
// Tiling: rows that lie side by side are one long row, and a task is a range of it.
#include "ffi/cpu/rows.h"
#include "ffi/ops/fp8/op.h"

namespace jaxops::JAXOPS_VARIANT {

void run(const ToFp8& op, Context& context) {
  const bool is_dense = op.x.rank == 1 && op.x.strides[0] == op.width;
  const Index length = is_dense ? op.items * op.width : op.width;
  context.parallel_ranges(op.items * op.width, 1, [&](Index at, Index left, Scratch&) {
    for (Index count; left > 0; at += count, left -= count) {
      count = min(left, length - at % length);
      copy(op.x[at / length] + at % length, count, op.out.base + at);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
