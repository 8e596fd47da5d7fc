// Stands in for the CPU module. It checks each call as that does, and sends it to server.cc.
#include <mutex>
#include <vector>

#include "ffi/kernels.h"
#include "tests/neon/message.h"

namespace jaxops {
namespace {

FILE *to_server, *from_server;
std::mutex one_call;

void forward(const char* kernel, const void* op, size_t bytes, const ffi::RemainingArgs& operands,
             const ffi::RemainingRets& results) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  Header header{{}, bytes, operands.size(), results.size()};
  snprintf(header.kernel, sizeof header.kernel, "%s", kernel);

  const std::lock_guard lock(one_call);
  put(&header, sizeof header, to_server);
  put(op, bytes, to_server);
  for (const ffi::AnyBuffer& buffer : buffers) {
    const Span span{reinterpret_cast<uint64_t>(buffer.untyped_data()), buffer.size_bytes()};
    put(&span, sizeof span, to_server);
    put(buffer.untyped_data(), span.bytes, to_server);
  }
  fflush(to_server);
  for (size_t i = operands.size(); i < buffers.size(); ++i) {
    get(buffers[i].untyped_data(), buffers[i].size_bytes(), from_server);
  }
}

template <const char* kName, class Op>
ffi::Error handle(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  static_assert(std::is_trivially_copyable_v<Op>);
  return guarded(kName, [&] {
    Call call(operands, results, attributes);
    const Op op(call);
    if (call.start([](Bytes sum) { memset(sum.data, 0, sum.size); })) {
      forward(kName, &op, sizeof op, operands, results);
    }
  });
}

template <auto kHandle>
nb::capsule capsule() {
  XLA_FFI_DEFINE_HANDLER(handler, kHandle,
                         ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
  return nb::capsule(reinterpret_cast<void*>(handler));
}

nb::dict variants() {
  nb::dict table, handlers;
#define JAXOPS_EXPORT(name, Op) handlers[#name] = capsule<handle<k##Op##Name, Op>>();
  JAXOPS_KERNELS(JAXOPS_EXPORT)
  table["neon"] = handlers;
  return table;
}

}  // namespace
}  // namespace jaxops

NB_MODULE(_jaxops_cpu, module) {
  jaxops::export_versions(module);
  jaxops::export_workspace(module, [](const auto&, jaxops::Call&) { return 0; });
  module.def("variants", &jaxops::variants);
  module.def("connect", [](int input, int output) {
    jaxops::to_server = fdopen(input, "w");
    jaxops::from_server = fdopen(output, "r");
  });
}
