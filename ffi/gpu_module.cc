// The CUDA or ROCm module: one XLA FFI handler per kernel. Importing it calls no driver.
#define JAXOPS_GPU_MODULE  // See ffi/list.h.

#include "ffi/gpu/context.h"
#include "ffi/kernels.h"

namespace jaxops::gpu {

#define JAXOPS_DECLARE(name, Op) void run(const Op&, Context&);
JAXOPS_KERNELS(JAXOPS_DECLARE)

namespace {

template <const char* kName, class Op>
ffi::Error handle(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return guarded(kName, [&] {
    Call call(operands, results, attributes);
    const Op op(call);
    Context context(stream, call.workspace(), call.integer("allow_tf32", 0, 1));
    context.require_sound_device();  // Here too, as an exported program is never lowered again.
    if (call.start([&](Bytes sum) { context.zero(sum); })) run(op, context);
  });
}

// Lets Python hear of a fault before it chooses a kernel. It zeroes its one result.
ffi::Error self_test(void* stream, ffi::RemainingArgs, ffi::RemainingRets results,
                     ffi::Dictionary) {
  return guarded("self_test", [&] {
    const Context context(stream, {}, true);
    context.require_sound_device();
    const ffi::AnyBuffer result = *results.get<ffi::AnyBuffer>(0).value();
    context.zero(
        {static_cast<char*>(result.untyped_data()), static_cast<Index>(result.size_bytes())});
  });
}

// All that a handler leaves on the stream is the same work for the same call. So XLA may record it
// in a command buffer and replay that.
template <auto kHandle>
nb::capsule capsule() {
  XLA_FFI_DEFINE_HANDLER(
      handler, kHandle,
      ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().RemainingArgs().RemainingRets().Attrs(),
      {ffi::Traits::kCmdBufferCompatible});
  return nb::capsule(reinterpret_cast<void*>(handler));
}

// The launch code itself meets its limits and takes its workspace, but launches nothing.
const auto measure = [](const auto& op, Call& call) {
  Context context = Context::dry_run(call.integer("allow_tf32", 0, 1));
  run(op, context);
  return ceil_div(context.most_used(), call.items() * Index{sizeof(float)});
};

nb::dict handlers() {
  nb::dict table;
#define JAXOPS_EXPORT(name, Op) table[#name] = capsule<handle<k##Op##Name, Op>>();
  JAXOPS_KERNELS(JAXOPS_EXPORT)
  return table;
}

}  // namespace
}  // namespace jaxops::gpu

#define JAXOPS_DEFINE_MODULE(name) NB_MODULE(name, module)
JAXOPS_DEFINE_MODULE(JAXOPS_MODULE) {
  jaxops::export_versions(module);
  jaxops::export_workspace(module, jaxops::gpu::measure);
  module.attr("architectures") = JAXOPS_ARCHITECTURES;
  module.def("handlers", &jaxops::gpu::handlers);
  module.attr("is_nvidia") = jaxops::gpu::is_nvidia();
  module.def("self_test", &jaxops::gpu::capsule<jaxops::gpu::self_test>);
}
