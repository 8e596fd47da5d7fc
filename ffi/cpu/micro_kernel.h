// The inner loop of every matrix product on the CPU.
#pragma once

#include "ffi/cpu/simd.h"

namespace jaxops::JAXOPS_VARIANT {

// sums += a[kRows, depth] * b[depth, kVectors vectors], term by term. Elements of `a` are broadcast
// from where they lie: (i, k) at `i * a_stride + k`, or at `k * a_stride + i` if transposed.
template <bool kTransposed, int kRows, int kVectors>
JAXOPS_INLINE void add_products(Vec (&sums)[kRows][kVectors], const float* a, Index a_stride,
                                const float* b, Index b_stride, Index depth) {
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, b += b_stride) {
    Vec right[kVectors];
    JAXOPS_EACH(v, kVectors) right[v] = load(b + v * kLanes);
    JAXOPS_EACH(r, kRows) {
      const Vec left = splat(kTransposed ? a[k * a_stride + r] : a[r * a_stride + k]);
      JAXOPS_EACH(v, kVectors) sums[r][v] += left * right[v];
    }
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
