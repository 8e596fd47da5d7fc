// Plain views of a custom call's buffers.
//
// Kernels built for every instruction set include this file. The linker keeps one copy of an
// inline function, which could be the AVX-512 one, so each function here is forced inline and
// nothing here uses the standard library's templates.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define JAXOPS_INLINE inline __attribute__((host, device, always_inline))
#else
#define JAXOPS_INLINE inline __attribute__((always_inline))
#endif

// Keeps a GPU compiler from unrolling a loop that is short or seldom runs.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define JAXOPS_ROLLED _Pragma("unroll 1")
#else
#define JAXOPS_ROLLED
#endif

namespace jaxops {

using Index = int64_t;

enum class DType { kF32, kS32, kF16, kBF16, kE4M3, kS8, kBool };  // Widest first.

JAXOPS_INLINE Index min(Index a, Index b) { return a < b ? a : b; }
JAXOPS_INLINE Index max(Index a, Index b) { return a > b ? a : b; }
JAXOPS_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
JAXOPS_INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr int kGroup = 32;  // Packed weights are cut into slabs this deep.

JAXOPS_INLINE Index byte_width(DType dtype) {
  return dtype <= DType::kS32 ? 4 : dtype <= DType::kBF16 ? 2 : 1;
}

// The address of an element whose type is known at run time. Null for an operand left out.
struct Pointer {
  char* bytes;
  DType dtype;

  JAXOPS_INLINE explicit operator bool() const { return bytes != nullptr; }
  JAXOPS_INLINE Pointer operator+(Index elements) const {
    return {bytes ? bytes + elements * byte_width(dtype) : nullptr, dtype};
  }
};

JAXOPS_INLINE Pointer pointer_to(const float* data) {
  return {reinterpret_cast<char*>(const_cast<float*>(data)), DType::kF32};
}

// Counts batch axes after neighbours that every buffer treats alike have been merged.
constexpr int kMaxBatchRank = 12;

// One buffer as a batch of row-major items. A stride of 0 shares an item along that batch axis.
struct Tensor {
  Pointer base;
  int rank;
  Index sizes[kMaxBatchRank];  // Of the call's batch, innermost first.
  Index strides[kMaxBatchRank];

  JAXOPS_INLINE explicit operator bool() const { return static_cast<bool>(base); }

  // In elements.
  JAXOPS_INLINE Index offset(Index item) const {
    if (__builtin_expect(rank == 1, 1)) return item * strides[0];
    Index sum = 0;
    JAXOPS_ROLLED
    for (int axis = 0; axis + 1 < rank; ++axis) {
      sum += item % sizes[axis] * strides[axis];
      item /= sizes[axis];
    }
    return sum + item * strides[rank - 1];
  }

  JAXOPS_INLINE Pointer operator[](Index item) const { return base + offset(item); }

  // Whether `count` items from `first` on lie `strides[0]` apart.
  JAXOPS_INLINE bool is_evenly_spaced(Index first, Index count) const {
    return first % sizes[0] + count <= sizes[0];
  }

  // The length of the runs of consecutive items that all see the same data.
  JAXOPS_INLINE Index shared_run() const {
    Index run = 1;
    for (int axis = 0; axis < rank && strides[axis] == 0; ++axis) run *= sizes[axis];
    return run;
  }
};

// The longest run of consecutive items that shares every one of `tensors`.
template <class... Tensors>
JAXOPS_INLINE Index shared_run(const Tensor& first, const Tensors&... rest) {
  Index run = first.shared_run();
  ((run = min(run, rest.shared_run())), ...);
  return run;
}

// The values are those of `ACTIVATIONS` in jaxops/ops/_math.py.
enum class Activation { kNone, kGelu, kRelu, kSilu, kGeluTanh };

}  // namespace jaxops
