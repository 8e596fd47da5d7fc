// FP8 conversions, with a chip's instructions where it has them. NaN in gives NaN out.
#pragma once

#include "ffi/common/fp8.h"
#include "ffi/gpu/vendor.h"

namespace jaxops::gpu {

JAXOPS_DEVICE float clip(float x, float bound) {
  return x > bound ? bound : x < -bound ? -bound : x;
}

JAXOPS_DEVICE float round_to_f16(float x) {
  return widen_f16(static_cast<uint16_t>(pack_f16(x, 0.0f)));
}

// Floats near this lie as far apart as FP8 values do near `x`.
JAXOPS_DEVICE float fp8_rounder(float x) {
  return fmaxf(bit_cast<float>(bit_cast<uint32_t>(x) & 0x7f800000), kLeastNormalFp8) * 0x1p20f;
}

// Two codes, each of the nearest even FP8 value to the nearest even f16, within range.
JAXOPS_DEVICE uint32_t to_e4m3(float low, float high) {
  const uint32_t halves = pack_f16(low, high);
  low = clip(widen_f16(static_cast<uint16_t>(halves)), kLargestFp8);
  high = clip(widen_f16(static_cast<uint16_t>(halves >> 16)), kLargestFp8);
#ifdef JAXOPS_E4M3
  return pack_e4m3(low, high);
#else
  auto code = [](float x) {
    const float rounder = fp8_rounder(x), sum = rounder + fabsf(x);
    const uint32_t steps = bit_cast<uint32_t>(sum) & 31,
                   exponent = bit_cast<uint32_t>(rounder) >> 20;
    return x != x ? 0x7f
                  : (exponent - 8 * (127 + 20 - 6) + steps) | (bit_cast<uint32_t>(x) >> 24 & 0x80);
  };
  return code(low) | code(high) << 8;
#endif
}

// Codes `first` and `first + 2` of a word, as two f16 values. With the same exponent and mantissa
// bits, an f16 is 2^8 times too small.
JAXOPS_DEVICE uint32_t widen_e4m3(uint32_t word, int first) {
  word = first ? word : word << 8;
  const uint32_t size = word >> 1 & 0x3f803f80, nan = (size + 0x00800080) & 0x40004000;
  return multiply_f16_pairs((word & 0x80008000) | size | nan, 0x5c005c00);
}

// The values of `to_e4m3`'s two codes, as f16.
JAXOPS_DEVICE uint32_t pack_fp8_values(float low, float high) {
#if defined(JAXOPS_MMA) && defined(JAXOPS_E4M3)
  return through_e4m3(pack_f16(low, high));
#else
  const uint32_t codes = to_e4m3(low, high);
  return widen_e4m3(codes | codes << 8, 0);
#endif
}

JAXOPS_DEVICE float round_to_fp8(float x) {
  return widen_f16(static_cast<uint16_t>(pack_fp8_values(x, 0.0f)));
}

// Of an f16 value.
JAXOPS_DEVICE float fp8_exponential(float s) {
  using Fit = Fp8ExponentialFit;
  const float t = clip(round_to_f16(s * Fit::kScale), Fit::kBound);
  const float p = round_to_f16(t * round_to_f16(Fit::kSlope - t * t) + Fit::kShift);
  return bit_cast<float>(((bit_cast<uint32_t>(p) & 0x7fffff) << 5) + (112 << 23)) + p * 0.0f;
}

}  // namespace jaxops::gpu
