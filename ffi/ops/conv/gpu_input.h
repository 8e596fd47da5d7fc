// A convolution's input as it is multiplied: after its group norm and activation.
#pragma once

#include "ffi/gpu/context.h"
#include "ffi/ops/conv/op.h"

namespace jaxops::gpu {

// It lies in the workspace, unless it is the op's own.
Tensor prepare_input(Context& context, const Convolution& op);

}  // namespace jaxops::gpu
