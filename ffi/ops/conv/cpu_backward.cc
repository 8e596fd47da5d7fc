// The gradients of a convolution, CPU.
//
// What:   d_kernel = patches^T cotangent. d_x is a convolution of the cotangent with the flipped
//         kernel, at a stride of 1: the inputs that lie within one stride, each of which meets taps
//         of its own, are its channels.
// Tiling: patches are gathered a chunk at a time, and summed as sums.h says. A depthwise
//         convolution is direct instead, with lanes along the channels.
#include "ffi/cpu/sums.h"
#include "ffi/ops/conv/cpu_input.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// One axis of the convolution that gives d_x. Input i is phase (i + before) % stride of a cell.
struct Flipped {
  const ConvAxis& forward;
  Index phases;  // Those that meet any tap.
  ConvAxis axis{};

  explicit Flipped(const ConvAxis& f) : forward(f), phases(min(f.stride, f.taps)) {
    axis.size = f.outputs;
    axis.taps = ceil_div(f.taps, f.stride);
    axis.stride = 1;
    axis.before = axis.taps - 1 - f.before / f.stride;
    axis.outputs = cell(f.size - 1) + 1;
  }

  Index cell(Index i) const {
    return (i + forward.before) / forward.stride - forward.before / forward.stride;
  }
  Index phase(Index i) const { return (i + forward.before) % forward.stride; }
  // The forward tap, which may be past the last.
  Index tap(Index own, Index phase) const { return (axis.taps - 1 - own) * forward.stride + phase; }
};

// `tensor` with items of `to` floats at `data`, in place of its own of `from` elements.
Tensor resized(const Tensor& tensor, Index from, Index to, float* data) {
  Tensor result = tensor;
  result.base = pointer_to(data);
  for (int axis = 0; axis < tensor.rank; ++axis)
    result.strides[axis] = tensor.strides[axis] / from * to;
  return result;
}

// Each kernel as [i, j, outputs / groups, groups, phase down, phase across, inputs / groups].
Tensor flip_kernels(const Conv2dBackward& op, const Flipped& down, const Flipped& across,
                    Context& context) {
  const Index c = op.inputs / op.groups, o = op.outputs / op.groups;
  const Index phases = down.phases * across.phases, taps = down.axis.taps * across.axis.taps;
  const Index line = op.inputs * phases, from = op.down.taps * op.across.taps * c * op.outputs;
  const Index kernels = op.kernel.offset(op.items - 1) / from + 1;
  float* flipped = context.shared(kernels * taps * o * line);
  context.parallel_ranges(
      kernels * taps * phases, c * op.outputs, [&](Index first, Index count, Scratch& scratch) {
        float* spare = scratch.take(padded(op.outputs));
        for (Index index = first; index < first + count; ++index) {
          const Index phase = index % phases, tap = index / phases % taps;
          const Index i = down.tap(tap / across.axis.taps, phase / across.phases);
          const Index j = across.tap(tap % across.axis.taps, phase % across.phases);
          const bool exists = i < op.down.taps && j < op.across.taps;
          for (Index input = 0; input < c; ++input) {
            const Index at =
                index / phases / taps * from + ((i * op.across.taps + j) * c + input) * op.outputs;
            const float* row =
                read_row(exists ? op.kernel.base + at : Pointer{}, op.outputs, spare);
            float* to = flipped + index / phases * o * line + phase * c + input;
            for (Index group = 0; group < op.groups; ++group) {
              for (Index n = 0; n < o; ++n) to[n * line + group * phases * c] = row[group * o + n];
            }
          }
        }
      });
  return resized(op.kernel, from, taps * o * line, flipped);
}

void input_gradient(const Conv2dBackward& op, Context& context) {
  const Flipped down(op.down), across(op.across);
  const Index phases = down.phases * across.phases, c = op.inputs / op.groups;
  const Index h = op.down.size, w = op.across.size;
  Convolution flipped = op;
  flipped.x = op.cotangent;
  flipped.kernel = flip_kernels(op, down, across, context);
  flipped.bias.base = flipped.position.base = {};
  flipped.down = down.axis;
  flipped.across = across.axis;
  flipped.inputs = op.outputs;
  flipped.outputs = op.inputs * phases;
  flipped.out = op.d_x;
  if (op.down.stride == 1 && op.across.stride == 1) return convolve(flipped, context);

  const Index size = down.axis.outputs * across.axis.outputs * flipped.outputs;
  flipped.out = resized(op.d_x, h * w * op.inputs, size, context.shared(op.items * size));
  convolve(flipped, context);
  context.parallel_ranges(op.items * h, w * op.inputs, [&](Index first, Index count, Scratch&) {
    for (Index row = first; row < first + count; ++row) {
      for (Index y = row % h, x = 0; x < w; ++x) {
        const bool is_read = down.phase(y) < down.phases && across.phase(x) < across.phases;
        const Index cell = down.cell(y) * across.axis.outputs + across.cell(x);
        const Index at =
            cell * flipped.outputs + (down.phase(y) * across.phases + across.phase(x)) * c;
        for (Index group = 0; group < op.groups; ++group) {
          copy(is_read ? flipped.out[row / h] + (at + group * phases * c) : Pointer{}, c,
               op.d_x[row / h] + ((y * w + x) * op.inputs + group * c));
        }
      }
    }
  });
}

