// What the Python modules have in common: the kernels' names, versions, answers and errors.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <new>
#include <stdexcept>
#include <string>

#include "ffi/common/question.h"
#include "ffi/common/version.h"
#include "ffi/list.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;
namespace nb = nanobind;

#define JAXOPS_NAME(name, Op) inline constexpr char k##Op##Name[] = #name;
JAXOPS_KERNELS(JAXOPS_NAME)

inline void export_versions(nb::module_& module) {
  module.attr("interface_version") = kVersion;
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

// Defines `workspace(kernel, operands, results, attributes)`, which needs no device. It gives the
// floats for each item that the kernel wants as its workspace, or raises a `ValueError` that says
// why the kernel does not take the call. `measure(op, call)` gives that number for a call that
// has passed its op's checks and has work to do, and may refuse it too.
template <class Measure>
void export_workspace(nb::module_& module, Measure measure) {
  module.def("workspace", [measure](const std::string& kernel, Question::Arrays operands,
                                    Question::Arrays results, Question::Attributes attributes) {
    return Question(operands, results, attributes).ask([&](Call& call) -> Index {
#define JAXOPS_ANSWER(name, Op)                              \
  if (kernel == #name) {                                     \
    const Op op(call);                                       \
    return call.start([](Bytes) {}) ? measure(op, call) : 0; \
  }
      JAXOPS_KERNELS(JAXOPS_ANSWER)
      throw std::invalid_argument("there is no such kernel");
    });
  });
}

// Runs the kernel `name`, and turns what it throws into an error for XLA.
template <class Body>
ffi::Error guarded(const char* name, const Body& body) {
  auto error = [&](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, std::string("jaxops ") + name + ": " + what);
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& e) {
    return error(ffi::ErrorCode::kInvalidArgument, e.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch");
  } catch (const std::exception& e) {
    return error(ffi::ErrorCode::kInternal, e.what());
  }
}

}  // namespace jaxops
