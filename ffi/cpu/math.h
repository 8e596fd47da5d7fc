// Vector exp and erfc, and the activations made of them. NaN in gives NaN out.
//
// Each works in place on N vectors, a step at a time for all of them. One polynomial is a chain of
// dependent multiply-adds, too long for the processor to overlap with the next by itself.
#pragma once

#include "ffi/common/normal_tail.h"
#include "ffi/cpu/simd.h"

namespace jaxops::JAXOPS_VARIANT {

constexpr int kInterleave = 4;  // The N that hot loops use.

// Coefficients start with the highest power's.
template <int N, int kTerms>
JAXOPS_INLINE void polynomial(const float (&coefficients)[kTerms], const Vec (&x)[N], Vec (&y)[N]) {
  JAXOPS_EACH(i, N) y[i] = splat(coefficients[0]);
  JAXOPS_EACH(term, kTerms - 1) {
    JAXOPS_EACH(i, N) y[i] = y[i] * x[i] + coefficients[term + 1];
  }
}

// 2^x for x < 127, within 3e-7 relative. Exactly 0 below -126.5, so for -inf too.
template <int N>
JAXOPS_INLINE void power_of_two(Vec (&x)[N]) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  // The minimax fit of 2^f on [-1/2, 1/2] that is exact at 0.
  constexpr float kFit[] = {0.00132647366f, 0.00967151672f, 0.0555073358f,
                            0.240222424f,   0.693147004f,   1.0f};
  Vec rounded[N], fraction[N];
  JAXOPS_EACH(i, N) x[i] = larger(splat(-127.0f), x[i]);
  JAXOPS_EACH(i, N) rounded[i] = x[i] + kRounder;
  JAXOPS_EACH(i, N) fraction[i] = x[i] - (rounded[i] - kRounder);
  polynomial(kFit, fraction, x);
  JAXOPS_EACH(i, N) x[i] *= (Vec)((Bits)rounded[i] << 23);
}

// e^x for x <= 0.
template <int N>
JAXOPS_INLINE void exp_negative(Vec (&x)[N]) {
  JAXOPS_EACH(i, N) x[i] *= 1.44269504f;
  power_of_two(x);
}

JAXOPS_INLINE Vec exp_negative(Vec x) {
  Vec one[] = {x};
  exp_negative(one);
  return one[0];
}

JAXOPS_INLINE Vec tail_argument(Vec x) { return smaller(splat(NormalTailFit::kEnd), absolute(x)); }

// erfc(x / sqrt(2)) / 2 for a `tail_argument`.
template <int N>
JAXOPS_INLINE void normal_tail(const Vec (&x)[N], Vec (&tail)[N]) {
  constexpr NormalTailFit kFit;
  polynomial(kFit.coefficients, x, tail);
  power_of_two(tail);
}

JAXOPS_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(-absolute(x));
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}

template <Activation kActivation, int N>
JAXOPS_INLINE void activate(Vec (&x)[N]) {
  if constexpr (kActivation == Activation::kGelu) {
    Vec size[N], tail[N];
    JAXOPS_EACH(i, N) size[i] = tail_argument(x[i]);
    normal_tail(size, tail);
    JAXOPS_EACH(i, N) x[i] = larger(Vec{}, x[i]) - size[i] * tail[i];
  } else if constexpr (kActivation == Activation::kRelu) {
    JAXOPS_EACH(i, N) x[i] = larger(Vec{}, x[i]);
  } else if constexpr (kActivation == Activation::kSilu) {
    JAXOPS_EACH(i, N) x[i] *= sigmoid(x[i]);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    JAXOPS_EACH(i, N) x[i] *= sigmoid(x[i] * (TanhGelu::kLinear + TanhGelu::kCubic * x[i] * x[i]));
  }
}

// The same, which also gives its derivatives.
template <Activation kActivation, int N>
JAXOPS_INLINE void activate(Vec (&x)[N], Vec (&slopes)[N]) {
  if constexpr (kActivation == Activation::kGelu) {
    Vec size[N], tail[N], density[N];
    JAXOPS_EACH(i, N) size[i] = tail_argument(x[i]);
    // log2 of exp(-x^2 / 2) / sqrt(2 pi).
    JAXOPS_EACH(i, N) density[i] = size[i] * size[i] * -0.721347520f - 1.32574806f;
    normal_tail(size, tail);
    power_of_two(density);
    JAXOPS_EACH(i, N) {
      const Vec below = tail[i] - size[i] * density[i];
      slopes[i] = x[i] < 0.0f ? below : 1.0f - below;
      x[i] = larger(Vec{}, x[i]) - size[i] * tail[i];
    }
    return;
  }
  JAXOPS_EACH(i, N) {
    slopes[i] = splat(1.0f);
    if constexpr (kActivation == Activation::kRelu) slopes[i] = x[i] > 0.0f ? slopes[i] : Vec{};
    if constexpr (kActivation == Activation::kSilu) {
      slopes[i] = sigmoid(x[i]) * (1.0f + x[i] * sigmoid(-x[i]));
    }
    if constexpr (kActivation == Activation::kGeluTanh) {
      const Vec near = larger(splat(-TanhGelu::kEnd), smaller(splat(TanhGelu::kEnd), x[i]));
      const Vec cubic = TanhGelu::kCubic * near * near, u = near * (TanhGelu::kLinear + cubic);
      slopes[i] = sigmoid(u) * (1.0f + near * (TanhGelu::kLinear + 3.0f * cubic) * sigmoid(-u));
    }
  }
  activate<kActivation>(x);
}

}  // namespace jaxops::JAXOPS_VARIANT
