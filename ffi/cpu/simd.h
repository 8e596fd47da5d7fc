// The vector type of the variant being compiled, in GCC's and Clang's vector extensions.
//
// Code that includes this file is compiled once per instruction set. It must stay inside the
// variant's namespace and instantiate no standard-library function: the linker would keep one
// variant's copy for all. `.ci/check_objects` enforces that.
#pragma once

#include <utility>

#include "ffi/common/tensor.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(JAXOPS_NEON)
#include <arm_neon.h>
#endif

// A loop that is always unrolled, so that the arrays it indexes can live in registers.
#define JAXOPS_EACH(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < n; ++i)

namespace jaxops::JAXOPS_VARIANT {

// The GEMM tile is kTileRows by kTileVectors accumulators. With one row of the right operand and
// a broadcast it takes 29 of 32 registers (AVX-512, NEON), 15 of 16 (AVX2), or 11 of 16 (SSE2,
// which has no FMA and needs room for products).
#if defined(__AVX512F__) || defined(JAXOPS_WIDE)
constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;
#elif defined(JAXOPS_NEON)
constexpr int kLanes = 4, kTileRows = 5, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 2;
#endif
constexpr int kTileColumns = kLanes * kTileVectors;
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

// The length of a scratch row that holds `n` elements: whole vectors.
JAXOPS_INLINE Index padded(Index n) { return round_up(n, kLanes); }

template <class V = Vec>
JAXOPS_INLINE V load(const void* address) {
  V v;
  __builtin_memcpy(&v, address, sizeof v);
  return v;
}

template <class V>
JAXOPS_INLINE void store(void* address, V v) {
  __builtin_memcpy(address, &v, sizeof v);
}

JAXOPS_INLINE Vec splat(float x) { return x - Vec{}; }  // x - 0 is x, even for -0.

// These two give `b` if either is NaN. x86 has instructions for that, which GCC does not find.
// AVX-512 code uses masked forms throughout, because GCC 12 warns inside the plain ones.
#if defined(__AVX512F__)
JAXOPS_INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
JAXOPS_INLINE Vec smaller(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
JAXOPS_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
JAXOPS_INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
JAXOPS_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
JAXOPS_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
#endif

JAXOPS_INLINE Vec absolute(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

template <int... I>
JAXOPS_INLINE Mask lane_numbers(std::integer_sequence<int, I...>) {
  return Mask{I...};
}
JAXOPS_INLINE Mask lane_numbers() { return lane_numbers(Lanes{}); }

// True in the lanes below `n`.
JAXOPS_INLINE Mask first_lanes(Index n) {
  return lane_numbers() < static_cast<int32_t>(min(n, kLanes));
}

// The first `n` floats at `address`, and zeros after them. It reads no others.
JAXOPS_INLINE Vec load_first(const float* address, Index n) {
  if (n >= kLanes) return load(address);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << n) - 1), address);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(address, (__m256i)first_lanes(n));
#else
  Vec v{};
  for (int i = 0; i < n; ++i) v[i] = address[i];
  return v;
#endif
}

template <int... I, class V>
JAXOPS_INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){I...});
#endif
}

template <int kDistance, int... I>
JAXOPS_INLINE Vec swap_lanes(Vec v, std::integer_sequence<int, I...>) {
  return shuffle<(I ^ kDistance)...>(v, v);
}

// Exchanges each lane with the one whose number differs in the bit `kDistance`.
template <int kDistance>
JAXOPS_INLINE Vec swap_lanes(Vec v) {
  return swap_lanes<kDistance>(v, Lanes{});
}

template <int kDistance = kLanes / 2>
JAXOPS_INLINE float sum_of(Vec v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return sum_of<kDistance / 2>(v + swap_lanes<kDistance>(v));
  }
}

template <int kDistance = kLanes / 2>
JAXOPS_INLINE float largest_of(Vec v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return largest_of<kDistance / 2>(larger(v, swap_lanes<kDistance>(v)));
  }
}

// Swaps the off-diagonal blocks of side `kSide`, then those of half that side, and so on.
template <int kSide, int... I>
JAXOPS_INLINE void transpose(Vec (&rows)[kLanes], std::integer_sequence<int, I...> lanes) {
  JAXOPS_EACH(r, kLanes) {
    if (r & kSide) continue;
    const Vec a = rows[r], b = rows[r | kSide];
    rows[r] = shuffle<(I & kSide ? kLanes + I - kSide : I)...>(a, b);
    rows[r | kSide] = shuffle<(I & kSide ? kLanes + I : I + kSide)...>(a, b);
  }
  if constexpr (kSide > 1) transpose<kSide / 2>(rows, lanes);
}

// Transposes one square of kLanes by kLanes floats.
JAXOPS_INLINE void transpose(const float* from, Index from_stride, float* to, Index to_stride) {
  Vec rows[kLanes];
  JAXOPS_EACH(r, kLanes) rows[r] = load(from + r * from_stride);
  transpose<kLanes / 2>(rows, Lanes{});
  JAXOPS_EACH(r, kLanes) store(to + r * to_stride, rows[r]);
}

JAXOPS_INLINE Vec from_bf16(Halves h) { return (Vec)(__builtin_convertvector(h, Bits) << 16); }

JAXOPS_INLINE Halves to_bf16(Vec v) {
  const Bits bits = (Bits)v;
  const Bits nearest_even = bits + 0x7fffu + ((bits >> 16) & 1u);
  return __builtin_convertvector((v == v ? nearest_even : bits | 0x400000u) >> 16, Halves);
}

#if defined(__AVX512F__)
JAXOPS_INLINE Vec from_f16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
JAXOPS_INLINE Halves to_f16(Vec v) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(__AVX2__)
JAXOPS_INLINE Vec from_f16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
JAXOPS_INLINE Halves to_f16(Vec v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(JAXOPS_NEON)
JAXOPS_INLINE Vec from_f16(Halves h) { return (Vec)vcvt_f32_f16((float16x4_t)h); }
JAXOPS_INLINE Halves to_f16(Vec v) { return (Halves)vcvt_f16_f32((float32x4_t)v); }
#else
// Neither makes an f32 subnormal, since XLA's threads flush those to zero.
JAXOPS_INLINE Vec from_f16(Halves h) {
  const Bits bits = __builtin_convertvector(h, Bits), size = bits & 0x7fffu;
  const Bits normal = (size << 13) + ((127u - 15u) << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector((Mask)size, Vec) * 0x1p-24f);
  const Bits finite = size < 0x400u ? subnormal : normal;
  return (Vec)((size >= 0x7c00u ? normal | 0x7f800000u : finite) | ((bits & 0x8000u) << 16));
}

JAXOPS_INLINE Halves to_f16(Vec v) {
  const Vec size = absolute(v);
  const Bits bits = (Bits)size;
  const Bits normal = (bits - ((127u - 15u) << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // Floats near 0.5 lie 2^-24 apart, as f16 subnormals do, so the addition rounds for us.
  const Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);
  const Bits beyond = size == size ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits result = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : beyond;
  return __builtin_convertvector(result | (((Bits)v >> 16) & 0x8000u), Halves);
}
#endif

}  // namespace jaxops::JAXOPS_VARIANT
