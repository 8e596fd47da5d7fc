// Normalisations of the last axis. An item is one row.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

struct Softmax {
  Tensor x, out;
  Index items, width;

  explicit Softmax(Call& call)
      : x(call.input("x", "c")),
        out(call.output("out", "c")),
        items(call.items()),
        width(call.size('c')) {}
};

struct LayerNormInput {
  Tensor x, scale, bias;
  Index items, width;
  float eps;
  bool gelu;

  explicit LayerNormInput(Call& call)
      : x(call.input("x", "c")),
        scale(call.input("scale", "c")),
        bias(call.input("bias", "c")),
        items(call.items()),
        width(call.size('c')),
        eps(call.real("eps")),
        gelu(call.integer("gelu", 0, 1)) {}
};

struct LayerNorm : LayerNormInput {
  Tensor out;

  explicit LayerNorm(Call& call) : LayerNormInput(call), out(call.output("out", "c")) {}
};

struct LayerNormBackward : LayerNormInput {
  Tensor cotangent, d_x, d_scale, d_bias;

  explicit LayerNormBackward(Call& call)
      : LayerNormInput(call),
        cotangent(call.input("cotangent", "c")),
        d_x(call.optional_output("x", "c")),
        d_scale(call.optional_sum("scale", "c")),
        d_bias(call.optional_sum("bias", "c")) {}
};

}  // namespace jaxops

#define JAXOPS_NORM_KERNELS(X)              \
  X(layer_norm, LayerNorm)                  \
  X(layer_norm_backward, LayerNormBackward) \
  X(softmax, Softmax)
