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

// The exponential of "fp8" window layers. No op calls it: it lets every input be checked on a
// device, since a layer's own roundings would hide a wrong last bit.
struct Fp8Exponential {
  Tensor x, out;
  Index items, width;

  explicit Fp8Exponential(Call& call)
      : x(call.input("x", "c")),
        out(call.output("out", "c")),
        items(call.items()),
        width(call.size('c')) {
    call.require(x.base.dtype == DType::kF16 && out.base.dtype == DType::kF16,
                 "`x` and `out` must be f16");
  }
};

}  // namespace jaxops
