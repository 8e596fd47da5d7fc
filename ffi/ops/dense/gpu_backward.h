// The two products in the gradient of `x weight`, for the other ops that need them. An item is a
// row, and `g` is the gradient of its result.
#pragma once

#include "ffi/gpu/context.h"

namespace jaxops::gpu {

// d_weight = x^T g, over the items that share it.
void weight_gradient(const Context& context, const Tensor& x, const Tensor& g, Index inputs,
                     Index outputs, const Tensor& d_weight);

// d_x = g weight^T.
void input_gradient(const Context& context, const Tensor& g, const Tensor& weight, Index inputs,
                    Index outputs, const Tensor& d_x);

}  // namespace jaxops::gpu
