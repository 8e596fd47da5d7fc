// The sizes for which kernels are compiled. Each is built for every type of `with_factor`, and
// takes a few seconds per architecture. A call runs on the least that holds it.
#pragma once

#include <type_traits>
#include <utility>

namespace jaxops::gpu {

// The last of each is a limit, which docs/gpu.md states.
using HeadWidths = std::integer_sequence<int, 32, 64, 96, 128, 256>;
using MlpWidths = std::integer_sequence<int, 64, 96, 192>;

// Attention's values are as wide as its keys, up to the second of these. With keys of that width or
// more, they may also take the first.
constexpr int kNarrowValues = 64, kWideValues = 128;

// Attention's gradient takes a wider head in pieces. In f32, 128 leaves no room for two buffers.
template <class T>
using GradientWidths =
    std::conditional_t<sizeof(T) == 2, std::integer_sequence<int, 32, 64, 96, 128>,
                       std::integer_sequence<int, 32, 64, 96>>;
constexpr int kPieceWidth = 128;

}  // namespace jaxops::gpu
