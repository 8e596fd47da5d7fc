#include "ffi/cpu/context.h"

#include <sys/mman.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace jaxops {
namespace {

constexpr std::align_val_t kCacheLine{64};

#ifdef JAXOPS_SANITIZE
// Fresh blocks of NaNs: exact bounds for AddressSanitizer, and stale reads spoil the result.
constexpr Index kLargestKept = -1;
#else
constexpr Index kLargestKept = 1 << 19;  // 2 MiB, which no tile of ordinary widths exceeds.
#endif

// Lives on the heap because a helper may start after the call has returned. By then no task is
// left to claim, so it touches nothing else.
struct Loop {
  Index tasks;
  std::atomic<Index> next{0}, finished{0};
  std::fenv_t environment;
  std::mutex mutex;
  std::condition_variable all_finished;
  std::exception_ptr error;
};

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t start = (address + kHugePage - 1) & -kHugePage,
                  end = (address + bytes) & -kHugePage;
  // Only advice: where it is refused, small pages serve.
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

DotInstructions dot_instructions() {
  static const DotInstructions dots = [] {
    DotInstructions found{};
#if defined(__x86_64__)
    unsigned a, b, c, d;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return found;
    found.avx512_vnni = c & 1u << 11;
    // Intel's cores with AMX take at least as long over one `vdpbf16ps` as over two multiply-adds.
    const bool has_amx = d & 1u << 22;
    if (a < 1 || !__get_cpuid_count(7, 1, &a, &b, &c, &d)) return found;
    found.avx_vnni = a & 1u << 4;
    found.bf16 = a & 1u << 5 && !has_amx;
#elif defined(__aarch64__) && defined(__linux__)
    found.arm_bytes = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    found.bf16 = getauxval(AT_HWCAP2) & 1u << 14;  // HWCAP2_BF16, which older headers lack.
#elif defined(__ARM_FEATURE_DOTPROD)
    found.arm_bytes = true;
#endif
    return found;
  }();
  return dots;
}

bool is_confirmed(const char* kind, const void* got, const void* want, Index bytes) {
  if (std::memcmp(got, want, bytes) == 0) return true;
  std::fprintf(stderr,
               "jaxops: this processor's %s dot products failed their self-test, so slower "
               "instructions are used. Please report this, with the output of `jaxops info`.\n",
               kind);
  return false;
}

Scratch::~Scratch() {
  for (float* block : blocks_) operator delete(block, kCacheLine);
}

float* Scratch::take(Index floats) {
  if (used_ == kBlocks) throw std::logic_error("a kernel took too many scratch blocks");
  if (floats < 0 || floats > PTRDIFF_MAX / 8) throw std::bad_alloc();
  if (blocks_[used_] == nullptr || capacities_[used_] < floats) {
    float* block = static_cast<float*>(operator new(floats * sizeof(float), kCacheLine));
    if (kLargestKept < 0) std::memset(block, 0xff, floats * sizeof(float));
    operator delete(blocks_[used_], kCacheLine);
    blocks_[used_] = block;
    capacities_[used_] = floats;
  }
  return blocks_[used_++];
}

void Scratch::rewind() {
  for (; used_ > 0; --used_) {
    if (capacities_[used_ - 1] <= kLargestKept) continue;
    operator delete(blocks_[used_ - 1], kCacheLine);
    blocks_[used_ - 1] = nullptr;
  }
}

Context::Context(xla::ffi::ThreadPool& pool) : pool_(pool), threads_(max(pool.num_threads(), 1)) {}

Index Context::threads() const { return threads_; }

float* Context::shared(Index floats) { return shared_.take(floats); }

// The caller claims tasks too, and waits only for those already running. Waiting for a helper that
// is still queued would deadlock once every thread of the pool is inside a handler.
void Context::run(Index tasks, const void* closure, Task task) {
  if (tasks <= 0) return;
  auto loop = std::make_shared<Loop>();
  loop->tasks = tasks;
  std::fegetenv(&loop->environment);

  auto work = [loop, closure, task] {
    thread_local Scratch scratch;
    for (Index index; (index = loop->next.fetch_add(1)) < loop->tasks;) {
      try {
        task(closure, index, scratch);
      } catch (...) {
        std::lock_guard lock(loop->mutex);
        loop->error = std::current_exception();
      }
      scratch.rewind();
      if (loop->finished.fetch_add(1) + 1 == loop->tasks) {
        std::lock_guard lock(loop->mutex);
        loop->all_finished.notify_one();
      }
    }
  };
  for (Index helper = 1; helper < min(threads_, tasks); ++helper) {
    pool_.Schedule([loop, work] {
      // Subnormals must be treated as the caller treats them, whichever thread gets a task.
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&loop->environment);
      work();
      std::fesetenv(&own);
    });
  }
  work();

  auto done = [&] { return loop->finished.load() == tasks; };
  // The last tasks usually end sooner than a sleeping thread could be woken.
  for (int spin = 0; spin < 2000 && !done(); ++spin) std::this_thread::yield();
  std::unique_lock lock(loop->mutex);
  loop->all_finished.wait(lock, done);
  if (loop->error) std::rethrow_exception(loop->error);
}

}  // namespace jaxops
