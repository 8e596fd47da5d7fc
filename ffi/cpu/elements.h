// A vector of f32 from, and to, kLanes elements of any float type.
#pragma once

#include "ffi/cpu/fp8.h"

namespace jaxops::JAXOPS_VARIANT {

template <DType kType>
JAXOPS_INLINE Vec load_as(const char* address) {
  if constexpr (kType == DType::kF16) return from_f16(load<Halves>(address));
  if constexpr (kType == DType::kBF16) return from_bf16(load<Halves>(address));
  if constexpr (kType == DType::kE4M3) return from_e4m3(load<Codes>(address));
  return load(address);
}

template <DType kType>
JAXOPS_INLINE void store_as(char* address, Vec v) {
  if constexpr (kType == DType::kF16) store(address, to_f16(v));
  if constexpr (kType == DType::kBF16) store(address, to_bf16(v));
  if constexpr (kType == DType::kE4M3) store(address, to_e4m3(v));
  if constexpr (kType == DType::kF32) store(address, v);
}

}  // namespace jaxops::JAXOPS_VARIANT
