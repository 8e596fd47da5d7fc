// The sizes for which kernels are compiled. Each is built for every type of `with_factor`, and
// takes a few seconds per architecture. A call runs on the least that holds it.
#pragma once

#include <utility>

namespace jaxops::gpu {

// The last of each is a limit, which docs/gpu.md states.
using HeadWidths = std::integer_sequence<int, 32, 64, 96, 128, 256>;
using MlpWidths = std::integer_sequence<int, 64, 96, 192>;

// Attention's gradient takes a wider head in pieces.
using GradientWidths = std::integer_sequence<int, 64, 128>;

}  // namespace jaxops::gpu
