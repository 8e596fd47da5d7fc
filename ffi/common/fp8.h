// The constants of FP8 (float8_e4m3fn), and of the exponential that "fp8" window layers use.
#pragma once

namespace jaxops {

constexpr float kLargestFp8 = 448.0f, kLeastNormalFp8 = 0x1p-6f;

// With every step rounded to f16: t = clip(s * kScale, kBound), and p = t * (kSlope - t^2) +
// kShift. The result is 2^(32 p - 47), straight between whole powers: p's mantissa, moved up by
// five bits.
struct Fp8ExponentialFit {
  static constexpr float kScale = 0.017181396484375f, kBound = 0.55615234375f;
  static constexpr float kSlope = 0.92724609375f, kShift = 1.375f;
};

}  // namespace jaxops
