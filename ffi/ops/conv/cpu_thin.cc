// A convolution with few channels, CPU, such as the first layer on a mask.
//
// Tiling: the outputs would fill few lanes, so lanes run along a row of pixels. A task gathers, for
//         each tap and channel, its value under each of those pixels, and the kernel multiplies
//         that from the left.
#include "ffi/ops/conv/cpu_input.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kPixels = 128, kMostOutputs = 8, kMostTerms = 64, kMostStride = 8;

Index terms_of(const Convolution& op) { return op.down.taps * op.across.taps * op.inputs; }

// Writes `count` pixels of a row from `x` on, with zeros beyond the image.
void stage_line(const Convolution& op, Index item, Index y, Index x, Index count, float* line) {
  const Index first = max(x, 0), last = min(x + count, op.across.size), c = op.inputs;
  const bool is_inside = y >= 0 && y < op.down.size && first < last;
  if (!is_inside || last - first < count) copy({}, count * c, pointer_to(line));
  if (!is_inside) return;
  copy(op.x[item] + (y * op.across.size + first) * c, (last - first) * c,
       pointer_to(line + (first - x) * c));
}

}  // namespace

bool is_thin(const Convolution& op) {
  return op.groups == 1 && op.outputs <= kMostOutputs && op.inputs > 0 &&
         terms_of(op) <= kMostTerms && op.across.stride <= kMostStride && !op.has_prologue() &&
         !op.down.reflects;
}

void convolve_thin(const Convolution& op, Context& context) {
  const ConvAxis &down = op.down, &across = op.across;
  const Index terms = terms_of(op), per_line = across.taps * op.inputs, o = op.outputs;
  const Index step = across.stride * op.inputs;
  auto rows = [&](Index first, Index count, Scratch& scratch) {
    float *kernel = scratch.take(padded(terms * o)), *bias = scratch.take(padded(o));
    float *line = scratch.take(kPixels * step + per_line), *joined = scratch.take(kPixels * o);
    const Tile patches = take_tile(terms, kPixels, scratch), sums = take_tile(o, kPixels, scratch);
    copy({}, terms * patches.stride, pointer_to(patches.data));
    for (Index row = first; row < first + count; ++row) {
      const Index item = row / down.outputs, y = row % down.outputs;
      load_row(op.kernel[item], terms * o, kernel);
      load_row(op.bias[item], o, bias);
      for (Index x = 0; x < across.outputs; x += kPixels) {
        const Index n = min(kPixels, across.outputs - x);
        for (Index i = 0; i < down.taps; ++i) {
          stage_line(op, item, y * down.stride - down.before + i, x * across.stride - across.before,
                     (n - 1) * across.stride + across.taps, line);
          for (Index j = 0; j < per_line; ++j) {
            float* to = patches[i * per_line + j];
#pragma GCC unroll 8
            for (Index p = 0; p < n; ++p) to[p] = line[p * step + j];
          }
        }
        multiply_tiles({kernel, o, true}, patches, o, n, terms, sums);
        for (Index c = 0; c < o; ++c) {
          const float shift = bias[c], *from = sums[c];
#pragma GCC unroll 8
          for (Index p = 0; p < n; ++p) joined[p * o + c] = from[p] + shift;
        }
        finish_rows({joined, 0}, 1, n * o, nullptr, op.activation, {},
                    {op.out[item] + (y * across.outputs + x) * o, 0}, nullptr);
      }
    }
  };
  context.parallel_ranges(op.items * down.outputs, across.outputs * (terms + o), rows);
}

}  // namespace jaxops::JAXOPS_VARIANT
