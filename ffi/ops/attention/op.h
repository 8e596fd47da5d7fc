// Attention over a sequence, within the windows of a map, and to a memory of maps.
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

struct AttentionInput {
  Tensor q, k, v, key_valid;
  ScoreOperand bias, mask;
  Index items, queries, keys, heads, width, value_width;
  float scale;
  bool is_causal;

  explicit AttentionInput(Call& call)
      : q(call.input("q", "qhd")),
        k(call.input("k", "khd")),
        v(call.input("v", "khe")),
        key_valid(call.optional_mask("key_valid", "k")),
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

// `statistics` has two floats for each query and head, from which the backward kernel of the same
// back end gets the weights again: what was subtracted from the scores, and 1 / their sum.
struct Attention : AttentionInput {
  Tensor out, statistics;

  explicit Attention(Call& call)
      : AttentionInput(call),
        out(call.output("out", "qhe")),
        statistics(call.optional_output("statistics", "qh2")) {
    call.require(statistics.base.dtype == DType::kF32, "`statistics` must be f32");
  }
};

// The gradient of `bias` has every head, but is summed over queries that share it.
struct AttentionBackward : AttentionInput {
  Tensor out, statistics, cotangent, d_q, d_k, d_v, d_bias;
  Index bias_rows = 0, bias_columns = 0;

  explicit AttentionBackward(Call& call)
      : AttentionInput(call),
        out(call.input("out", "qhe")),
        statistics(call.input("statistics", "qh2")),
        cotangent(call.input("cotangent", "qhe")),
        d_q(call.optional_output("q", "qhd")),
        d_k(call.optional_output("k", "khd")),
        d_v(call.optional_output("v", "khe")) {
    call.require(statistics.base.dtype == DType::kF32, "`statistics` must be f32");
    call.require(value_width > 0, "there are no outputs to differentiate");
    call.optional_input("bias", "#hij");  // Names its own sizes, which may be 1.
    d_bias = call.optional_output("bias", "hij");
    if (!d_bias) return;
    call.require(call.has_input("bias"), "there is no bias to differentiate");
    bias_rows = call.size('i');
    bias_columns = call.size('j');
  }
};

struct WindowAttention {
  Tensor qkv, pad, out;
  Index items, rows, columns, heads, width, window_rows, window_columns;
  Index pool;  // The side of the cell whose queries become one: 1 or 2.
  float scale;
  bool is_int8;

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
        scale(call.real("scale")),
        is_int8(call.int8(width)) {
    call.require((rows | columns | window_rows | window_columns) % pool == 0,
                 "pooling needs an even map and an even window");
    call.set_size('y', rows / pool);
    call.set_size('x', columns / pool);
    out = call.output("out", "yxhd");
  }
};

// The first `maps * rows * columns` tokens of `source` are maps, and their keys are rotated.
struct MemoryAttention {
  Tensor q, source, v, weight, bias, row_angles, column_angles, key_valid, out;
  Index items, queries, keys, width, source_width, value_width, maps, rows, columns;
  float scale;
  bool is_int8;

  explicit MemoryAttention(Call& call)
      : q(call.input("q", "qd")),
        source(call.input("source", "km")),
        v(call.input("v", "ke")),
        weight(call.input("weight", "md")),
        bias(call.optional_input("bias", "d")),
        row_angles(call.input("row_angles", "rf")),
        column_angles(call.input("column_angles", "cf")),
        key_valid(call.optional_mask("key_valid", "k")),
        out(call.output("out", "qe")),
        items(call.items()),
        queries(call.size('q')),
        keys(call.size('k')),
        width(call.size('d')),
        source_width(call.size('m')),
        value_width(call.size('e')),
        maps(call.integer("maps", 0)),
        rows(call.size('r')),
        columns(call.size('c')),
        scale(call.real("scale")),
        is_int8(call.int8(source_width)) {
    call.require(width > 0 && width == 4 * call.size('f'), "`q` must have 4 channels an angle");
    call.require(rows > 0 && columns > 0, "a map must have a row and a column");
    call.require(maps <= keys / rows / columns, "`source` is shorter than the maps");
  }
};

}  // namespace jaxops

#define JAXOPS_ATTENTION_KERNELS(X)        \
  X(attention, Attention)                  \
  X(attention_backward, AttentionBackward) \
  X(window_attention, WindowAttention)     \
  JAXOPS_CPU_ONLY(X, memory_attention, MemoryAttention)
