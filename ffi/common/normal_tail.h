// The constants behind every kernel's two forms of GELU.
#pragma once

namespace jaxops {

// A minimax fit of log2(erfc(x / sqrt(2)) / 2) for x from 0 to `kEnd`, weighted by the tail's
// square root. It gives the tail within 3e-7 and, unlike 1 - erf, keeps the digits of a small one.
struct NormalTailFit {
  static constexpr float kEnd = 16.0f;  // From here on, the tail is 0 in f32.
  // The highest power's comes first.
  float coefficients[9] = {-2.3605817e-07f,  4.7622234e-06f, -2.94309075e-06f,
                           -0.000628826208f, 0.00777118141f, -0.053025417f,
                           -0.459026605f,    -1.15112555f,   -1.0f};
};

// The tanh form of GELU is x * sigmoid(x * (kLinear + kCubic * x * x)).
struct TanhGelu {
  static constexpr float kLinear = 1.59576912f;  // 2 * sqrt(2 / pi)
  static constexpr float kCubic = 0.044715f * kLinear;
  static constexpr float kEnd = 12.0f;  // Beyond this size, the sigmoid is 0 or 1 in f32.
};

}  // namespace jaxops
