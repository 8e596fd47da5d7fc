// Rounding to FP8, CPU.
//
// Tiling: rows that lie side by side are one long row, and a task is a range of it.
#include "ffi/cpu/fp8.h"
#include "ffi/cpu/rows.h"
#include "ffi/ops/fp8/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// Calls `body(from, count, to, scratch)` on runs that cover the elements.
template <class Op, class Body>
void for_each_run(const Op& op, Context& context, const Body& body) {
  const bool is_dense = op.x.rank == 1 && op.x.strides[0] == op.width;
  const Index length = is_dense ? op.items * op.width : op.width;
  context.parallel_ranges(op.items * op.width, 1, [&](Index at, Index left, Scratch& scratch) {
    for (Index count; left > 0; at += count, left -= count) {
      count = min(left, length - at % length);
      scratch.rewind();
      body(op.x[at / length] + at % length, count, op.out.base + at, scratch);
    }
  });
}

}  // namespace

void run(const ToFp8& op, Context& context) {
  for_each_run(op, context, [](Pointer from, Index n, Pointer to, Scratch&) { copy(from, n, to); });
}

void run(const Fp8Exponential& op, Context& context) {
  for_each_run(op, context, [](Pointer from, Index n, Pointer to, Scratch& scratch) {
    float* row = load_row(from, n, scratch);
    for (Index i = 0; i < n; i += kLanes) store(row + i, fp8_exponential(load(row + i)));
    write_row(row, n, to);
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
