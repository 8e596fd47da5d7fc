// Convolution and patch embedding, CPU.
//
// What:   out = activation(cross-correlation of x with kernel + bias) + position.
// Tiling: a task gathers the patches of a range of output pixels into a tile, one group's channels
//         each, and multiplies them as a dense layer; no whole patch matrix is ever stored.
#include "ffi/cpu/layer.h"
#include "ffi/ops/conv/cpu_input.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// The taps [first, last) of one output that fall inside the image; tap 0 reads `origin`.
struct Taps {
  Index origin, first, last;
};

Taps taps_of(const ConvAxis& axis, Index output) {
  const Index origin = output * axis.stride - axis.before;
  return {origin, max(0, -origin), min(axis.taps, axis.size - origin)};
}

void convolve_by_patches(const Convolution& op, const ConvInput& input, Context& context) {
  const Index pixels = op.down.outputs * op.across.outputs, width = op.outputs / op.groups;
  const Index depth = op.inputs / op.groups * op.down.taps * op.across.taps;
  // A task stays within one image if that keeps the rows of `position` evenly spaced.
  const Index run = op.position ? 1 : shared_run(op.kernel, op.bias);
  const Partition parts(context, op.items * pixels, run * pixels, depth, width, depth * op.outputs,
                        true);
  context.parallel_for(parts.tasks() * op.groups, [&](Index task, Scratch& scratch) {
    const Part part = parts[task / op.groups];
    const Index group = task % op.groups, column = group * width + part.column;
    const Tile patches = take_tile(part.count, depth + kLanes, scratch);
    float* spare = scratch.take(padded(min(op.across.taps, depth)));
    for (Index r = 0; r < part.count && depth > 0; ++r) {
      const Index row = part.first + r;
      gather_patch(op, input, row / pixels, row % pixels, group, patches[r], spare);
    }
    const Index item = part.first / pixels, offset = part.first % pixels * op.outputs + column;
    dense_layer({patches, rounding_for(op.x)}, {op.kernel[item] + column, op.outputs},
                op.bias[item] + column, op.activation, part.count, part.columns, depth,
                {op.position[item] + offset, op.outputs}, {op.out[item] + offset, op.outputs},
                scratch);
  });
}

}  // namespace

void gather_patch(const Convolution& op, const ConvInput& input, Index item, Index pixel,
                  Index group, float* patch, float* spare) {
  const Index channels = op.inputs / op.groups, line = op.across.taps * channels;
  const Taps ys = taps_of(op.down, pixel / op.across.outputs);
  const Taps xs = taps_of(op.across, pixel % op.across.outputs);
  const Index count = xs.last - xs.first;
  const bool is_cut = ys.last - ys.first < op.down.taps || count < op.across.taps;
  if (op.has_prologue() || (is_cut && op.down.reflects)) {
    for (Index i = 0; i < op.down.taps; ++i) {
      for (Index j = 0; j < op.across.taps; ++j, patch += channels) {
        input.read(item, ys.origin + i, xs.origin + j, group * channels, channels, patch);
      }
    }
    return;
  }
  const Pointer image = op.x[item];
  if (!is_cut && !op.planar && op.groups == 1 && image.dtype == DType::kF32 && line >= kLanes) {
    // The usual case. For short lines, a call of `copy` would take longer than the copying.
    const float* from = floats(image) + (ys.origin * op.across.size + xs.origin) * channels;
    const Index lines = op.down.taps, stride = op.across.size * channels, last = line - kLanes;
    for (Index i = 0; i < lines; ++i, from += stride, patch += line) {
      __builtin_prefetch(from + 96);
      for (Index j = 0; j < last; j += kLanes) store(patch + j, load(from + j));
      store(patch + last, load(from + last));
    }
    return;
  }
  if (is_cut) copy({}, op.down.taps * line, pointer_to(patch));
  for (Index i = ys.first; i < ys.last && count > 0; ++i) {
    const Index start = (ys.origin + i) * op.across.size + xs.origin + xs.first;
    float* to = patch + i * line + xs.first * channels;
    if (op.planar) {
      for (Index c = 0; c < channels; ++c) {
        const Pointer from = image + (c * op.down.size * op.across.size + start);
        const float* taps = from.dtype == DType::kF32 ? floats(from) : load_row(from, count, spare);
        for (Index j = 0; j < count; ++j) to[j * channels + c] = taps[j];
      }
    } else if (op.groups == 1) {
      copy(image + start * channels, count * channels, pointer_to(to));
    } else {
      for (Index j = 0; j < count; ++j) {
        copy(image + ((start + j) * op.inputs + group * channels), channels,
             pointer_to(to + j * channels));
      }
    }
  }
}

void convolve(const Convolution& op, Context& context) {
  const ConvInput input(op, context);
  if (op.groups > 1 && op.is_depthwise()) {
    convolve_depthwise(op, input, context);
  } else if (is_thin(op)) {
    convolve_thin(op, context);
  } else if (suits_winograd(op)) {
    convolve_by_winograd(op, input, context);
  } else {
    convolve_by_patches(op, input, context);
  }
}

void run(const Conv2d& op, Context& context) { convolve(op, context); }

void run(const PatchEmbed& op, Context& context) {
  convolve_by_patches(op, {op, context}, context);
}

}  // namespace jaxops::JAXOPS_VARIANT
