// The GPU's layer norm, for the other ops that need one.
#pragma once

#include "ffi/gpu/context.h"

namespace jaxops::gpu {

struct Normalization {
  Tensor x, scale, bias, out;
  float eps;
  Activation activation;
};

void normalize(const Context& context, const Normalization& norm, Index items, Index width);

}  // namespace jaxops::gpu
