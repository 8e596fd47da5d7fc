// What attention and its gradient must work out alike.
#pragma once

#include "ffi/gpu/math.h"

namespace jaxops::gpu {

// A score in base 2 plus a bias. A finite bias must stay finite there, and one of -inf masks a NaN.
JAXOPS_DEVICE float with_bias(float score, float bias) {
  const float bounded = fabsf(bias) <= __FLT_MAX__ ? fminf(fmaxf(bias, -0x1p127f), 0x1p127f) : bias;
  return bias == -kInfinity ? bias : score + bounded * kLog2E;
}

}  // namespace jaxops::gpu
