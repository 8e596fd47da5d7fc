// The Python module: one XLA FFI handler per kernel, for each CPU variant that this processor has.
#include <nanobind/nanobind.h>

#include <new>
#include <stdexcept>
#include <string>

#include "ffi/cpu/context.h"
#include "ffi/ops/attention/op.h"
#include "ffi/ops/conv/op.h"
#include "ffi/ops/dense/op.h"
#include "ffi/ops/layout/op.h"
#include "ffi/ops/norm/op.h"
#include "ffi/ops/rope/op.h"
#include "xla/ffi/api/ffi.h"

// Each kernel's name, and the struct of its op.h that checks a call.
#define JAXOPS_KERNELS(X)              \
  X(add, Add)                          \
  X(attention, Attention)              \
  X(conv2d, Conv2d)                    \
  X(layer_norm, LayerNorm)             \
  X(linear, Linear)                    \
  X(linear_backward, LinearBackward)   \
  X(max_pool2, MaxPool2)               \
  X(mlp, Mlp)                          \
  X(patch_embed, PatchEmbed)           \
  X(rope, Rope)                        \
  X(softmax, Softmax)                  \
  X(upsample_add, UpsampleAdd)         \
  X(window_attention, WindowAttention) \
  X(window_partition, WindowPartition) \
  X(window_unpartition, WindowUnpartition)

namespace jaxops {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

// Must equal `INTERFACE_VERSION` in jaxops/_core/library.py. Raise both when a kernel's operands
// or attributes change, so that a checkout never runs on an older build.
constexpr int kInterfaceVersion = 1;

using Kernel = void (*)(Call&, Context&);

ffi::Error execute(const char* name, Kernel kernel, ffi::ThreadPool& pool,
                   const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
                   const ffi::Dictionary& attributes) {
  auto error = [&](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, std::string("jaxops ") + name + ": " + what);
  };
  try {
    Call call(operands, results, attributes);
    Context context(pool);
    for (size_t i = 0; i < results.size(); ++i) {
      ffi::Result<ffi::AnyBuffer> result = *results.get<ffi::AnyBuffer>(i);
      prefer_huge_pages(result->untyped_data(), result->size_bytes());
    }
    kernel(call, context);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& e) {
    return error(ffi::ErrorCode::kInvalidArgument, e.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch");
  } catch (const std::exception& e) {
    return error(ffi::ErrorCode::kInternal, e.what());
  }
}

template <const char* kName, class Op, void (*kRun)(const Op&, Context&)>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  auto kernel = [](Call& call, Context& context) {
    const Op op(call);
    if (call.start()) kRun(op, context);
  };
  return execute(kName, kernel, pool, operands, results, attributes);
}

template <auto kHandle>
nb::capsule capsule() {
  XLA_FFI_DEFINE_HANDLER(
      handler, kHandle,
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
  return nb::capsule(reinterpret_cast<void*>(handler));
}

#define JAXOPS_NAME(name, Op) constexpr char k##Op##Name[] = #name;
JAXOPS_KERNELS(JAXOPS_NAME)

}  // namespace

#define JAXOPS_DECLARE(name, Op) void run(const Op&, Context&);
#define JAXOPS_EXPORT(name, Op) table[#name] = capsule<handle<k##Op##Name, Op, run>>();
#define JAXOPS_VARIANT(variant)   \
  namespace variant {             \
  JAXOPS_KERNELS(JAXOPS_DECLARE)  \
  static nb::dict handlers() {    \
    nb::dict table;               \
    JAXOPS_KERNELS(JAXOPS_EXPORT) \
    return table;                 \
  }                               \
  }

JAXOPS_VARIANT(baseline)
#ifdef JAXOPS_HAS_AVX512
JAXOPS_VARIANT(avx512)
JAXOPS_VARIANT(avx2)
#endif
#ifdef JAXOPS_HAS_NEON
JAXOPS_VARIANT(neon)
#endif
#ifdef JAXOPS_HAS_WIDE
JAXOPS_VARIANT(wide)
#endif

// The variants that this processor can run, fastest first.
static nb::dict variants() {
  nb::dict table;
#ifdef JAXOPS_HAS_AVX512
  // These also check that the operating system saves the registers. F16C came before AVX2.
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    table["avx512"] = avx512::handlers();
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    table["avx2"] = avx2::handlers();
  }
#endif
#ifdef JAXOPS_HAS_NEON
  table["neon"] = neon::handlers();
#endif
  table["baseline"] = baseline::handlers();
#ifdef JAXOPS_HAS_WIDE
  table["wide"] = wide::handlers();
#endif
  return table;
}

}  // namespace jaxops

NB_MODULE(_jaxops_cpu, module) {
  module.attr("interface_version") = jaxops::kInterfaceVersion;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("variants", &jaxops::variants);
}
