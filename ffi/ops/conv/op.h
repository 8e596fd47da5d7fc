// Convolutions. An item is one image.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// One spatial axis of a convolution.
struct ConvAxis {
  Index size, taps, stride, before, after, outputs;
  bool reflects = false;

  ConvAxis() = default;
  ConvAxis(Call& call, Index size_, Index taps_, const char* stride_name, const char* before_name,
           const char* after_name)
      : size(size_),
        taps(taps_),
        stride(call.integer(stride_name, 1)),
        before(call.integer(before_name, 0)),
        after(call.integer(after_name, 0)) {
    call.require(size <= INT64_MAX / 2, "the image is too large");
    const Index span = before + size + after;
    call.require(taps >= 1 && taps <= span, "the kernel must fit the padded image");
    outputs = (span - taps) / stride + 1;
  }

  // Where index `i`, which may lie in the padding, is read from. Negative for a zero, and
  // beyond a reflected padding.
  JAXOPS_INLINE Index source(Index i) const {
    if (!reflects) return i < size ? i : -1;
    i = i < 0 ? -i : i;
    return i < size ? i : 2 * size - 2 - i;
  }
};

struct Convolution {
  Tensor x, kernel, bias, position, out{};
  ConvAxis down, across;
  Index items, inputs, outputs, groups;
  Activation activation;
  bool planar;
  // A group norm of the input, if there is a scale, and then an activation.
  Tensor norm_scale{}, norm_bias{};
  Index norm_groups = 1;
  float eps = 0.0f;
  Activation pre_activation = Activation::kNone;

  JAXOPS_INLINE bool has_prologue() const {
    return norm_scale || pre_activation != Activation::kNone;
  }

  JAXOPS_INLINE bool is_depthwise() const { return groups == inputs && groups == outputs; }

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
  }
};

// A dilated convolution runs as a batch of plain ones; see jaxops/ops/_dilation.py.
inline void require_no_dilation(Call& call) {
  call.require(call.integer("dilation_y", 1) == 1 && call.integer("dilation_x", 1) == 1,
               "the kernel takes no `dilation`");
}

struct Conv2d : Convolution {
  explicit Conv2d(Call& call)
      : Convolution(call, "x", false, call.integer("groups", 1), call.activation()) {
    norm_scale = call.optional_input("norm_scale", "c");
    norm_bias = call.optional_input("norm_bias", "c");
    norm_groups = call.integer("norm_groups", 1);
    eps = call.real("eps");
    pre_activation = call.activation("pre_activation");
    down.reflects = across.reflects = call.integer("reflect", 0, 1);
    require_no_dilation(call);
    call.require(inputs % norm_groups == 0, "`norm_groups` must divide the channels");
    call.require(norm_scale || !norm_bias, "`norm_bias` needs `norm_scale`");
    call.require(!down.reflects || (max(down.before, down.after) < down.size &&
                                    max(across.before, across.after) < across.size),
                 "a reflected padding must be smaller than the image");
    out = call.output("out", "yxo");
  }
};

// Of a convolution and its bias, with nothing before or after them.
struct Conv2dBackward : Convolution {
  Tensor cotangent, d_x, d_kernel, d_bias;

  explicit Conv2dBackward(Call& call)
      : Convolution(call, "x", false, call.integer("groups", 1), Activation::kNone),
        cotangent(call.input("cotangent", "yxo")),
        d_x(call.optional_output("x", "hwc")),
        d_kernel(call.optional_sum("kernel", "ijgo")),
        d_bias(call.optional_sum("bias", "o")) {
    call.require(outputs > 0, "there are no outputs to differentiate");
    call.integer("activation", 0, 0);
    call.integer("pre_activation", 0, 0);
    call.integer("reflect", 0, 0);
    require_no_dilation(call);
  }
};

struct PatchEmbed : Convolution {
  explicit PatchEmbed(Call& call)
      : Convolution(call, "pixels", call.integer("planar", 0, 1), 1, Activation::kNone) {
    out = call.output("out", "yxo");
  }
};

}  // namespace jaxops

#define JAXOPS_CONV_KERNELS(X)       \
  X(conv2d, Conv2d)                  \
  X(conv2d_backward, Conv2dBackward) \
  X(patch_embed, PatchEmbed)
