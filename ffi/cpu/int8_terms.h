// The micro-kernel's step for 8-bit codes. A 32-bit word holds those of `kCodes` consecutive terms,
// and a left one is stored as `code + kOffset`. Every form gives the exact sum.
//
// They are written in assembly, so that one build of a variant serves processors with and without
// dot products, and because GCC reorders integer sums and then spills them.
#pragma once

#include "ffi/cpu/context.h"
#include "ffi/cpu/simd.h"

namespace jaxops::JAXOPS_VARIANT {

struct WordTerms {
  using Vector = Bits;
  static JAXOPS_INLINE Bits broadcast(const float* word) { return load<uint32_t>(word) + Bits{}; }

  // The signed field of `kWidth` bits that starts at bit `first`.
  template <int kWidth>
  static JAXOPS_INLINE Bits field(Bits words, int first) {
    return (Bits)((Mask)(words << (32 - kWidth - first)) >> (32 - kWidth));
  }

  // What every `add` computes. Left codes with an offset are unsigned.
  template <int kCodes, int kOffset>
  static JAXOPS_INLINE void add_portably(Bits& sum, Bits left, Bits right) {
    constexpr int kWidth = 32 / kCodes;
    JAXOPS_EACH(i, kCodes) {
      const Bits code = field<kWidth>(left, kWidth * i);
      sum += (kOffset ? code & 0xffu : code) * field<kWidth>(right, kWidth * i);
    }
  }
};

// Codes widened to 16 bits. AVX2's product of bytes would saturate.
struct PairTerms : WordTerms {
  static constexpr int kCodes = 2, kOffset = 0;

  static JAXOPS_INLINE void add(Bits& sum, Bits left, Bits right) {
#if defined(JAXOPS_WIDE) || !(defined(__SSE2__) || defined(JAXOPS_NEON))
    add_portably<kCodes, kOffset>(sum, left, right);
#elif defined(JAXOPS_NEON)
    const int16x8_t a = (int16x8_t)left, b = (int16x8_t)right;
    sum += (Bits)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#elif defined(__AVX2__)
    Bits pairs;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(pairs)
            : "v"(left), "v"(right));
#else
    __asm__("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sum), "+x"(left) : "x"(right));
#endif
  }
};

#if defined(JAXOPS_NEON)
struct DotTerms : WordTerms {
  static constexpr int kCodes = 4, kOffset = 0;
  static JAXOPS_INLINE bool is_offered() { return dot_instructions().arm_bytes; }
  static JAXOPS_INLINE void add(Bits& sum, Bits left, Bits right) {
#if defined(__ARM_FEATURE_DOTPROD)
    sum = (Bits)vdotq_s32((int32x4_t)sum, (int8x16_t)left, (int8x16_t)right);
#else
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
            : "+w"(sum)
            : "w"(left), "w"(right));
#endif
  }
};
#elif defined(__AVX512F__) || defined(JAXOPS_WIDE) || \
    (defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 13))
// VNNI multiplies unsigned bytes by signed ones.
struct DotTerms : WordTerms {
  static constexpr int kCodes = 4, kOffset = 128;
#if defined(JAXOPS_WIDE)
  static JAXOPS_INLINE bool is_offered() { return true; }
  static JAXOPS_INLINE void add(Bits& sum, Bits left, Bits right) {
    add_portably<kCodes, kOffset>(sum, left, right);
  }
#elif defined(__AVX512F__)
  static JAXOPS_INLINE bool is_offered() { return dot_instructions().avx512_vnni; }
  static JAXOPS_INLINE void add(Bits& sum, Bits left, Bits right) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  }
#else
  static JAXOPS_INLINE bool is_offered() { return dot_instructions().avx_vnni; }
  static JAXOPS_INLINE void add(Bits& sum, Bits left, Bits right) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
  }
#endif
};
#else
struct DotTerms : PairTerms {
  static JAXOPS_INLINE bool is_offered() { return false; }
};
#endif

// Adding this rounds to the nearest even integer, and leaves it in the low bits.
constexpr float kCodeRounder = 0x1.8p23f;

// That integer as a signed byte. Whatever `x` is, the result is a valid code.
JAXOPS_INLINE Bits nearest_code(Vec x) { return WordTerms::field<8>((Bits)(x + kCodeRounder), 0); }

// Joins the codes `code(0)`, `code(1)` and so on into words, and adds them to `total`.
template <class Terms, class Code>
JAXOPS_INLINE Bits to_words(const Code& code, Bits& total) {
  constexpr int kWidth = 32 / Terms::kCodes;
  Bits words{};
  JAXOPS_EACH(i, Terms::kCodes) {
    const Bits each = code(i);
    total += each;
    words |= (each & ((1u << kWidth) - 1)) << i * kWidth;
  }
  return words;
}

}  // namespace jaxops::JAXOPS_VARIANT
