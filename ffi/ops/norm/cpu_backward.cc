// The gradient of `layer_norm`, CPU.
//
// Tiling: a task is a range of rows whose length follows from the width, and has its own partial
//         sums. Lanes run along the row, which is read from memory once.
#include "ffi/cpu/sums.h"
#include "ffi/ops/norm/op.h"

namespace jaxops::JAXOPS_VARIANT {

void run(const LayerNormBackward& op, Context& context) {
  const Index n = op.width, run = shared_run(op.scale, op.bias, op.d_scale, op.d_bias);
  // An f32 sum over more rows than these would lose digits.
  const Index height = min(ceil_div(Context::kElementsPerTask, round_up(n, 16)), 256);
  const Index parts = ceil_div(run, height), runs = op.items / run;
  PartialSums totals(context, {{&op.d_scale, n}, {&op.d_bias, n}}, runs * parts);
  totals.add(0, run, runs, parts, [&](Index start, Index part, float* sums, Scratch& scratch) {
    const Norm norm(op.scale[start], op.bias[start], n, op.eps, scratch);
    const Tile rows = take_tile(4, n, scratch);
    float *standard = rows[0], *slopes = rows[1], *spare = rows[2];
    const Index first = start + part * height;
    for (Index item = first; item < min(first + height, start + run); ++item) {
      const float inverse = norm.standardize(op.x[item], standard);
      const float* g = read_row(op.cotangent[item], n, rows[3]);
      if (op.gelu) {
        norm.affine(standard, spare);
        activate_rows({spare, 0}, 1, n, nullptr, Activation::kGelu, {slopes, 0});
        multiply_rows(g, slopes, n, slopes);
        g = slopes;
      }
      for (Index i = 0; i < n; i += kLanes) {
        store(sums + i, load(sums + i) + load(g + i) * load(standard + i));
      }
      add_row(g, n, sums + totals.offset(1));
      if (!op.d_x) continue;
      float* d_x = row_for(op.d_x[item], n, spare);
      norm.gradient(g, standard, inverse, d_x);
      write_row(d_x, n, op.d_x[item]);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
