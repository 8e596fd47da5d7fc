// What the Python modules have in common: the kernels' names, versions and errors.
#pragma once

#include <nanobind/nanobind.h>

#include <new>
#include <stdexcept>
#include <string>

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
