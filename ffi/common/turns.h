// Sines and cosines of angles that are given in turns.
#pragma once

#include "ffi/common/tensor.h"

namespace jaxops {

struct Rotation {
  float cos, sin;
};

// Within 1e-7. Whole turns drop out exactly, so no angle needs a slow path.
JAXOPS_INLINE Rotation rotation_by(float turns) {
  const float part = turns - __builtin_rintf(turns), quarters = __builtin_rintf(4.0f * part);
  const float x = 6.28318531f * (part - 0.25f * quarters), z = x * x;
  const float sin =
      x + x * z * (-1.0f / 6 + z * (1.0f / 120 + z * (-1.0f / 5040 + z * (1.0f / 362880))));
  const float cos = 1.0f + z * (-0.5f + z * (1.0f / 24 + z * (-1.0f / 720 + z * (1.0f / 40320))));
  if (quarters == 0.0f) return {cos, sin};
  if (quarters == 1.0f) return {-sin, cos};
  if (quarters == -1.0f) return {sin, -cos};
  return {-cos, -sin};
}

}  // namespace jaxops
