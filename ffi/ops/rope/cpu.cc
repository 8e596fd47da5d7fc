// Rotary position embedding, CPU.
//
// What:   each pair (a, b) of a row becomes (a cos - b sin, b cos + a sin).
// Tiling: lanes run along the row, and a pair's partner comes from one in-register swap.
#include "ffi/cpu/rows.h"
#include "ffi/ops/rope/op.h"

namespace jaxops::JAXOPS_VARIANT {

void run(const Rope& op, Context& context) {
  const Index n = op.width;
  const Vec signs = (lane_numbers() & 1) != 0 ? splat(1.0f) : splat(-1.0f);
  context.parallel_ranges(op.items * op.rows, n, [&](Index first, Index count, Scratch& scratch) {
    float* spares[] = {scratch.take(padded(n)), scratch.take(padded(n)), scratch.take(padded(n))};
    for (Index index = first; index < first + count; ++index) {
      const Index item = index / op.rows, r = index % op.rows, angles = r % op.period * n;
      const Pointer from = op.x[item] + r * n, to = op.out[item] + r * n;
      if (r >= op.rotated) {
        copy(from, n, to);
        continue;
      }
      const float* x = read_row(from, n, spares[0]);
      const float* cos = read_row(op.cos[item] + angles, n, spares[1]);
      const float* sin = read_row(op.sin[item] + angles, n, spares[2]);
      float* out = row_for(to, n, spares[0]);
      for (Index i = 0; i < n; i += kLanes) {
        const Vec v = load(x + i);
        store(out + i, v * load(cos + i) + swap_lanes<1>(v) * signs * load(sin + i));
      }
      write_row(out, n, to);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
