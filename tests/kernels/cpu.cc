#include "ffi/cpu/fp8.h"
#include "ffi/cpu/rows.h"
#include "tests/kernels/op.h"

namespace jaxops::JAXOPS_VARIANT {

void run(const Fp8Exponential& op, Context& context) {
  context.parallel_ranges(op.items, op.width, [&](Index first, Index count, Scratch& scratch) {
    for (Index item = first; item < first + count; ++item) {
      scratch.rewind();
      float* row = load_row(op.x[item], op.width, scratch);
      for (Index i = 0; i < op.width; i += kLanes) store(row + i, fp8_exponential(load(row + i)));
      write_row(row, op.width, op.out[item]);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
