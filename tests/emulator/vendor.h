// The emulator's side of ffi/gpu/vendor.h. The build defines the macros of the chip to imitate.
#pragma once

#include <immintrin.h>
#include <math.h>

#include <cstdlib>
#include <cstring>
#include <typeinfo>

#include "tests/emulator/counters.h"
#include "tests/emulator/instructions.h"

#define JAXOPS_GPU(name) emulator::runtime::name
#define JAXOPS_DEVICE inline
#define JAXOPS_GLOBAL
#ifdef JAXOPS_COUNTING  // An access is known by its place in the code, so each needs its own.
#define JAXOPS_KERNEL(threads, blocks) __attribute__((flatten))
#else
#define JAXOPS_KERNEL(threads, blocks)
#endif
#define JAXOPS_PARAMETER const
#define JAXOPS_UNROLL(count)

namespace emulator::runtime {

#ifdef JAXOPS_MFMA
constexpr int kWarpSize = 64;
#else
constexpr int kWarpSize = 32;
#endif

#ifdef JAXOPS_COUNTING
constexpr int kProcessors = 132, kMostBlocks = INT32_MAX;
#else  // Few, so that tests of a modest size fill the chip, and take several launches.
constexpr int kProcessors = 4, kMostBlocks = 509;
#endif

using Error_t = Error;
using Stream_t = void*;
constexpr Error Success = nullptr;
constexpr int MemcpyDeviceToHost = 0, StreamNonBlocking = 0;
enum StreamCaptureStatus { StreamCaptureStatusNone, StreamCaptureStatusActive };
enum StreamCaptureMode { StreamCaptureModeGlobal, StreamCaptureModeRelaxed };
inline thread_local StreamCaptureMode capture_mode = StreamCaptureModeGlobal;

inline const char* GetErrorString(Error error) { return error; }
inline Error GetDevice(int* ordinal) { return *ordinal = 0, Success; }
inline Error DeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == 0 ? kWarpSize : kProcessors, Success;
}
inline Error StreamCreateWithFlags(Stream_t* stream, int) { return *stream = nullptr, Success; }
// XLA's stream, which is the one that is not null, is always being recorded.
inline Error StreamIsCapturing(Stream_t stream, StreamCaptureStatus* status) {
  return *status = stream ? StreamCaptureStatusActive : StreamCaptureStatusNone, Success;
}
inline Error ThreadExchangeStreamCaptureMode(StreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), Success;
}
inline Error StreamSynchronize(Stream_t stream) {
  const bool is_allowed = !stream && capture_mode == StreamCaptureModeRelaxed;
  return is_allowed ? Success : "this wait is not allowed while a stream is being recorded";
}
inline Error StreamDestroy(Stream_t) { return Success; }
template <class T>
Error GetSymbolAddress(void** address, T& symbol) {
  return *address = &symbol, Success;
}
inline Error MemsetAsync(void* to, int value, size_t bytes, Stream_t) {
  return std::memset(to, value, bytes), Success;
}
inline Error MemcpyAsync(void* to, const void* from, size_t bytes, int, Stream_t) {
  return std::memcpy(to, from, bytes), Success;
}

}  // namespace emulator::runtime

namespace jaxops::gpu {

constexpr int kWarp = emulator::runtime::kWarpSize;
#ifdef JAXOPS_MMA
constexpr bool kIsNvidia = true;
#else
constexpr bool kIsNvidia = false;
#endif
constexpr int kWarpSizeAttribute = 0, kProcessorCountAttribute = 1;
constexpr Index kMostBlocks = emulator::runtime::kMostBlocks;

template <class Kernel>
emulator::Error launch_kernel(void (*entry)(Kernel, Index), void** arguments, int blocks,
                              int threads, int shared_bytes, void*) {
  return emulator::run(
      {blocks, threads, shared_bytes, kWarp, kMostBlocks, Kernel::kThreads, typeid(Kernel).name()},
      [&] { entry(*static_cast<Kernel*>(arguments[0]), *static_cast<Index*>(arguments[1])); });
}

template <class Kernel>
JAXOPS_DEVICE const Kernel& in_place(const Kernel& parameter) {
  return parameter;
}

inline int thread() { return emulator::running.thread; }
inline int threads() { return emulator::running.threads; }
inline Index block() { return emulator::running.block; }
inline char* shared_memory() { return emulator::running.shared; }

inline void sync_block(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulator::barrier(file, line);
}
inline void sync_warp() { emulator::together(emulator::sync_warp, nullptr); }
inline float shuffle(float x, int from) {
  emulator::Shuffle operands{x, from, 0.0f};
  emulator::together(emulator::shuffle, &operands);
  return operands.result;
}
inline uint64_t ballot(bool x) {
  uint64_t votes = x;
  emulator::together(emulator::ballot, &votes);
  return votes;
}
inline int uniform(int x) {
  if (shuffle(x, 0) != x) emulator::fault("the lanes of a warp differ");
  return x;
}
inline int count_bits(uint64_t x) { return __builtin_popcountll(x); }
inline void fence_schedule() {}
inline int opaque(int x) { return x; }
inline void atomic_add(float* sum, float x) { *sum += x; }

inline void require_aligned(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) emulator::fault("misaligned address");
}

