// Runs a block's threads as fibers, one at a time.
//
// A warp runs as far as it can, up to a barrier of the block, before the next one starts; a lane
// likewise within its warp. With the order reversed as well, whatever relies on a barrier that is
// not there reads too early or too late. Shared memory starts as NaN.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string_view>
#include <vector>

namespace emulator {

using Error = const char*;  // Null for success.

struct Launch {
  int blocks, threads, shared_bytes;
  int warp_size, most_blocks, most_threads;  // The last is the kernel's launch bound.
  const char* mangled_name;
};

struct Running {
  int thread, threads, block;
  char* shared;
};
extern Running running;

extern std::recursive_mutex device;  // Guards everything here.
extern bool reversed;

Error run(const Launch& launch, const std::function<void()>& kernel);

// The rest is for a running thread.
[[noreturn]] void fault(Error error);
// All threads must come to the same one.
void barrier(const char* file, int line);
// Waits for the whole warp, and then has `instruction` called once with every lane's `operands`.
using Instruction = Error (*)(void* const* operands, int lanes);
void together(Instruction instruction, void* operands);

// Watches the machine, and may have it skip blocks. Results then mean nothing.
struct Observer {
  virtual void on_call(const std::vector<std::string_view>& buffers) = 0;
  virtual void on_launch(const Launch& launch) = 0;
  virtual bool runs_block(int block) = 0;
  // Each lane of a warp has come to `instruction`, or if that is null to a barrier or its end.
  virtual void on_stop(int first_thread, Instruction instruction) = 0;
  virtual void on_end() = 0;  // Of the launch.
};
extern Observer* observer;

// Until it has been waited for, a copy's target holds NaN.
void start_copy(void* to, const void* sixteen_bytes);
void commit_copies();
void wait_copies(int pending);

}  // namespace emulator
