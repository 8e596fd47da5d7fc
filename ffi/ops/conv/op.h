// Convolutions. An item is one image.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// One spatial axis of a convolution.
struct ConvAxis {
  Index size, taps, stride, before, outputs;

  ConvAxis() = default;
  ConvAxis(Call& call, Index size_, Index taps_, const char* stride_name, const char* before_name,
           const char* after_name)
      : size(size_),
        taps(taps_),
        stride(call.integer(stride_name, 1)),
        before(call.integer(before_name, 0)) {
    call.require(size <= INT64_MAX / 2, "the image is too large");
    const Index span = before + size + call.integer(after_name, 0);
    call.require(taps >= 1 && taps <= span, "the kernel must fit the padded image");
    outputs = (span - taps) / stride + 1;
  }
};

struct Convolution {
  Tensor x, kernel, bias, position, out;
  ConvAxis down, across;
  Index items, inputs, outputs, groups;
  Activation activation;
  bool planar;

  Convolution(Call& call, const char* input, bool planar_, Index groups_, Activation activation_)
      : groups(groups_), activation(activation_), planar(planar_) {
    x = call.input(input, planar ? "chw" : "hwc");
    kernel = call.input("kernel", "ijgo");
    bias = call.optional_input("bias", "o");
    items = call.items();
    inputs = call.size('c');
    outputs = call.size('o');
    call.require(inputs % groups == 0 && outputs % groups == 0 && call.size('g') == inputs / groups,
                 "`groups` must divide both channel counts, and match `kernel`");
    down = {call, call.size('h'), call.size('i'), "stride_y", "top", "bottom"};
    across = {call, call.size('w'), call.size('j'), "stride_x", "left", "right"};
    call.set_size('y', down.outputs);
    call.set_size('x', across.outputs);
    position = call.optional_input("position", "yxo");
    out = call.output("out", "yxo");
  }
};

struct Conv2d : Convolution {
  explicit Conv2d(Call& call)
      : Convolution(call, "x", false, call.integer("groups", 1), call.activation()) {}
};

struct PatchEmbed : Convolution {
  explicit PatchEmbed(Call& call)
      : Convolution(call, "pixels", call.integer("planar", 0, 1), 1, Activation::kNone) {}
};

}  // namespace jaxops
