// The fit behind every kernel's GELU.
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

}  // namespace jaxops
