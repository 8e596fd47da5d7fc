// HIP's side of vendor.h. Device code uses Clang's builtins, which outlast ROCm's headers.
#pragma once

#include <hip/hip_runtime.h>

#define JAXOPS_GPU(name) hip##name
#define JAXOPS_DEVICE __device__ inline __attribute__((always_inline))
#define JAXOPS_GLOBAL __device__
#define JAXOPS_KERNEL(threads, blocks) __global__ __launch_bounds__(threads)
#define JAXOPS_PARAMETER const
#define JAXOPS_PRAGMA(text) _Pragma(#text)
#define JAXOPS_UNROLL(count) JAXOPS_PRAGMA(unroll count)

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define JAXOPS_MFMA
#elif defined(__GFX11__)
#define JAXOPS_WMMA11
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define JAXOPS_WMMA12
#define JAXOPS_E4M3
#endif

namespace jaxops::gpu {

#ifdef __GFX9__
constexpr int kWarp = 64;
#else
constexpr int kWarp = 32;
#endif
constexpr bool kIsNvidia = false;
constexpr auto kWarpSizeAttribute = hipDeviceAttributeWarpSize;
constexpr auto kProcessorCountAttribute = hipDeviceAttributeMultiprocessorCount;
constexpr Index kMostBlocks = UINT32_MAX / 1024;  // A grid has fewer than 2^32 threads.

template <class Kernel>
hipError_t launch_kernel(void (*entry)(Kernel, Index), void** arguments, int blocks, int threads,
                         int shared_bytes, hipStream_t stream) {
  return hipLaunchKernel(reinterpret_cast<const void*>(entry), blocks, threads, arguments,
                         shared_bytes, stream);
}

// Clang would copy a parameter that is read in very many places to each thread's local memory.
template <class Kernel>
JAXOPS_DEVICE const Kernel& in_place(const Kernel&) {
  return *(const Kernel*)__builtin_amdgcn_kernarg_segment_ptr();
}

JAXOPS_DEVICE int thread() { return __builtin_amdgcn_workitem_id_x(); }
JAXOPS_DEVICE int threads() { return __builtin_amdgcn_workgroup_size_x(); }
JAXOPS_DEVICE Index block() { return __builtin_amdgcn_workgroup_id_x(); }
JAXOPS_DEVICE char* shared_memory() {
  extern __shared__ __attribute__((aligned(16))) char memory[];
  return memory;
}

JAXOPS_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
JAXOPS_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
JAXOPS_DEVICE float shuffle(float x, int from) {
  return bit_cast<float>(__builtin_amdgcn_ds_bpermute(4 * from, bit_cast<int>(x)));
}
JAXOPS_DEVICE int uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }
JAXOPS_DEVICE int count_bits(uint64_t x) { return __builtin_popcountll(x); }
JAXOPS_DEVICE uint64_t ballot(bool x) {
#ifdef __GFX9__
  return __builtin_amdgcn_ballot_w64(x);
#else
  return __builtin_amdgcn_ballot_w32(x);
#endif
}
JAXOPS_DEVICE void fence_schedule() { __builtin_amdgcn_sched_barrier(0); }
JAXOPS_DEVICE int opaque(int x) {
  asm volatile("" : "+s"(x));
  return x;
}
// The build's `-munsafe-fp-atomics` makes this one instruction, and not a compare-and-swap loop.
// That is sound in the device's own memory, which XLA's buffers are in.
JAXOPS_DEVICE void atomic_add(float* sum, float x) {
  __hip_atomic_fetch_add((__attribute__((address_space(1))) float*)sum, x, __ATOMIC_RELAXED,
                         __HIP_MEMORY_SCOPE_AGENT);
}

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

// Clang would take a struct apart, and not always join its loads again.
template <int N, int kAlignment>
struct __attribute__((packed, aligned(kAlignment))) Words {
  Vector<uint32_t, N> words;
};

using FourWords = Vector<uint32_t, 4>;
using GlobalWords = __attribute__((address_space(1))) FourWords;

