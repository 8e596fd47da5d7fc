// Rounding to FP8. An item is one row.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

struct ToFp8 {
  Tensor x, out;
  Index items, width;

  explicit ToFp8(Call& call) {
    call.allow_fp8();
    x = call.input("x", "c");
    out = call.output("out", "c");
    items = call.items();
    width = call.size('c');
    call.require(out.base.dtype == DType::kE4M3, "`out` must be e4m3");
  }
};

}  // namespace jaxops

#define JAXOPS_FP8_KERNELS(X) X(to_fp8, ToFp8)
