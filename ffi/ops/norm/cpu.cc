// Layer norm and softmax, CPU.
//
// Tiling: lanes run along the row, which is read from memory once; later passes find it in cache.
//         A task is a range of rows.
#include "ffi/cpu/math.h"
#include "ffi/cpu/rows.h"
#include "ffi/ops/norm/op.h"

namespace jaxops::JAXOPS_VARIANT {

void run(const LayerNorm& op, Context& context) {
  const Index n = op.width, run = shared_run(op.scale, op.bias);
  const Index height = ceil_div(Context::kElementsPerTask, padded(n)), down = ceil_div(run, height);
  context.parallel_for(op.items / run * down, [&](Index task, Scratch& scratch) {
    const Index start = task / down * run, first = start + task % down * height;
    const Norm norm(op.scale[first], op.bias[first], n, op.eps, scratch);
    float* spare = scratch.take(padded(n));
    for (Index item = first; item < min(first + height, start + run); ++item) {
      const Pointer out = op.out[item];
      float* row = row_for(out, n, spare);
      norm.apply(op.x[item], row);
      if (op.gelu) {
        finish_row(row, n, nullptr, Activation::kGelu, {}, out, nullptr);
      } else {
        write_row(row, n, out);
      }
    }
  });
}

void run(const Softmax& op, Context& context) {
  const Index n = op.width;
  context.parallel_ranges(op.items, padded(n), [&](Index first, Index count, Scratch& scratch) {
    float* spare = scratch.take(padded(n));
    for (Index item = first; item < first + count; ++item) {
      const float* x = read_row(op.x[item], n, spare);
      const Pointer out = op.out[item];
      float* row = row_for(out, n, spare);

      Vec peaks = splat(-kInfinity);
      Index i = 0;
      for (; i + kLanes <= n; i += kLanes) peaks = larger(peaks, load(x + i));
      if (i < n) peaks = larger(peaks, first_lanes(n - i) ? load(x + i) : peaks);
      const float peak = largest_of(peaks);

      const float inverse = 1.0f / sum_row(n, [&](Index j) {
                              const Vec weight = exp_negative(load(x + j) - peak);
                              store(row + j, weight);
                              return weight;
                            });
      for (i = 0; i < n; i += kLanes) store(row + i, load(row + i) * inverse);
      write_row(row, n, out);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