void weight_gradients(const Conv2dBackward& op, Context& context) {
  const Index pixels = op.down.outputs * op.across.outputs, width = op.outputs / op.groups;
  const Index depth = op.d_kernel ? op.inputs / op.groups * op.down.taps * op.across.taps : 0;
  const Index run = shared_run(op.d_kernel, op.d_bias) * pixels;
  const Index most = min(run, ChunkSums::chunk_rows(depth + width));
  const Tile patches{context.shared(most * tile_stride(depth + kLanes)),
                     tile_stride(depth + kLanes)};
  const Tile g{context.shared(most * tile_stride(width)), tile_stride(width)};
  const ConvInput input(op, context);
  for (Index start = 0, rows; start < op.items * pixels; start += rows) {
    rows = min(most, run - start % run);
    for (Index group = 0; group < op.groups; ++group) {
      context.parallel_ranges(rows, depth + width, [&](Index first, Index count, Scratch&) {
        for (Index r = first; r < first + count; ++r) {
          const Index item = (start + r) / pixels, pixel = (start + r) % pixels;
          if (depth) gather_patch(op, input, item, pixel, group, patches[r], nullptr);
          load_row(op.cotangent[item] + (pixel * op.outputs + group * width), width, g[r]);
        }
      });
      ChunkSums sums(rows, rounding_for(op.x));
      sums.add_products(patches, g, depth, width, op.d_kernel[start / pixels] + group * width,
                        op.outputs);
      sums.add_rows(g, {}, width, op.d_bias[start / pixels] + group * width);
      sums.run(context);
    }
  }
}

// The outputs [first, last] that read input `i`. Output n does so with tap `top - n * stride`.
struct Readers {
  Index top, first, last;

  Readers(const ConvAxis& axis, Index i)
      : top(i + axis.before),
        first(ceil_div(max(top - axis.taps + 1, 0), axis.stride)),
        last(min(top / axis.stride, axis.outputs - 1)) {}
};

// Gives one row of the image its gradient, and adds its terms to `sums`, which is as the kernel is.
// `g` has the cotangent's row n in slot n % taps.
void depthwise_row(const Conv2dBackward& op, Index item, Index y, Tile weights, Tile sums, Tile g,
                   Tile spare) {
  const ConvAxis &down = op.down, &across = op.across;
  const Index c = op.inputs;
  const Readers rows(down, y);
  for (Index x = 0; x < across.size; ++x) {
    const Index pixel = (y * across.size + x) * c;
    const Readers columns(across, x);
    const float* input = read_row(op.x[item] + pixel, c, spare[0]);
    float* d_x = op.d_x ? row_for(op.d_x[item] + pixel, c, spare[1]) : spare[1];
    copy({}, padded(c), pointer_to(d_x));
    for (Index n = rows.first; n <= rows.last; ++n) {
      const Index tap =
          (rows.top - n * down.stride) * across.taps + columns.top - columns.first * across.stride;
      const float* outputs = g[n % down.taps * across.outputs + columns.first];
      for (Index i = 0; i < c; i += kLanes) {
        const Vec value = load(input + i);
        Vec total = load(d_x + i);
        for (Index m = 0; m <= columns.last - columns.first; ++m) {
          const Vec term = load(outputs + m * g.stride + i);
          float* sum = sums[tap - m * across.stride] + i;
          total += term * load(weights[tap - m * across.stride] + i);
          store(sum, load(sum) + term * value);
        }
        store(d_x + i, total);
      }
    }
    if (op.d_x) write_row(d_x, c, op.d_x[item] + pixel);
  }
}

void depthwise_gradients(const Conv2dBackward& op, Context& context) {
  constexpr Index kRows = 8;
  const Index c = op.inputs, taps = op.down.taps * op.across.taps, line = op.across.outputs;
  const Index run = shared_run(op.kernel, op.d_kernel), bands = ceil_div(op.down.size, kRows);
  PartialSums totals(context, {{&op.d_kernel, taps * c}}, op.items * bands);
  totals.add(0, run, op.items / run, run * bands,
             [&](Index first, Index part, float* total, Scratch& scratch) {
               const Index item = first + part / bands, top = part % bands * kRows;
               Tile weights, sums;
               take_tiles({&weights, &sums}, taps, c, scratch);
               const Tile g = take_tile(min(op.down.taps, op.down.outputs) * line, c, scratch),
                          spare = take_tile(2, c, scratch);
               copy({}, taps * sums.stride, pointer_to(sums.data));
               for (Index tap = 0; tap < taps; ++tap)
                 load_row(op.kernel[item] + tap * c, c, weights[tap]);
               for (Index y = top, staged = 0; y < min(top + kRows, op.down.size); ++y) {
                 const Readers rows(op.down, y);
                 for (staged = max(staged, rows.first); staged <= rows.last; ++staged) {
                   for (Index x = 0; x < line; ++x) {
                     load_row(op.cotangent[item] + (staged * line + x) * c, c,
                              g[staged % op.down.taps * line + x]);
                   }
                 }
                 depthwise_row(op, item, y, weights, sums, g, spare);
               }
               for (Index tap = 0; tap < taps; ++tap)
                 write_row(sums[tap], c, pointer_to(total + tap * c));
             });
}

}  // namespace

void run(const Conv2dBackward& op, Context& context) {
  Conv2dBackward rest = op;
  if (op.groups > 1 && op.is_depthwise()) {
    if (op.x && (op.d_x || op.d_kernel)) depthwise_gradients(op, context);
    rest.d_kernel.base = {};
    rest.groups = 1;
  } else if (op.d_x) {
    input_gradient(op, context);
  }
  if (rest.d_kernel || rest.d_bias) weight_gradients(rest, context);
}

}  // namespace jaxops::JAXOPS_VARIANT
