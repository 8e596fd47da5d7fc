// CUDA's side of vendor.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define JAXOPS_GPU(name) cuda##name
#define JAXOPS_DEVICE __device__ __forceinline__
#define JAXOPS_GLOBAL __device__
#define JAXOPS_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define JAXOPS_PARAMETER const __grid_constant__  // Taking its address then copies nothing.
#define JAXOPS_PRAGMA(text) _Pragma(#text)
#ifdef __CUDA_ARCH__
#define JAXOPS_UNROLL(count) JAXOPS_PRAGMA(unroll count)
#else
#define JAXOPS_UNROLL(count)
#endif

#if __CUDA_ARCH__ >= 800
#define JAXOPS_MMA
#endif
#if __CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12040
#define JAXOPS_E4M3
#endif

namespace jaxops::gpu {

constexpr int kWarp = 32;
constexpr bool kIsNvidia = true;
constexpr auto kWarpSizeAttribute = cudaDevAttrWarpSize;
constexpr auto kProcessorCountAttribute = cudaDevAttrMultiProcessorCount;
constexpr Index kMostBlocks = INT32_MAX;

template <class Kernel>
cudaError_t launch_kernel(void (*entry)(Kernel, Index), void** arguments, int blocks, int threads,
                          int shared_bytes, cudaStream_t stream) {
  const void* function = reinterpret_cast<const void*>(entry);
  // The limit belongs to the current device, so it is set on every launch.
  if (shared_bytes > 48 * 1024) {
    const cudaError_t error =
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
    if (error != cudaSuccess) return error;
  }
  return cudaLaunchKernel(function, blocks, threads, arguments, shared_bytes, stream);
}

template <class Kernel>
JAXOPS_DEVICE const Kernel& in_place(const Kernel& parameter) {
  return parameter;
}

JAXOPS_DEVICE int thread() { return threadIdx.x; }
JAXOPS_DEVICE int threads() { return blockDim.x; }
JAXOPS_DEVICE Index block() { return blockIdx.x; }
JAXOPS_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

JAXOPS_DEVICE void sync_block() { __syncthreads(); }
JAXOPS_DEVICE void sync_warp() { __syncwarp(); }
JAXOPS_DEVICE float shuffle(float x, int from) { return __shfl_sync(~0u, x, from); }
JAXOPS_DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }
JAXOPS_DEVICE uint64_t ballot(bool x) { return __ballot_sync(~0u, x); }
JAXOPS_DEVICE int count_bits(uint64_t x) { return __popcll(x); }
JAXOPS_DEVICE void atomic_add(float* sum, float x) { atomicAdd(sum, x); }

JAXOPS_DEVICE void fence_schedule() {}
JAXOPS_DEVICE int opaque(int x) { return x; }

JAXOPS_DEVICE uint32_t shared_address(const void* data) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(data));
}

template <int N, int kAlignment>
struct alignas(kAlignment) Words {
  uint32_t words[N];
};

// nvcc would split a plain store, to share its parts with the stores of a ragged edge.
JAXOPS_DEVICE void store_global(void* to, const uint32_t* w) {
  asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

#if __CUDA_ARCH__ >= 800
JAXOPS_DEVICE void copy_async(void* to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0)
               : "memory");
}
JAXOPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
JAXOPS_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
#else
JAXOPS_DEVICE void copy_async(void* to, const void* from, bool reads) {
  *static_cast<uint4*>(to) = reads ? *static_cast<const uint4*>(from) : uint4{};
}
JAXOPS_DEVICE void commit_copies() {}
template <int kPending>
JAXOPS_DEVICE void wait_copies() {
  asm volatile("" ::: "memory");
}
#endif

JAXOPS_DEVICE float widen_f16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
JAXOPS_DEVICE uint32_t pack_f16(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | static_cast<uint32_t>(pair.y) << 16;
}
JAXOPS_DEVICE uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | static_cast<uint32_t>(pair.y) << 16;
}

JAXOPS_DEVICE uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#ifdef JAXOPS_E4M3
JAXOPS_DEVICE uint32_t pack_e4m3(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
// Rounds two f16 values to FP8, within its range, and gives them as f16 again.
JAXOPS_DEVICE uint32_t through_e4m3(uint32_t halves) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(codes) : "r"(halves));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return halves;
}
#endif

JAXOPS_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
JAXOPS_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
JAXOPS_DEVICE float fast_log2(float x) { return __log2f(x); }
JAXOPS_DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }
JAXOPS_DEVICE uint64_t multiply_high(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

#ifdef JAXOPS_MMA
JAXOPS_DEVICE uint32_t round_to_tf32(float x) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900  // One instruction, where the other takes four.
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return bits;
}

template <bool kTransposed>
JAXOPS_DEVICE void ldmatrix(uint32_t (&w)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

#define JAXOPS_DEFINE_MMA(name, shape, type)                                               \
  JAXOPS_DEVICE void name(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                   \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"              \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));      \
  }
JAXOPS_DEFINE_MMA(mma_f16, "m16n8k16", "f16")
JAXOPS_DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")
JAXOPS_DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")
#endif

}  // namespace jaxops::gpu
