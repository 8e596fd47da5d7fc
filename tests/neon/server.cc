// The Arm process. It runs each call that arrives on its input.
#include <cstring>
#include <vector>

#include "ffi/cpu/context.h"
#include "tests/neon/message.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops::neon {
#define JAXOPS_DECLARE(name, Op) void run(const Op&, Context&);
JAXOPS_KERNELS(JAXOPS_DECLARE)
}  // namespace jaxops::neon

namespace {

using namespace jaxops;
namespace ffi = xla::ffi;

// Claims two threads, so that work is cut up as usual, and runs each task at once.
ffi::ThreadPool inline_pool() {
  static XLA_FFI_Api api;
  api.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* args) {
    *args->num_threads = 2;
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  api.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) {
    args->task(args->data);
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  ffi::DiagnosticEngine diagnostics;
  return *ffi::CtxDecoding<ffi::ThreadPool>::Decode(&api, nullptr, diagnostics);
}

// A copy of one of the sender's buffers. Its address ends in the same two bytes. So a bool of the
// op keeps its value where it and the stale padding after it happen to look like a pointer.
struct Copy {
  static constexpr uint64_t kPeriod = 1 << 16;
  Span span;
  std::vector<char> storage;

  char* data() {
    return storage.data() + (span.address - reinterpret_cast<uint64_t>(storage.data())) % kPeriod;
  }
};

void serve(const Header& header, ffi::ThreadPool& pool) {
  std::vector<uint64_t> op((header.op_bytes + 7) / 8);
  get(op.data(), header.op_bytes, stdin);
  const std::vector<uint64_t> sent = op;
  std::vector<Copy> buffers(header.operands + header.results);
  for (Copy& buffer : buffers) {
    get(&buffer.span, sizeof buffer.span, stdin);
    buffer.storage.resize(buffer.span.bytes + Copy::kPeriod);
    get(buffer.data(), buffer.span.bytes, stdin);
    // An op points only at the starts of its buffers.
    for (size_t i = 0; i < op.size() && buffer.span.bytes > 0; ++i) {
      if (sent[i] == buffer.span.address) op[i] = reinterpret_cast<uint64_t>(buffer.data());
    }
  }
  Context context(pool);
#define JAXOPS_RUN(name, Op)                               \
  if (!strcmp(header.kernel, #name)) {                     \
    if (header.op_bytes != sizeof(Op)) abort();            \
    neon::run(*reinterpret_cast<Op*>(op.data()), context); \
  }
  JAXOPS_KERNELS(JAXOPS_RUN)
  for (size_t i = header.operands; i < buffers.size(); ++i) {
    put(buffers[i].data(), buffers[i].span.bytes, stdout);
  }
  fflush(stdout);
}

}  // namespace

int main() {
  ffi::ThreadPool pool = inline_pool();
  for (Header header; fread(&header, sizeof header, 1, stdin) == 1;) serve(header, pool);
}
