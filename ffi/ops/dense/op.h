// Dense layers. An item is one row.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// The operands that `linear`, its gradient and `mlp` have in common.
struct DenseInput {
  Tensor x, norm_scale, norm_bias;
  Index items, inputs;
  float eps;
  Activation activation;

  explicit DenseInput(Call& call)
      : x(call.input("x", "k")),
        norm_scale(call.optional_input("norm_scale", "k")),
        norm_bias(call.optional_input("norm_bias", "k")),
        items(call.items()),
        inputs(call.size('k')),
        eps(call.real("eps")),
        activation(call.activation()) {
    call.require(!norm_scale == !norm_bias, "`norm_scale` and `norm_bias` come together");
  }
};

struct LinearInput : DenseInput {
  Tensor weight, bias, residual;
  Index outputs;

  explicit LinearInput(Call& call)
      : DenseInput(call),
        weight(call.input("weight", "kn")),
        bias(call.optional_input("bias", "n")),
        residual(call.optional_input("residual", "n")),
        outputs(call.size('n')) {}
};

struct Linear : LinearInput {
  Tensor out;

  explicit Linear(Call& call) : LinearInput(call), out(call.output("out", "n")) {}
};

struct LinearBackward : LinearInput {
  Tensor cotangent, d_x, d_residual, d_weight, d_bias, d_norm_scale, d_norm_bias;

  explicit LinearBackward(Call& call)
      : LinearInput(call),
        cotangent(call.input("cotangent", "n")),
        d_x(call.optional_output("x", "k")),
        d_residual(call.optional_output("residual", "n")),
        d_weight(call.optional_sum("weight", "kn")),
        d_bias(call.optional_sum("bias", "n")),
        d_norm_scale(call.optional_sum("norm_scale", "k")),
        d_norm_bias(call.optional_sum("norm_bias", "k")) {
    call.require(norm_scale || !(d_norm_scale || d_norm_bias), "there is no norm to differentiate");
  }
};

struct Mlp : DenseInput {
  Tensor weight1, bias1, weight2, bias2, residual, out;
  Index hidden, outputs;

  explicit Mlp(Call& call)
      : DenseInput(call),
        weight1(call.input("weight1", "km")),
        bias1(call.optional_input("bias1", "m")),
        weight2(call.input("weight2", "mn")),
        bias2(call.optional_input("bias2", "n")),
        residual(call.optional_input("residual", "n")),
        out(call.output("out", "n")),
        hidden(call.size('m')),
        outputs(call.size('n')) {}
};

}  // namespace jaxops
