// The micro-kernel's step for bf16. A 32-bit word holds two consecutive terms, and sums are f32.
//
// The instructions are written in assembly, so that one build of a variant serves processors with
// and without them.
#pragma once

#include "ffi/cpu/context.h"
#include "ffi/cpu/simd.h"

namespace jaxops::JAXOPS_VARIANT {

struct PortableBf16Terms {
  using Vector = Vec;

  // As an integer, since a word may look like a subnormal float.
  static JAXOPS_INLINE Vec broadcast(const float* word) {
    return (Vec)(load<uint32_t>(word) + Bits{});
  }

  static JAXOPS_INLINE void add(Vec& sum, Vec left, Vec right) {
    sum += (Vec)((Bits)left << 16) * (Vec)((Bits)right << 16);
    sum += (Vec)((Bits)left & 0xffff0000u) * (Vec)((Bits)right & 0xffff0000u);
  }

  // The lanes of `low` and then those of `high`, each rounded to the nearest bf16.
  static JAXOPS_INLINE Shorts narrow(Vec low, Vec high) {
    const Halves both[] = {to_bf16(low), to_bf16(high)};
    return load<Shorts>(both);
  }
};

#if defined(__AVX512F__)
struct Bf16Terms : PortableBf16Terms {
  static constexpr bool kExists = true;
  static JAXOPS_INLINE bool is_offered() { return dot_instructions().bf16; }
  static JAXOPS_INLINE void add(Vec& sum, Vec left, Vec right) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  }
  static JAXOPS_INLINE Shorts narrow(Vec low, Vec high) {
    Shorts both;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(low), "v"(high));
    return both;
  }
};
#elif defined(JAXOPS_NEON) && defined(__linux__)
struct Bf16Terms : PortableBf16Terms {
  static constexpr bool kExists = true;
  static JAXOPS_INLINE bool is_offered() { return dot_instructions().bf16; }
  static JAXOPS_INLINE void add(Vec& sum, Vec left, Vec right) {
    __asm__(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h"
            : "+w"(sum)
            : "w"(left), "w"(right));
  }
  static JAXOPS_INLINE Shorts narrow(Vec low, Vec high) {
    Shorts both;
    __asm__(".arch armv8.2-a+bf16\n\tbfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s"
            : "=&w"(both)
            : "w"(low), "w"(high));
    return both;
  }
};
#elif defined(JAXOPS_WIDE)
struct Bf16Terms : PortableBf16Terms {
  static constexpr bool kExists = true;
  static JAXOPS_INLINE bool is_offered() { return true; }
};
#else
struct Bf16Terms : PortableBf16Terms {
  static constexpr bool kExists = false;
  static JAXOPS_INLINE bool is_offered() { return false; }
};
#endif

}  // namespace jaxops::JAXOPS_VARIANT
