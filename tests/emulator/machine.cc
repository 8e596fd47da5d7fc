#include "tests/emulator/machine.h"

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#ifndef __x86_64__
#error "The emulator's fibers are written for x86-64."
#endif

// Pushes the registers that a call must keep, and pops those of the other stack.
extern "C" void emulator_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden emulator_switch
  .globl emulator_switch
emulator_switch:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret
  .popsection
)");

namespace emulator {

Running running;
std::recursive_mutex device;
bool reversed = false;
Observer* observer = nullptr;

namespace {

constexpr int kMostThreads = 1024, kMostSharedBytes = 65536, kWidestWarp = 64;
constexpr size_t kStackBytes = 128 * 1024;

struct Copy {
  void* to;
  char bytes[16];
  int group;
};

// Why a fiber is not running. It has ended if this is all zeros.
struct Stop {
  Instruction instruction;
  const char* file;
  int line;

  bool operator!=(const Stop& other) const {
    return instruction != other.instruction || line != other.line ||
           (file != other.file && std::strcmp(file, other.file) != 0);
  }
};

struct Fiber {
  std::unique_ptr<char[]> stack;
  void* top;
  Stop stop;
  void* operands;
  std::vector<Copy> copies;
  int groups;
};

Fiber fibers[kMostThreads];
const std::function<void()>* body;
Error raised;
void* host_top;
const void* host_stack;
size_t host_stack_bytes;

Fiber& current() { return fibers[running.thread]; }

void suspend(Stop stop) {
  current().stop = stop;
  __sanitizer_start_switch_fiber(nullptr, host_stack, host_stack_bytes);
  emulator_switch(&current().top, host_top);
  __sanitizer_finish_switch_fiber(nullptr, &host_stack, &host_stack_bytes);
}

void resume(int thread) {
  running.thread = thread;
  void* saved;
  __sanitizer_start_switch_fiber(&saved, current().stack.get(), kStackBytes);
  emulator_switch(&host_top, current().top);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &host_stack, &host_stack_bytes);
  (*body)();
  if (!current().copies.empty()) fault("a thread ended before its copies had arrived");
  suspend({});
}

void reset(Fiber& fiber) {
  if (!fiber.stack) fiber.stack.reset(new char[kStackBytes]);
  // As if `fiber_main` had just been called, under the six registers of `emulator_switch`.
  void** top = reinterpret_cast<void**>(fiber.stack.get() + kStackBytes) - 8;
  std::fill_n(top, 8, nullptr);
  top[6] = reinterpret_cast<void*>(fiber_main);
  fiber.top = top;
  fiber.copies.clear();
  fiber.groups = 0;
}

int nth(int i, int count) { return reversed ? count - 1 - i : i; }

// Runs a warp until it ends or reaches a barrier of the block.
Error run_warp(int first, int lanes) {
  while (true) {
    for (int i = 0; i < lanes; ++i) {
      resume(first + nth(i, lanes));
      if (raised) return raised;
    }
    const Stop stop = fibers[first].stop;
    void* operands[kWidestWarp];
    for (int lane = 0; lane < lanes; ++lane) {
      if (fibers[first + lane].stop != stop) return "the lanes of a warp wait at different places";
      operands[lane] = fibers[first + lane].operands;
    }
    if (observer) observer->on_stop(first, stop.instruction);
    if (!stop.instruction) return nullptr;
    if (const Error error = stop.instruction(operands, lanes)) return error;
  }
}

Error run_block(const Launch& launch) {
  const std::unique_ptr<char[]> shared(new char[launch.shared_bytes]);
  std::memset(shared.get(), 0xff, launch.shared_bytes);
  running.shared = shared.get();
  std::for_each_n(fibers, launch.threads, reset);
  const int warps = launch.threads / launch.warp_size;
  do {
    for (int i = 0; i < warps; ++i) {
      if (const Error error = run_warp(nth(i, warps) * launch.warp_size, launch.warp_size)) {
        return error;
      }
    }
    for (int warp = 0; warp < warps; ++warp) {
      if (fibers[warp * launch.warp_size].stop != fibers[0].stop) {
        return "the warps of a block wait at different barriers";
      }
    }
  } while (fibers[0].stop.file);
  return nullptr;
}

}  // namespace

Error run(const Launch& launch, const std::function<void()>& kernel) {
  if (launch.blocks < 1 || launch.blocks > launch.most_blocks)
    return "the grid is empty or too large";
  if (launch.threads < 1 || launch.threads > std::min(launch.most_threads, kMostThreads)) {
    return "the block is empty or too large";
  }
  if (launch.threads % launch.warp_size != 0) return "the block is not whole warps";
  if (launch.shared_bytes > kMostSharedBytes) return "the block needs too much shared memory";
  const std::lock_guard lock(device);
  body = &kernel;
  raised = nullptr;
  running.threads = launch.threads;
  if (observer) observer->on_launch(launch);
  for (int i = 0; i < launch.blocks; ++i) {
    running.block = nth(i, launch.blocks);
    if (observer && !observer->runs_block(running.block)) continue;
    if (const Error error = run_block(launch)) {
      // The abandoned frames' guard zones would be mistaken for the next kernel's.
      for (Fiber& fiber : fibers) fiber.stack.reset();
      return error;
    }
  }
  if (observer) observer->on_end();
  return nullptr;
}

void fault(Error error) {
  raised = error;
  suspend({});
  std::abort();
}

void barrier(const char* file, int line) { suspend({nullptr, file, line}); }

void together(Instruction instruction, void* operands) {
  current().operands = operands;
  suspend({instruction, nullptr, 0});
}

void start_copy(void* to, const void* sixteen_bytes) {
  Copy& copy = current().copies.emplace_back(Copy{to, {}, current().groups});
  std::memcpy(copy.bytes, sixteen_bytes, sizeof copy.bytes);
  std::memset(to, 0xff, sizeof copy.bytes);
}

void commit_copies() { ++current().groups; }

void wait_copies(int pending) {
  std::vector<Copy>& copies = current().copies;
  auto next = copies.begin();
  for (; next != copies.end() && next->group < current().groups - pending; ++next) {
    std::memcpy(next->to, next->bytes, sizeof next->bytes);
  }
  copies.erase(copies.begin(), next);
}

}  // namespace emulator
