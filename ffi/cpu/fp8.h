// FP8 on vectors. NaN in gives NaN out.
#pragma once

#include "ffi/common/fp8.h"
#include "ffi/cpu/simd.h"

namespace jaxops::JAXOPS_VARIANT {

using Codes = uint8_t __attribute__((vector_size(kLanes)));

JAXOPS_INLINE Vec clip(Vec x, float bound) {
  return smaller(splat(bound), larger(splat(-bound), x));
}

JAXOPS_INLINE Vec round_to_f16(Vec x) { return from_f16(to_f16(x)); }

// To f16, and that to the nearest even FP8 value within range. A zero loses its sign.
JAXOPS_INLINE Vec round_to_fp8(Vec x) {
  x = clip(round_to_f16(x), kLargestFp8);
  // Floats near `rounder` lie as far apart as FP8 values do near `x`.
  const Vec power = larger(splat(kLeastNormalFp8), (Vec)((Bits)x & 0x7f800000u));
  const Vec rounder = power * 0x1.8p20f;
  return (x + rounder) - rounder;
}

// As an f16 with the same exponent and mantissa bits, a code is 2^8 times too small.
JAXOPS_INLINE Vec from_e4m3(Codes codes) {
  const Halves bits = __builtin_convertvector(codes, Halves), size = (bits & 0x7f) << 7;
  const Halves nan = (size + 0x80) & 0x4000;
  return from_f16((bits & 0x80) << 8 | size | nan) * 256.0f;
}

JAXOPS_INLINE Codes to_e4m3(Vec x) {
  const Vec size = absolute(round_to_fp8(x)) * 0x1p-8f;
  const Vec finite = size == size ? size : splat(1.875f);  // Whose code is NaN's.
  const Halves bits = to_f16((Vec)((Bits)finite | ((Bits)x & 0x80000000u)));
  return __builtin_convertvector((bits >> 8 & 0x80) | (bits >> 7 & 0x7f), Codes);
}

// Of an f16 value.
JAXOPS_INLINE Vec fp8_exponential(Vec s) {
  using Fit = Fp8ExponentialFit;
  const Vec t = clip(round_to_f16(s * Fit::kScale), Fit::kBound);
  const Vec p = round_to_f16(t * round_to_f16(Fit::kSlope - t * t) + Fit::kShift);
  return (Vec)((((Bits)p & 0x7fffffu) << 5) + (112u << 23)) + p * 0.0f;
}

}  // namespace jaxops::JAXOPS_VARIANT