JAXOPS_DEVICE void store_global(void* to, const uint32_t* w) {
  *(GlobalWords*)to = FourWords{w[0], w[1], w[2], w[3]};
}

// These chips have no 16-byte copy that bypasses the registers. With no branch, and with a source
// that cannot be shared memory, the compiler starts several loads before it waits for one.
JAXOPS_DEVICE void copy_async(void* to, const void* from, bool reads) {
  static __device__ FourWords zeros;
  *static_cast<FourWords*>(to) = *(const GlobalWords*)(reads ? from : &zeros);
}
JAXOPS_DEVICE void commit_copies() {}
template <int kPending>
JAXOPS_DEVICE void wait_copies() {}

JAXOPS_DEVICE float widen_f16(uint16_t bits) { return bit_cast<_Float16>(bits); }
JAXOPS_DEVICE uint32_t pack_f16(float low, float high) {
  return bit_cast<uint32_t>(
      Vector<_Float16, 2>{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}
JAXOPS_DEVICE uint32_t pack_bf16(float low, float high) {
  return round_to_bf16(low) | round_to_bf16(high) << 16;
}

JAXOPS_DEVICE uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(bit_cast<Vector<_Float16, 2>>(a) * bit_cast<Vector<_Float16, 2>>(b));
}
#ifdef JAXOPS_E4M3
JAXOPS_DEVICE uint32_t pack_e4m3(float low, float high) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(low, high, 0, false) & 0xffff;
}
#endif

JAXOPS_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
JAXOPS_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
JAXOPS_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
JAXOPS_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
JAXOPS_DEVICE uint64_t multiply_high(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

// d = a b + d, where a lane has `kSums` of d, and `kWords` of each factor that make a `Factor`.
#define JAXOPS_DEFINE_MATRIX(name, kSums, kWords, Factor, builtin, ...)               \
  JAXOPS_DEVICE void name(float (&d)[kSums], const uint32_t (&a)[kWords],             \
                          const uint32_t (&b)[kWords]) {                              \
    const auto sums =                                                                 \
        __builtin_amdgcn_##builtin(bit_cast<Factor>(a), bit_cast<Factor>(b),          \
                                   bit_cast<Vector<float, kSums>>(d), ##__VA_ARGS__); \
    JAXOPS_UNROLL(kSums)                                                              \
    for (int i = 0; i < kSums; ++i) d[i] = sums[i];                                   \
  }

template <int N>
using Halves = Vector<_Float16, N>;
template <int N>
using Shorts = Vector<short, N>;
using TwoWords = Vector<int, 2>;

#if defined(JAXOPS_MFMA)
JAXOPS_DEFINE_MATRIX(matrix_f16, 4, 2, Halves<4>, mfma_f32_16x16x16f16, 0, 0, 0)
JAXOPS_DEFINE_MATRIX(matrix_bf16, 4, 2, Shorts<4>, mfma_f32_16x16x16bf16_1k, 0, 0, 0)
JAXOPS_DEFINE_MATRIX(matrix_f32, 4, 1, float, mfma_f32_16x16x4f32, 0, 0, 0)
#elif defined(JAXOPS_WMMA11)
JAXOPS_DEFINE_MATRIX(matrix_f16, 8, 8, Halves<16>, wmma_f32_16x16x16_f16_w32)
JAXOPS_DEFINE_MATRIX(matrix_bf16, 8, 8, Shorts<16>, wmma_f32_16x16x16_bf16_w32)
#elif defined(JAXOPS_WMMA12)
JAXOPS_DEFINE_MATRIX(matrix_f16, 8, 4, Halves<8>, wmma_f32_16x16x16_f16_w32_gfx12)
JAXOPS_DEFINE_MATRIX(matrix_bf16, 8, 4, Shorts<8>, wmma_f32_16x16x16_bf16_w32_gfx12)
JAXOPS_DEFINE_MATRIX(matrix_e4m3, 8, 2, TwoWords, wmma_f32_16x16x16_fp8_fp8_w32_gfx12)
#endif

}  // namespace jaxops::gpu
