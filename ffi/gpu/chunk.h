// Element types, and 16-byte loads and stores that fall back to single elements at ragged edges.
#pragma once

#include <type_traits>

#include "ffi/gpu/fp8.h"

namespace jaxops::gpu {

// clang-format off
struct F16 { uint16_t bits; };
struct BF16 { uint16_t bits; };
struct E4M3 { uint8_t bits; };
struct WideE4M3 { uint16_t bits; };  // An f16 that holds an FP8 value.
struct TF32 { float value; };  // An f32 that a matrix product may round to 11 significant bits.
// clang-format on

template <class T>
constexpr int kPerWord = 4 / sizeof(T);
template <class T>
constexpr int kPerChunk = 16 / sizeof(T);

template <class T>
JAXOPS_DEVICE uint32_t bits_of(const T& x) {
  if constexpr (sizeof(T) == 4) {
    return *reinterpret_cast<const uint32_t*>(&x);
  } else {
    return x.bits;
  }
}

// Element `i` of those that share a word.
template <class T>
JAXOPS_DEVICE float widen(uint32_t word, int i) {
  if constexpr (std::is_same_v<T, F16> || std::is_same_v<T, WideE4M3>) {
    return widen_f16(static_cast<uint16_t>(word >> 16 * i));
  } else if constexpr (std::is_same_v<T, BF16>) {
    return bit_cast<float>(i ? word & 0xffff0000 : word << 16);
  } else if constexpr (std::is_same_v<T, E4M3>) {
    return widen_f16(static_cast<uint16_t>(widen_e4m3(word, i % 2) >> 16 * (i / 2)));
  } else {
    return bit_cast<float>(word);
  }
}

// Rounds `kPerWord<T>` values into a word.
template <class T>
JAXOPS_DEVICE uint32_t narrow(const float* x) {
  if constexpr (std::is_same_v<T, F16>) {
    return pack_f16(x[0], x[1]);
  } else if constexpr (std::is_same_v<T, BF16>) {
    return pack_bf16(x[0], x[1]);
  } else if constexpr (std::is_same_v<T, E4M3>) {
    return to_e4m3(x[0], x[1]) | to_e4m3(x[2], x[3]) << 16;
  } else if constexpr (std::is_same_v<T, WideE4M3>) {
    return pack_fp8_values(x[0], x[1]);
  } else {
    static_assert(sizeof(T) == 4);
    return bit_cast<uint32_t>(x[0]);
  }
}

template <int N>
struct Floats {
  float v[N];

  JAXOPS_DEVICE float& operator[](int i) { return v[i]; }
  JAXOPS_DEVICE const float& operator[](int i) const { return v[i]; }
};

// N neighbouring elements as they are stored.
template <class T, int N = kPerChunk<T>>
struct Chunk {
  static constexpr int kWords = N / kPerWord<T>, kAlignment = kWords < 4 ? 4 * kWords : 16;
  using Access = Words<kWords, kAlignment>;
  uint32_t words[kWords];

  static JAXOPS_DEVICE bool is_aligned(const T* data) {
    return reinterpret_cast<uintptr_t>(data) % kAlignment == 0;
  }

  // These two need an aligned address.
  static JAXOPS_DEVICE Chunk at(const T* data) {
    const Access access = *reinterpret_cast<const Access*>(data);
    return bit_cast<Chunk>(access);
  }
  JAXOPS_DEVICE void put(T* data) const {
    *reinterpret_cast<Access*>(data) = bit_cast<Access>(*this);
  }

  // The first `count` elements lie `stride` apart, and the rest are zeros. It may be negative.
  static JAXOPS_DEVICE Chunk gather(const T* data, int stride, int count) {
    Chunk chunk{};
    JAXOPS_EACH(i, N) {
      const uint32_t bits = i < count ? bits_of(data[i * stride]) : 0;
      chunk.words[i / kPerWord<T>] |= bits << i % kPerWord<T> * 8 * sizeof(T);
    }
    return chunk;
  }

  static JAXOPS_DEVICE Chunk load(const T* data, int count) {
    if (__builtin_expect(count >= N && is_aligned(data), 1)) return at(data);
    const Chunk chunk = gather(data, 1, count);
    fence_schedule();  // Or Clang would split the load above, to share its parts with these.
    return chunk;
  }

  // To global memory only.
  JAXOPS_DEVICE void store(T* data, int count) const {
    if (__builtin_expect(count >= N && is_aligned(data), 1)) {
      if constexpr (kWords % 4 != 0) {
        put(data);
      } else {
        JAXOPS_EACH(i, kWords / 4) store_global(data + i * kPerChunk<T>, words + 4 * i);
      }
      return;
    }
    using Narrow = std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>;
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, Narrow>;
    JAXOPS_EACH(i, N) {
      const Bits bits = words[i / kPerWord<T>] >> i % kPerWord<T> * 8 * sizeof(T);
      if (i < count) reinterpret_cast<Bits*>(data)[i] = bits;
    }
  }

