// Samples of a map at given points, and the convolution of such samples. An item is one map.
#pragma once

#include "ffi/common/call.h"
#include "ffi/common/sampler.h"

namespace jaxops {

// Its axes are numbered as a point's coordinates are: x, y and z. A plane has one layer in z.
struct SampledMap {
  Tensor data;
  SampledAxis axes[3];
  int rank;
  Interpolation mode = Interpolation::kLinear;
  Index channels, pixels = 1;

  SampledMap(Call& call, int rank_)
      : data(call.input("x", rank_ == 3 ? "dhwc" : "hwc")), rank(rank_) {
    channels = call.size('c');
    for (int axis = 0; axis < 3; ++axis) {
      const Index size = axis < rank ? call.size("whd"[axis]) : 1;
      call.require(size <= kLongestSide && (pixels *= size) <= kMostPixels, "the map is too large");
      axes[axis] = {static_cast<int>(size)};
    }
  }

  const char* axis_names() const { return rank == 3 ? "dhwc" : "hwc"; }
};

struct GridInput {
  SampledMap map;
  Tensor grid;
  Index items, points;

  explicit GridInput(Call& call)
      : map(call, static_cast<int>(call.integer("rank", 2, 3))),
        grid(call.input("grid", grid_axes())),
        items(call.items()),
        points(call.size('n')) {
    map.mode = static_cast<Interpolation>(call.integer("mode", 0, 2));
    const bool aligns = call.integer("align_corners", 0, 1);
    for (int i = 0; i < map.rank; ++i) {
      SampledAxis& axis = map.axes[i];
      axis.padding = static_cast<Padding>(call.integer("padding", 0, 2));
      axis.margin = aligns ? 0.0f : 0.5f;
      if (!call.integer("normalized", 0, 1)) continue;
      axis.offset = 1.0f;
      axis.scale = 0.5f * static_cast<float>(axis.size - aligns);
      axis.shift = -axis.margin;
    }
  }

  const char* grid_axes() const { return map.rank == 3 ? "n3" : "n2"; }
};

struct GridSample : GridInput {
  Tensor out;

  explicit GridSample(Call& call) : GridInput(call), out(call.output("out", "nc")) {}
};

struct GridSampleBackward : GridInput {
  Tensor cotangent, d_x, d_grid;

  explicit GridSampleBackward(Call& call)
      : GridInput(call),
        cotangent(call.input("cotangent", "nc")),
        d_x(call.optional_output("x", map.axis_names())),
        d_grid(call.optional_output("grid", grid_axes())) {
    call.require(map.channels > 0, "there are no outputs to differentiate");
  }
};

// Where a convolution's taps lie along one axis, before they are moved.
struct TapAxis {
  Index taps, outputs, stride, padding, dilation;

  JAXOPS_INLINE float place(Index output, Index tap) const {
    return static_cast<float>(output * stride - padding + tap * dilation);
  }
};

struct DeformConvInput {
  SampledMap map;
  Tensor offsets, kernel, bias, mask;
  TapAxis across, down;
  Index items, outputs, groups, offset_groups;

  explicit DeformConvInput(Call& call)
      : map(call, 2),
        offsets(call.input("offsets", "yxgt2")),
        kernel(call.input("kernel", "ijko")),
        bias(call.optional_input("bias", "o")),
        mask(call.optional_input("mask", "yxgt")),
        across(read_axis(call, 1, 'j', 'x')),
        down(read_axis(call, 0, 'i', 'y')),
        items(call.items()),
        outputs(call.size('o')),
        groups(call.integer("groups", 1)),
        offset_groups(call.size('g')) {
    call.require(taps() == call.size('t'), "`offsets` must have a pair for each tap");
    call.require(map.channels % groups == 0 && outputs % groups == 0 &&
                     call.size('k') == map.channels / groups,
                 "`groups` must divide both channel counts, and match `kernel`");
    call.require(offset_groups > 0 && map.channels % offset_groups == 0,
                 "the groups of `offsets` must divide the channels");
  }

  JAXOPS_INLINE Index taps() const { return down.taps * across.taps; }
  JAXOPS_INLINE Index pixels() const { return down.outputs * across.outputs; }
  // The number of a point in `mask`, and of its pair in `offsets`.
  JAXOPS_INLINE Index point(Index pixel, Index offset_group, Index tap) const {
    return (pixel * offset_groups + offset_group) * taps() + tap;
  }

 private:
  static TapAxis read_axis(Call& call, int which, char taps, char outputs) {
    auto option = [&](const char* name, Index least) {
      Index pair[2];
      call.require(call.integers(name, least, kLongestSide, pair, 2) == 2, "options come in pairs");
      return pair[which];
    };
    call.require(call.size(taps) >= 1 && max(call.size(taps), call.size(outputs)) <= kLongestSide,
                 "the kernel is empty, or it or the result is too large");
    return {call.size(taps), call.size(outputs), option("stride", 1), option("padding", 0),
            option("dilation", 1)};
  }
};

struct DeformConv2d : DeformConvInput {
  Tensor out;

  explicit DeformConv2d(Call& call) : DeformConvInput(call), out(call.output("out", "yxo")) {}
};

struct DeformConv2dBackward : DeformConvInput {
  Tensor cotangent, d_x, d_offsets, d_mask, d_kernel, d_bias;

  explicit DeformConv2dBackward(Call& call)
      : DeformConvInput(call),
        cotangent(call.input("cotangent", "yxo")),
        d_x(call.optional_output("x", "hwc")),
        d_offsets(call.optional_output("offsets", "yxgt2")),
        d_mask(call.optional_output("mask", "yxgt")),
        d_kernel(call.optional_sum("kernel", "ijko")),
        d_bias(call.optional_sum("bias", "o")) {
    call.require(outputs > 0 && pixels() > 0, "there are no outputs to differentiate");
  }
};

}  // namespace jaxops

#define JAXOPS_SAMPLING_KERNELS(X)                \
  X(deform_conv2d, DeformConv2d)                  \
  X(deform_conv2d_backward, DeformConv2dBackward) \
  X(grid_sample, GridSample)                      \
  X(grid_sample_backward, GridSampleBackward)
