// Attention over a sequence, and within the windows of a map.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

// An operand of shape [heads, queries, keys], any axis of which may be broadcast.
struct ScoreOperand {
  Tensor tensor;
  Index head_stride = 0, query_stride = 0, key_stride = 0;

  // One that is the same for all heads and queries.
  ScoreOperand(const Tensor& tensor_, Index key_stride_)
      : tensor(tensor_), key_stride(key_stride_) {}
  ScoreOperand(Call& call, const char* name, const Tensor& tensor_)
      : tensor(tensor_),
        head_stride(call.stride(name, 0)),
        query_stride(call.stride(name, 1)),
        key_stride(call.stride(name, 2)) {}
};

struct Attention {
  Tensor q, k, v, key_valid, out;
  ScoreOperand bias, mask;
  Index items, queries, keys, heads, width, value_width;
  float scale;
  bool is_causal;

  explicit Attention(Call& call)
      : q(call.input("q", "qhd")),
        k(call.input("k", "khd")),
        v(call.input("v", "khe")),
        key_valid(call.optional_mask("key_valid", "k")),
        out(call.output("out", "qhe")),
        bias(call, "bias", call.optional_input("bias", "#h#q#k")),
        mask(call, "mask", call.optional_mask("mask", "#h#q#k")),
        items(call.items()),
        queries(call.size('q')),
        keys(call.size('k')),
        heads(call.size('h')),
        width(call.size('d')),
        value_width(call.size('e')),
        scale(call.real("scale")),
        is_causal(call.integer("is_causal", 0, 1)) {}
};

struct WindowAttention {
  Tensor qkv, pad, out;
  Index items, rows, columns, heads, width, window_rows, window_columns;
  Index pool;  // The side of the cell whose queries become one: 1 or 2.
  float scale;

  explicit WindowAttention(Call& call)
      : qkv(call.input("qkv", "rc3hd")),
        pad(call.optional_input("pad", "3hd")),
        items(call.items()),
        rows(call.size('r')),
        columns(call.size('c')),
        heads(call.size('h')),
        width(call.size('d')),
        window_rows(call.integer("window_rows", 1)),
        window_columns(call.integer("window_columns", 1)),
        pool(1 + call.integer("pool_queries", 0, 1)),
        scale(call.real("scale")) {
    call.require((rows | columns | window_rows | window_columns) % pool == 0,
                 "pooling needs an even map and an even window");
    call.set_size('y', rows / pool);
    call.set_size('x', columns / pool);
    out = call.output("out", "yxhd");
  }
};

}  // namespace jaxops
