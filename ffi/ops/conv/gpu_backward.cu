// The gradients of a dense or depthwise convolution, GPU.
//
// What:   a dense one takes the kernel a row of taps at a time. That row's patches, and then their
//         gradients, pass through the workspace, with the two products of a dense layer.
// Tiling: each input gathers its gradient from the outputs that read it, so nothing is scattered.
//         A depthwise kernel's gradient is summed along each row of outputs, and then over those.
#include <stdexcept>

#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/sums.h"
#include "ffi/ops/conv/op.h"
#include "ffi/ops/dense/gpu_backward.h"

namespace jaxops::gpu {
namespace {

struct Geometry {
  ConvAxis down, across;
  Index channels;

  // What an output reads with one tap.
  template <class T>
  JAXOPS_DEVICE Chunk<T> input(const T* image, Index y, Index i, Index x, Index j,
                               int count) const {
    const Index row = down.source(y * down.stride - down.before + i);
    const Index column = across.source(x * across.stride - across.before + j);
    if (row < 0 || column < 0) return {};
    return Chunk<T>::load(image + (row * across.size + column) * channels, count);
  }
};

// Copies the taps of one row of the kernel. A place's `y` is the output, and its `x` the tap.
struct PatchBody : Streaming {
  Tensor x, patches;
  Geometry g;
  Divisor line;
  Index row;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    Index y = p.y;
    const Index column = line.split(y);
    T* to = item_of<T>(patches, p.item * g.down.outputs * g.across.outputs + p.y);
    g.input(item_of<T>(x, p.item) + p.channel, y, row, column, p.x, p.count)
        .store(to + p.x * g.channels + p.channel, p.count);
  }
};

// out = before + the terms of the taps in rows [first, last). `terms` has a row for each output:
// its cotangent, which `kernel` multiplies, or else the gradient of its patch.
struct GatherBody {
  static constexpr int kBlocks = 2;
  Tensor terms, kernel, before, out;
  Geometry g;
  Divisor stride_y, stride_x;
  Index first, last;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    constexpr int N = kPerChunk<T>;
    const Index offset = (p.y * g.across.size + p.x) * g.channels + p.channel;
    Floats<N> sum{};
    add(sum, before[p.item] + offset, p.count);
    Index y = p.y + g.down.before - first, right = p.x + g.across.before;
    const Index phase = stride_x.split(right);
    JAXOPS_ROLLED
    for (Index i = y < 0 ? last : first + stride_y.split(y); i < last && y >= 0;
         i += g.down.stride, --y) {
      JAXOPS_ROLLED
      for (Index j = phase, x = right; j < g.across.taps && x >= 0; j += g.across.stride, --x) {
        if (y >= g.down.outputs || x >= g.across.outputs) continue;
        const Pointer row = terms[(p.item * g.down.outputs + y) * g.across.outputs + x] + p.channel;
        if (!kernel) {
          add(sum, row + j * g.channels, p.count);
          continue;
        }
        const T* tap =
            item_of<T>(kernel, p.item) + (i * g.across.taps + j) * g.channels + p.channel;
        const auto weight = Chunk<T>::load(tap, p.count).floats();
        const auto term = Chunk<T>::load(typed<T>(row), p.count).floats();
        JAXOPS_EACH(c, N) sum[c] += term[c] * weight[c];
      }
    }
    store(out[p.item] + offset, p.count, sum);
  }
};

// Sums one tap's products along a row of outputs. A place's `x` is the tap.
struct TapBody {
  static constexpr int kBlocks = 2;
  Tensor x, cotangent, sums;
  Geometry g;
  Divisor taps;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    constexpr int N = kPerChunk<T>;
    Index i = p.x;
    const Index j = taps.split(i);
    const T* image = typed<T>(x[p.item] + p.channel);
    const T* row = item_of<T>(cotangent, p.item) + p.y * g.across.outputs * g.channels + p.channel;
    Floats<N> sum{};
    JAXOPS_ROLLED
    for (Index column = 0; column < g.across.outputs; ++column, row += g.channels) {
      const auto a = g.input(image, p.y, i, column, j, p.count).floats();
      const auto b = Chunk<T>::load(row, p.count).floats();
      JAXOPS_EACH(c, N) sum[c] += a[c] * b[c];
    }
    float* to = item_of<float>(sums, p.item * g.down.outputs + p.y);
    Chunk<float, N>::of(sum).store(to + p.x * g.channels + p.channel, p.count);
  }
};

Tensor moved(Tensor tensor, Index elements) {
  tensor.base = tensor.base + elements;
  return tensor;
}

}  // namespace

void run(const Conv2dBackward& op, Context& context) {
  require_one_dtype("`x`, its gradient, `kernel` and `cotangent`", op.cotangent,
                    {op.x, op.d_x, op.kernel});
  if (op.groups > 1 && !op.is_depthwise()) {
    throw std::invalid_argument("on a GPU, it must be dense or depthwise");
  }
  const Index c = op.inputs, pixels = op.down.outputs * op.across.outputs;
  const Geometry geometry{op.down, op.across, c};
  const Extent image{op.items, op.down.size, op.across.size, c};
  const Tensor g = with_inner_axis(op.cotangent, pixels, op.outputs), none = absent(op.x);
  auto gather = [&](const Tensor& terms, const Tensor& kernel, const Tensor& before,
                    const Tensor& out, Index first, Index last) {
    for_each_chunk(context, g, image,
                   GatherBody{terms, kernel, before, out, geometry, op.down.stride,
                              op.across.stride, first, last});
  };
  if (op.d_bias) sum_rows(context, g, op.outputs, with_inner_axis(op.d_bias, pixels, 0));
  if (!op.x) return;

  if (op.is_depthwise()) {
    if (op.d_x) gather(g, op.kernel, none, op.d_x, 0, op.down.taps);
    if (!op.d_kernel) return;
    const Index rows = op.down.outputs, taps = op.down.taps * op.across.taps;
    const Tensor sums = context.take_rows(with_inner_axis(op.x, rows, 0), taps * c, DType::kF32);
    for_each_chunk(context, g, {op.items, rows, taps, c},
                   TapBody{op.x, op.cotangent, sums, geometry, op.across.taps});
    return sum_rows(context, sums, taps * c, with_inner_axis(op.d_kernel, rows, 0));
  }

  const Index depth = op.across.taps * c, last = op.down.taps - 1;
  const Tensor running = context.take_rows(op.x, op.down.size * op.across.size * c, DType::kF32);
  const Tensor d_patches = context.take_rows(g, depth, DType::kF32);
  Tensor patches = d_patches;  // They take turns in the same memory.
  patches.base.dtype = g.base.dtype;
  for (Index& stride : patches.strides) stride *= 4 / byte_width(g.base.dtype);
  for (Index i = 0; i <= last; ++i) {
    auto row_of = [&](const Tensor& kernel) {
      return with_inner_axis(moved(kernel, i * depth * op.outputs), pixels, 0);
    };
    if (op.d_kernel) {
      for_each_chunk(context, g, {op.items, pixels, op.across.taps, c},
                     PatchBody{{}, op.x, patches, geometry, op.across.outputs, i});
      weight_gradient(context, patches, g, depth, op.outputs, row_of(op.d_kernel));
    }
    if (!op.d_x) continue;
    input_gradient(context, g, row_of(op.kernel), depth, op.outputs, d_patches);
    gather(d_patches, none, i > 0 ? running : none, i < last ? running : op.d_x, i, i + 1);
  }
}

}  // namespace jaxops::gpu
