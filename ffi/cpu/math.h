// Vector exp and erfc, and the activations made of them. NaN in gives NaN out.
#pragma once

#include "ffi/cpu/simd.h"

namespace jaxops::JAXOPS_VARIANT {

// 2^x for x <= 0, within 3e-7 relative. Exactly 0 below -126.5, so for -inf too.
JAXOPS_INLINE Vec exp2_negative(Vec x) {
  x = larger(splat(-127.0f), x);
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  const Vec rounded = x + kRounder;
  const Vec f = x - (rounded - kRounder);
  // The minimax fit of 2^f on [-1/2, 1/2] that is exact at 0.
  Vec p = f * 0.00132647366f + 0.00967151672f;
  p = p * f + 0.0555073358f;
  p = p * f + 0.240222424f;
  p = p * f + 0.693147004f;
  p = p * f + 1.0f;
  return p * (Vec)((Bits)rounded << 23);
}

// e^x for x <= 0.
JAXOPS_INLINE Vec exp_negative(Vec x) { return exp2_negative(x * 1.44269504f); }

// Past this the normal distribution's tail is 0 in f32.
constexpr float kTailEnd = 16.0f;

// erfc(x / sqrt(2)) / 2 for x in [0, kTailEnd], within 3e-7. The polynomial is a minimax fit of its
// base-2 logarithm, weighted by its square root; unlike 1 - erf, that keeps the tail's digits.
JAXOPS_INLINE Vec normal_tail(Vec x) {
  Vec p = x * -2.3605817e-07f + 4.7622234e-06f;
  p = p * x - 2.94309075e-06f;
  p = p * x - 0.000628826208f;
  p = p * x + 0.00777118141f;
  p = p * x - 0.053025417f;
  p = p * x - 0.459026605f;
  p = p * x - 1.15112555f;
  return exp2_negative(p * x - 1.0f);
}

JAXOPS_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(-absolute(x));
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}

template <Activation kActivation>
JAXOPS_INLINE Vec activate(Vec x) {
  if constexpr (kActivation == Activation::kGelu) {
    const Vec size = smaller(splat(kTailEnd), absolute(x));
    return larger(Vec{}, x) - size * normal_tail(size);
  } else if constexpr (kActivation == Activation::kRelu) {
    return larger(Vec{}, x);
  } else if constexpr (kActivation == Activation::kSilu) {
    return x * sigmoid(x);
  } else {
    return x;
  }
}

// The derivative of `activate`.
JAXOPS_INLINE Vec slope(Activation activation, Vec x) {
  if (activation == Activation::kGelu) {
    const Vec size = smaller(splat(kTailEnd), absolute(x));
    const Vec below = normal_tail(size) - size * 0.39894228f * exp_negative(size * size * -0.5f);
    return x < 0.0f ? below : 1.0f - below;
  }
  if (activation == Activation::kRelu) return x > 0.0f ? splat(1.0f) : Vec{};
  if (activation == Activation::kSilu) return sigmoid(x) * (1.0f + x * sigmoid(-x));
  return splat(1.0f);
}

}  // namespace jaxops::JAXOPS_VARIANT
