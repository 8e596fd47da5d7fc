// The GPU's layer norm and its gradients, for the other ops that need one.
#pragma once

#include "ffi/gpu/context.h"

namespace jaxops::gpu {

struct Normalization {
  Tensor x, scale, bias, out;
  float eps;
  Activation activation;
};

void normalize(const Context& context, const Normalization& norm, Index items, Index width);

// `d_out` is the gradient of the result. Any of the three after it may be absent.
struct NormGradients {
  Tensor x, scale, d_out, d_x, d_scale, d_bias;
  float eps;
};

// For `d_scale`, it takes an f32 row of the workspace.
void differentiate_norm(Context& context, const NormGradients& norm, Index items, Index width);

}  // namespace jaxops::gpu
