// Lets XLA's CPU back end call the real GPU handlers.
//
// A call gets a stream, and a copy of each buffer in an allocation of exactly its size, so that
// AddressSanitizer sees any overrun. It runs twice, with threads in forward and in reverse order
// and on results that start as NaN, and fails unless the two give the same bits.
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "tests/emulator/machine.h"
#include "xla/ffi/api/ffi.h"

namespace emulator {
namespace {

constexpr int kMostHandlers = 64;
std::vector<XLA_FFI_Handler*> handlers;

struct DeviceBuffer {
  XLA_FFI_Buffer view;
  char* host;
  std::vector<char> bytes;

  explicit DeviceBuffer(const XLA_FFI_Buffer* buffer)
      : view(*buffer),
        host(static_cast<char*>(buffer->data)),
        bytes(host, host + xla::ffi::AnyBuffer(buffer).size_bytes()) {
    view.data = bytes.data();
  }
};

XLA_FFI_Error* failure(const XLA_FFI_Api* api, const char* message) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                 XLA_FFI_Error_Code_INTERNAL};
  return api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error* describe(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  if (XLA_FFI_Error* error = handler(frame)) return error;
  const auto* answer = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  if (answer->metadata->traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE) return nullptr;
  return failure(frame->api, "the handler is not marked safe for command buffers");
}

XLA_FFI_Error* call(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* given) {
  if (given->extension_start && given->extension_start->type == XLA_FFI_Extension_Metadata) {
    return describe(handler, given);
  }
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &device;
    return nullptr;
  };
  std::deque<DeviceBuffer> operands, results;
  auto move_to_device = [](void** buffers, int64_t count, std::deque<DeviceBuffer>& copies) {
    std::vector<void*> views;
    for (int64_t i = 0; i < count; ++i) {
      views.push_back(&copies.emplace_back(static_cast<XLA_FFI_Buffer*>(buffers[i])).view);
    }
    return views;
  };
  auto args = move_to_device(given->args.args, given->args.size, operands);
  auto rets = move_to_device(given->rets.rets, given->rets.size, results);
  XLA_FFI_CallFrame frame = *given;
  frame.api = &api;
  frame.args.args = args.data();
  frame.rets.rets = rets.data();

  const std::lock_guard lock(device);
  if (observer) {
    std::vector<std::string_view> buffers;
    for (const auto* group : {&operands, &results}) {
      for (const DeviceBuffer& each : *group)
        buffers.emplace_back(each.bytes.data(), each.bytes.size());
    }
    observer->on_call(buffers);
    return handler(&frame);
  }
  for (const bool second : {false, true}) {
    for (DeviceBuffer& result : results) std::fill(result.bytes.begin(), result.bytes.end(), -1);
    reversed = second;
    if (XLA_FFI_Error* error = handler(&frame)) return error;
    for (const DeviceBuffer& result : results) {
      if (!second) std::copy(result.bytes.begin(), result.bytes.end(), result.host);
      if (!std::equal(result.bytes.begin(), result.bytes.end(), result.host)) {
        return failure(given->api, "the result depends on the order of the threads");
      }
    }
  }
  for (const DeviceBuffer& operand : operands) {
    if (!std::equal(operand.bytes.begin(), operand.bytes.end(), operand.host)) {
      return failure(given->api, "a kernel wrote to an operand");
    }
  }
  return nullptr;
}

// XLA takes bare function pointers, so each handler needs a function of its own.
template <int... kSlots>
XLA_FFI_Handler* wrapper(size_t slot, std::integer_sequence<int, kSlots...>) {
  return std::vector<XLA_FFI_Handler*>{
      [](XLA_FFI_CallFrame* frame) { return call(handlers[kSlots], frame); }...}
      .at(slot);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void* emulate(XLA_FFI_Handler* handler) {
  handlers.push_back(handler);
  return reinterpret_cast<void*>(
      wrapper(handlers.size() - 1, std::make_integer_sequence<int, kMostHandlers>{}));
}

}  // namespace emulator
