#pragma once

namespace jaxops {

// The version of jaxops, which pyproject.toml reads from here. It must equal `VERSION` in
// jaxops/_core/library.py. Raise both whenever a kernel's operands, attributes or meaning change:
// a checkout then refuses an older build, and a kernel refuses an older exported program.
constexpr char kVersion[] = "0.3.0";

}  // namespace jaxops
