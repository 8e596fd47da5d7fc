// The inner loop of every matrix product on the CPU.
#pragma once

#include "ffi/cpu/simd.h"

namespace jaxops::JAXOPS_VARIANT {

// What the loop does with each pair of vectors. int8_terms.h and bf16_terms.h have others.
struct FloatTerms {
  using Vector = Vec;
  static JAXOPS_INLINE Vec broadcast(const float* word) { return splat(*word); }
  static JAXOPS_INLINE void add(Vec& sum, Vec left, Vec right) { sum += left * right; }
};

// sums += a[kRows, depth] * b[depth, kVectors vectors], term by term. Elements of `a` are broadcast
// from where they lie: (i, k) at `i * a_stride + k`, or at `k * a_stride + i` if transposed.
template <bool kTransposed, class Terms = FloatTerms, int kRows, int kVectors>
JAXOPS_INLINE void add_products(typename Terms::Vector (&sums)[kRows][kVectors], const float* a,
                                Index a_stride, const float* b, Index b_stride, Index depth) {
  using Vector = typename Terms::Vector;
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, b += b_stride) {
    Vector right[kVectors];
    JAXOPS_EACH(v, kVectors) right[v] = load<Vector>(b + v * kLanes);
    JAXOPS_EACH(r, kRows) {
      const Vector left = Terms::broadcast(a + (kTransposed ? k * a_stride + r : r * a_stride + k));
      JAXOPS_EACH(v, kVectors) Terms::add(sums[r][v], left, right[v]);
    }
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
