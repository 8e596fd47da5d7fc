// All that differs between CUDA and HIP. Each vendor's header defines, in `jaxops::gpu`:
//
//   kWarp                  Lanes in a warp. Host code, which serves every architecture of a build,
//                          must ask `Context::warp_size` instead.
//   kIsNvidia              The same for all architectures of a build, and so for the host.
//   JAXOPS_MMA, JAXOPS_MFMA, JAXOPS_WMMA11 or JAXOPS_WMMA12
//                          The matrix instructions of the target, if it has any. A function wraps
//                          each, on raw 32-bit words. Only WMMA12's are used for FP8.
//   JAXOPS_E4M3            Whether the target has instructions that round to FP8.
//   JAXOPS_GPU(name)       The runtime's function, type or constant: cudaName or hipName.
//   JAXOPS_GLOBAL          Declares a variable in the device's memory.
//   launch_kernel          Queues a kernel with up to `kSharedBytes` of dynamic shared memory.
//   in_place               A kernel's first parameter, where the launch has put it.
//   thread, threads, block, shared_memory
//   sync_block, sync_warp  Barriers that also order accesses to shared memory.
//   shuffle, ballot        Every lane of the warp must call them.
//   uniform                Tells the compiler that all lanes have one value, to spare registers.
//   atomic_add
//   fence_schedule         Keeps a compiler that would run out of registers from loading ahead.
//   opaque                 Keeps it from hoisting what a warp-wide value gives out of a loop.
//   Words<N, alignment>    What the compiler loads and stores with as few instructions as it can.
//   store_global           Stores four words at an aligned address, with one instruction.
//   copy_async, commit_copies, wait_copies<N>
//                          Copies 16 aligned bytes to shared memory, or zeros unless it `reads`.
//                          They are there, for this thread, once at most N later groups are
//                          pending.
//   conversions, fast math and count_bits
#pragma once

#include "ffi/common/tensor.h"

namespace jaxops::gpu {

// The most that a block takes. Every supported chip has this much, and NVIDIA's larger ones then
// fit two or three blocks on a multiprocessor.
constexpr int kSharedBytes = 65536;

template <class To, class From>
JAXOPS_INLINE To bit_cast(const From& from) {  // Only of a local: nvcc would read memory bytewise.
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Rounds to the nearest even bf16, for chips with no instruction that does.
JAXOPS_INLINE uint32_t round_to_bf16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace jaxops::gpu

#if defined(__HIP__)
#include "ffi/gpu/vendor_hip.h"
#elif defined(__CUDACC__)
#include "ffi/gpu/vendor_cuda.h"
#elif defined(JAXOPS_VENDOR_HEADER)
#include JAXOPS_VENDOR_HEADER
#else
#error "Compile this file as CUDA or HIP."
#endif

// A loop whose index may pick a register.
#define JAXOPS_EACH(i, count) \
  JAXOPS_UNROLL()             \
  for (int i = 0; i < (count); ++i)

namespace jaxops::gpu {

JAXOPS_DEVICE int lane() { return static_cast<unsigned>(thread()) % kWarp; }
JAXOPS_DEVICE int warp() { return static_cast<unsigned>(thread()) / kWarp; }
JAXOPS_DEVICE int shuffle(int x, int from) {
  return bit_cast<int>(shuffle(bit_cast<float>(x), from));
}

}  // namespace jaxops::gpu
