// The CPU module: one XLA FFI handler per kernel, for each variant that this processor has.
#include <cstring>

#include "ffi/cpu/context.h"
#include "ffi/kernels.h"

namespace jaxops {
namespace {

using Kernel = void (*)(Call&, Context&);

ffi::Error execute(const char* name, Kernel kernel, ffi::ThreadPool& pool,
                   const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
                   const ffi::Dictionary& attributes) {
  return guarded(name, [&] {
    Call call(operands, results, attributes);
    Context context(pool);
    for (size_t i = 0; i < results.size(); ++i) {
      ffi::Result<ffi::AnyBuffer> result = *results.get<ffi::AnyBuffer>(i);
      prefer_huge_pages(result->untyped_data(), result->size_bytes());
    }
    kernel(call, context);
  });
}

void zero(Bytes bytes) { std::memset(bytes.data, 0, bytes.size); }

template <const char* kName, class Op, void (*kRun)(const Op&, Context&)>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  auto kernel = [](Call& call, Context& context) {
    const Op op(call);
    if (call.start(zero)) kRun(op, context);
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
#endif
#ifdef JAXOPS_HAS_AVX2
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
#endif
#ifdef JAXOPS_HAS_AVX2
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
  jaxops::export_versions(module);
  // CPU kernels keep their scratch themselves, and have no limits but their ops'.
  jaxops::export_workspace(module, [](const auto&, jaxops::Call&) { return 0; });
  module.def("variants", &jaxops::variants);
}