template <int N, int kAlignment>
struct alignas(kAlignment) Words {
  uint32_t words[N];
#ifdef JAXOPS_COUNTING  // The host's compiler would take these accesses apart.
  Words() = default;
  Words(const Words& other) { emulator::move(this, &other, sizeof words); }
  void operator=(const Words& other) { emulator::move(this, &other, sizeof words); }
#endif
};

inline void store_global(void* to, const uint32_t* words) {
  require_aligned(to);
  emulator::move(to, words, 16);
}

inline void copy_async(void* to, const void* from, bool reads) {
  alignas(16) static constexpr char kZeros[16] = {};
  if (!reads) from = kZeros;
  require_aligned(to);
  require_aligned(from);
#if defined(JAXOPS_MMA) && !defined(JAXOPS_COUNTING)
  emulator::start_copy(to, from);
#else
  emulator::move(to, from, 16);
#endif
}
using emulator::commit_copies;
template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

inline float widen_f16(uint16_t bits) { return _cvtsh_ss(bits); }
inline uint32_t pack_f16(float low, float high) {
  return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_setr_ps(low, high, 0, 0), _MM_FROUND_TO_NEAREST_INT));
}
inline uint32_t pack_bf16(float low, float high) {
  return round_to_bf16(low) | round_to_bf16(high) << 16;
}
inline uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  return pack_f16(widen_f16(a) * widen_f16(b), widen_f16(a >> 16) * widen_f16(b >> 16));
}
#ifdef JAXOPS_E4M3
inline uint32_t pack_e4m3(float low, float high) {
  return emulator::nearest_e4m3(low) | emulator::nearest_e4m3(high) << 8;
}
inline uint32_t through_e4m3(uint32_t halves) {
  auto round = [](float x) {
    return emulator::value_of_e4m3(emulator::nearest_e4m3(x > 448 ? 448 : x < -448 ? -448 : x));
  };
  return pack_f16(round(widen_f16(halves)), round(widen_f16(halves >> 16)));
}
#endif
inline uint32_t round_to_tf32(float x) {
  return x != x ? 0x7fffe000 : (bit_cast<uint32_t>(x) + 0x1000) & 0xffffe000;
}

inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_reciprocal(float x) { return 1.0f / x; }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_rsqrt(float x) { return 1.0f / sqrtf(x); }
inline uint64_t multiply_high(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

#define JAXOPS_DEFINE_MATRIX(name, family, type, kSums, kLeft, kRight)                           \
  inline void name(float (&d)[kSums], const uint32_t (&a)[kLeft], const uint32_t (&b)[kRight]) { \
    emulator::Product operands{emulator::Family::family, emulator::Type::type, d, a, b};         \
    emulator::together(emulator::multiply, &operands);                                           \
  }

#if defined(JAXOPS_MMA)
template <bool kTransposed>
void ldmatrix(uint32_t (&words)[4], const void* row) {
  require_aligned(row);
  emulator::MatrixLoad operands{{}, kTransposed, words};
  emulator::move(operands.row, row, sizeof operands.row);
  emulator::together(emulator::ldmatrix, &operands);
}
JAXOPS_DEFINE_MATRIX(mma_f16, kMma, kF16, 4, 4, 2)
JAXOPS_DEFINE_MATRIX(mma_bf16, kMma, kBF16, 4, 4, 2)
JAXOPS_DEFINE_MATRIX(mma_tf32, kMma, kTF32, 4, 4, 2)
#elif defined(JAXOPS_MFMA)
JAXOPS_DEFINE_MATRIX(matrix_f16, kMfma, kF16, 4, 2, 2)
JAXOPS_DEFINE_MATRIX(matrix_bf16, kMfma, kBF16, 4, 2, 2)
JAXOPS_DEFINE_MATRIX(matrix_f32, kMfma, kF32, 4, 1, 1)
#elif defined(JAXOPS_WMMA11)
JAXOPS_DEFINE_MATRIX(matrix_f16, kWmma11, kF16, 8, 8, 8)
JAXOPS_DEFINE_MATRIX(matrix_bf16, kWmma11, kBF16, 8, 8, 8)
#elif defined(JAXOPS_WMMA12)
JAXOPS_DEFINE_MATRIX(matrix_f16, kWmma12, kF16, 8, 4, 4)
JAXOPS_DEFINE_MATRIX(matrix_bf16, kWmma12, kBF16, 8, 4, 4)
JAXOPS_DEFINE_MATRIX(matrix_e4m3, kWmma12, kE4M3, 8, 2, 2)
#endif

}  // namespace jaxops::gpu
