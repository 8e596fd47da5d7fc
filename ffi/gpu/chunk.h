// Element types, and 16-byte loads and stores that fall back to single elements at ragged edges.
#pragma once

#include <type_traits>

#include "ffi/gpu/vendor.h"

namespace jaxops::gpu {

// clang-format off
struct F16 { uint16_t bits; };
struct BF16 { uint16_t bits; };
struct E4M3 { uint8_t bits; };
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
  if constexpr (std::is_same_v<T, F16>) {
    return widen_f16(static_cast<uint16_t>(word >> 16 * i));
  } else if constexpr (std::is_same_v<T, BF16>) {
    return bit_cast<float>(i ? word & 0xffff0000 : word << 16);
  } else if constexpr (std::is_same_v<T, E4M3>) {
    // As an f16 with the same exponent and mantissa bits, it is 2^8 times too small.
    const uint32_t byte = word >> 8 * i, size = byte & 0x7f;
    return 256.0f * widen_f16((byte & 0x80) << 8 | (size == 0x7f ? 0x7e00 : size << 7));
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
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Chunk {
  static constexpr int kWords = N / kPerWord<T>;
  uint32_t words[kWords];

  static JAXOPS_DEVICE bool is_aligned(const T* data) {
    return reinterpret_cast<uintptr_t>(data) % alignof(Chunk) == 0;
  }

  // These two need an aligned address.
  static JAXOPS_DEVICE Chunk at(const T* data) { return *reinterpret_cast<const Chunk*>(data); }
  JAXOPS_DEVICE void put(T* data) const { *reinterpret_cast<Chunk*>(data) = *this; }

  // Element `i` is at `address(i)`, or is zero where that is null.
  template <class Address>
  static JAXOPS_DEVICE Chunk gather(const Address& address) {
    Chunk chunk{};
    JAXOPS_EACH(i, N) {
      if (const T* element = address(i)) {
        chunk.words[i / kPerWord<T>] |= bits_of(*element) << i % kPerWord<T> * 8 * sizeof(T);
      }
    }
    return chunk;
  }

  // Reads no more than `count` elements, which may be negative. The rest are zeros.
  static JAXOPS_DEVICE Chunk load(const T* data, int count) {
    if (count >= N && is_aligned(data)) return at(data);
    return gather([&](int i) { return i < count ? data + i : nullptr; });
  }

  JAXOPS_DEVICE void store(T* data, int count) const {
    if (count >= N && is_aligned(data)) return put(data);
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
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

// For operands whose type is known only at run time.
template <int N>
JAXOPS_DEVICE Floats<N> load(Pointer from, int count) {
  if (from.dtype == DType::kF32) return Chunk<float, N>::load(typed<float>(from), count).floats();
  const auto halves = Chunk<F16, N>::load(typed<F16>(from), count);
  return from.dtype == DType::kF16 ? halves.floats() : bit_cast<Chunk<BF16, N>>(halves).floats();
}

JAXOPS_DEVICE float load_one(Pointer from, int i) {
  if (from.dtype == DType::kF32) return typed<float>(from)[i];
  const uint32_t bits = typed<uint16_t>(from)[i];
  return from.dtype == DType::kF16 ? widen<F16>(bits, 0) : widen<BF16>(bits, 0);
}

template <int N>
JAXOPS_DEVICE void store(Pointer to, int count, const Floats<N>& x) {
  if (to.dtype == DType::kF32) return Chunk<float, N>::of(x).store(typed<float>(to), count);
  using Halves = Chunk<F16, N>;
  const Halves halves =
      to.dtype == DType::kF16 ? Halves::of(x) : bit_cast<Halves>(Chunk<BF16, N>::of(x));
  halves.store(typed<F16>(to), count);
}

// Adds an operand, unless it was left out.
template <int N>
JAXOPS_DEVICE void add(Floats<N>& x, Pointer term, int count) {
  if (!term) return;
  const Floats<N> y = load<N>(term, count);
  JAXOPS_EACH(i, N) x[i] += y[i];
}

}  // namespace jaxops::gpu
