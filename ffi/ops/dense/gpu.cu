// `linear`, GPU.
//
// What:   out = activation(layer_norm(x) weight + bias) + residual.
// Tiling: see gemm.h. A block first takes the moments of its rows, and then normalises each tile of
//         them as it arrives in shared memory.
#include "ffi/ops/dense/gpu.h"
#include "ffi/ops/dense/op.h"

namespace jaxops::gpu {

template void run_layer<false>(const Context&, const Layer&);

void run(const Linear& op, Context& context) {
  refuse_int8(op.is_int8);
  require_one_dtype("`x` and `weight`", op.x, {op.weight});
  const Epilogue epilogue{op.bias, op.residual, absent(op.x), op.out, op.activation};
  run_layer<false>(context, {op.x, op.norm_scale, op.norm_bias, op.weight, epilogue, op.inputs,
                             op.outputs, op.eps});
}

}  // namespace jaxops::gpu