  static JAXOPS_DEVICE Chunk of(const Floats<N>& x) {
    Chunk chunk;
    JAXOPS_EACH(i, kWords) chunk.words[i] = narrow<T>(x.v + i * kPerWord<T>);
    return chunk;
  }

  // As a matrix instruction must get it. One that takes TF32 would cut the other bits off.
  JAXOPS_DEVICE Chunk as_factor() const {
    Chunk chunk = *this;
#ifdef JAXOPS_MMA
    if constexpr (std::is_same_v<T, TF32>) {
      JAXOPS_EACH(i, kWords) chunk.words[i] = round_to_tf32(widen<T>(words[i], 0));
    }
#endif
    return chunk;
  }

  JAXOPS_DEVICE Floats<N> floats() const {
    Floats<N> x;
    JAXOPS_EACH(i, N) x[i] = widen<T>(words[i / kPerWord<T>], i % kPerWord<T>);
    return x;
  }
};

// How many elements are left of `width` from `column` on, up to `most`.
JAXOPS_DEVICE int remaining(Index width, Index column, int most) {
  return static_cast<int>(max(0, min(width - column, most)));
}

template <class T>
JAXOPS_DEVICE T* typed(Pointer pointer) {
  return reinterpret_cast<T*>(pointer.bytes);
}

// An item of a tensor that is known to be there, and of type T.
template <class T>
JAXOPS_DEVICE T* item_of(const Tensor& tensor, Index item) {
  return typed<T>(tensor.base) + tensor.offset(item);
}

// For operands whose type is known only at run time.
template <int N>
JAXOPS_DEVICE Floats<N> load(Pointer from, int count) {
  if (from.dtype == DType::kF32) return Chunk<float, N>::load(typed<float>(from), count).floats();
  const auto halves = Chunk<F16, N>::load(typed<F16>(from), count);
  return from.dtype == DType::kF16 ? halves.floats() : bit_cast<Chunk<BF16, N>>(halves).floats();
}

// Element `i` if it is `wanted`, and else zero. With no branch, many such loads can be in flight.
JAXOPS_DEVICE float load_one(Pointer from, int i, bool wanted) {
  const bool is_f32 = from.dtype == DType::kF32;
  const uint32_t word = wanted && is_f32 ? typed<uint32_t>(from)[i] : 0;
  const uint32_t half = wanted && !is_f32 ? typed<uint16_t>(from)[i] : 0;
  const float f16 = widen<F16>(half, 0);
  return from.dtype == DType::kF16 ? f16 : bit_cast<float>(word | half << 16);
}

// Likewise, sets element `i` if it is `wanted`.
JAXOPS_DEVICE void store_one(Pointer to, int i, bool wanted, float x) {
  const bool is_f32 = to.dtype == DType::kF32;
  const uint32_t half = to.dtype == DType::kF16 ? pack_f16(x, 0.0f) : pack_bf16(x, 0.0f);
  if (wanted && is_f32) typed<float>(to)[i] = x;
  if (wanted && !is_f32) typed<uint16_t>(to)[i] = static_cast<uint16_t>(half);
}

template <int N>
JAXOPS_DEVICE void store(Pointer to, int count, const Floats<N>& x) {
  if (to.dtype == DType::kF32) return Chunk<float, N>::of(x).store(typed<float>(to), count);
  using Halves = Chunk<F16, N>;
  const Halves halves =
      to.dtype == DType::kF16 ? Halves::of(x) : bit_cast<Halves>(Chunk<BF16, N>::of(x));
  halves.store(typed<F16>(to), count);
}

// The same two for operands that may also be FP8.
template <int N>
JAXOPS_DEVICE Floats<N> load_any(Pointer from, int count) {
  if (from.dtype != DType::kE4M3) return load<N>(from, count);
  return Chunk<E4M3, N>::load(typed<E4M3>(from), count).floats();
}

template <int N>
JAXOPS_DEVICE void store_any(Pointer to, int count, const Floats<N>& x) {
  if (to.dtype != DType::kE4M3) return store(to, count, x);
  Chunk<E4M3, N>::of(x).store(typed<E4M3>(to), count);
}

// Adds an operand, unless it was left out.
template <int N>
JAXOPS_DEVICE void add(Floats<N>& x, Pointer term, int count) {
  if (!term) return;
  const Floats<N> y = load<N>(term, count);
  JAXOPS_EACH(i, N) x[i] += y[i];
}

}  // namespace jaxops::gpu
