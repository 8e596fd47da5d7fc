// Dense layers. An item is one row.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// The operands that `linear`, `mlp` and their gradients have in common.
struct DenseInput {
  Tensor x, norm_scale, norm_bias;
  Index items, inputs;
  float eps;
  Activation activation;
  bool is_int8;  // Only the forward CPU kernels take it.

  explicit DenseInput(Call& call)
      : x(call.input("x", "k")),
        norm_scale(call.optional_input("norm_scale", "k")),
        norm_bias(call.optional_input("norm_bias", "k")),
        items(call.items()),
        inputs(call.size('k')),
        eps(call.real("eps")),
        activation(call.activation()),
        is_int8(call.int8(inputs)) {
    call.require(!norm_scale == !norm_bias, "`norm_scale` and `norm_bias` come together");
  }

  // A weight that has been rounded before comes as int8 codes, with a scale for each column.
  Tensor weight_of(Call& call, const char* name, const char* scale, const char* axes) const {
    if (!call.has_input(scale)) return call.input(name, axes);
    call.require(is_int8, "a weight with a scale needs `int8`");
    return call.codes(name, axes);
  }
};

struct LinearInput : DenseInput {
  Tensor weight, scale, bias, residual;
  Index outputs;

  explicit LinearInput(Call& call)
      : DenseInput(call),
        weight(weight_of(call, "weight", "scale", "kn")),
        scale(call.optional_input("scale", "n")),
        bias(call.optional_input("bias", "n")),
        residual(call.optional_input("residual", "n")),
        outputs(call.size('n')) {}
};

struct Linear : LinearInput {
  Tensor out;

  explicit Linear(Call& call) : LinearInput(call), out(call.output("out", "n")) {}
};

struct MlpInput : DenseInput {
  Tensor weight1, scale1, bias1, weight2, scale2, bias2, residual;
  Index hidden, outputs;

  explicit MlpInput(Call& call)
      : DenseInput(call),
        weight1(weight_of(call, "weight1", "scale1", "km")),
        scale1(call.optional_input("scale1", "m")),
        bias1(call.optional_input("bias1", "m")),
        weight2(weight_of(call, "weight2", "scale2", "mn")),
        scale2(call.optional_input("scale2", "n")),
        bias2(call.optional_input("bias2", "n")),
        residual(call.optional_input("residual", "n")),
        hidden(call.size('m')),
        outputs(call.size('n')) {
    call.int8(hidden);
  }
};

struct Mlp : MlpInput {
  Tensor out;

  explicit Mlp(Call& call) : MlpInput(call), out(call.output("out", "n")) {}
};

// One layer's weights, and those of their gradients that are wanted.
struct LayerGradients {
  Tensor weight, bias, d_weight, d_bias;
  Index inputs, outputs;
};

// The gradient of one layer, or of two.
struct DenseBackward : DenseInput {
  Tensor cotangent, d_x, d_residual, d_norm_scale, d_norm_bias;
  LayerGradients first{}, last{};  // The same, if there is one.
  bool has_two = false;

  DenseBackward(Call& call, const DenseInput& input)
      : DenseInput(input),
        cotangent(call.input("cotangent", "n")),
        d_x(call.optional_output("x", "k")),
        d_residual(call.optional_output("residual", "n")),
        d_norm_scale(call.optional_sum("norm_scale", "k")),
        d_norm_bias(call.optional_sum("norm_bias", "k")) {
    call.require(!is_int8, "there is no backward kernel for `int8`");
    call.require(norm_scale || !(d_norm_scale || d_norm_bias), "there is no norm to differentiate");
  }
};

struct LinearBackward : DenseBackward {
  explicit LinearBackward(Call& call) : LinearBackward(call, LinearInput(call)) {}

  LinearBackward(Call& call, const LinearInput& op) : DenseBackward(call, op) {
    first = last = {
        op.weight, op.bias,   call.optional_sum("weight", "kn"), call.optional_sum("bias", "n"),
        inputs,    op.outputs};
  }
};

struct MlpBackward : DenseBackward {
  explicit MlpBackward(Call& call) : MlpBackward(call, MlpInput(call)) {}

  MlpBackward(Call& call, const MlpInput& op) : DenseBackward(call, op) {
    first = {
        op.weight1, op.bias1, call.optional_sum("weight1", "km"), call.optional_sum("bias1", "m"),
        inputs,     op.hidden};
    last = {
        op.weight2, op.bias2,  call.optional_sum("weight2", "mn"), call.optional_sum("bias2", "n"),
        op.hidden,  op.outputs};
    has_two = true;
  }
};

}  // namespace jaxops

#define JAXOPS_DENSE_KERNELS(X)      \
  X(linear, Linear)                  \
  X(linear_backward, LinearBackward) \
  X(mlp, Mlp)                        \
  X(mlp_backward, MlpBackward)
