// What a CPU kernel gets from its host: XLA's threads, and scratch memory.
#pragma once

#include "ffi/common/tensor.h"

namespace xla::ffi {
class ThreadPool;
}

namespace jaxops {

// Asks Linux for huge pages under a large buffer. XLA maps its buffers afresh on every run, and
// faulting them in 4 KiB at a time can take longer than the kernel that fills them.
void prefer_huge_pages(void* data, Index bytes);

// Which instructions this processor has that add several products to each lane: four of bytes, or
// two of bf16.
struct DotInstructions {
  bool avx512_vnni, avx_vnni, arm_bytes, bf16;
};
DotInstructions dot_instructions();

// Whether the instructions of that `kind` gave what portable code does. If not, it warns.
bool is_confirmed(const char* kind, const void* got, const void* want, Index bytes);

// Hands out uninitialised, cache-line aligned blocks, which stay valid until `rewind`.
class Scratch {
 public:
  Scratch() = default;
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* take(Index floats);
  // Makes every block available again. Small ones are kept, to spare the next task page faults.
  void rewind();

 private:
  static constexpr int kBlocks = 16;
  float* blocks_[kBlocks] = {};
  Index capacities_[kBlocks] = {};
  int used_ = 0;
};

class Context {
 public:
  explicit Context(xla::ffi::ThreadPool& pool);

  Index threads() const;

  // Memory that the tasks of this call share.
  float* shared(Index floats);

  // Calls `body(task, scratch)` for each task in [0, tasks), in any order and on any thread. For
  // the same bits at any thread count, each output has one writer, and the order of a sum never
  // depends on how the work was cut into tasks.
  template <class Body>
  void parallel_for(Index tasks, const Body& body) {
    run(tasks, &body, [](const void* closure, Index task, Scratch& scratch) {
      (*static_cast<const Body*>(closure))(task, scratch);
    });
  }

  // Calls `body(first, count, scratch)` on ranges that cover [0, total), where a unit touches about
  // `cost` elements. A range is long enough to be worth waking a thread for.
  template <class Body>
  void parallel_ranges(Index total, Index cost, const Body& body) {
    const Index length = ceil_div(kElementsPerTask, max(cost, 1));
    parallel_for(ceil_div(total, length), [&](Index task, Scratch& scratch) {
      body(task * length, min(length, total - task * length), scratch);
    });
  }

  static constexpr Index kElementsPerTask = 32768;  // Some 10 us of copying.

 private:
  using Task = void (*)(const void* closure, Index task, Scratch& scratch);
  void run(Index tasks, const void* closure, Task task);

  xla::ffi::ThreadPool& pool_;
  Index threads_;
  Scratch shared_;
};

}  // namespace jaxops
