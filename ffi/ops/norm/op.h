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

struct LayerNorm {
  Tensor x, scale, bias, out;
  Index items, width;
  float eps;
  bool gelu;

  explicit LayerNorm(Call& call)
      : x(call.input("x", "c")),
        scale(call.input("scale", "c")),
        bias(call.input("bias", "c")),
        out(call.output("out", "c")),
        items(call.items()),
        width(call.size('c')),
        eps(call.real("eps")),
        gelu(call.integer("gelu", 0, 1)) {}
};

}  // namespace jaxops
