// The exponential of "fp8" window layers, as a kernel of its own. It lets every input be checked on
// a back end, since a layer's own roundings would hide a wrong last bit. An item is one row.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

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

#define JAXOPS_TEST_KERNELS(X) X(fp8_exponential, Fp8Exponential)
