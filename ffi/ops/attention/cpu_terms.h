// What bias, masks and causality do to scores whose lanes run along the queries.
#pragma once

#include "ffi/cpu/gemm.h"
#include "ffi/ops/attention/op.h"

namespace jaxops::JAXOPS_VARIANT {

// Adds `term` to a vector of scores. Where it is -inf, even a NaN score becomes -inf.
JAXOPS_INLINE void add_term(float* scores, Vec term) {
  store(scores, term == -kInfinity ? term : load(scores) + term);
}

// One head of one item, and up to `most_keys` of its keys at a time.
class Head {
 public:
  Head(const AttentionInput& op, Index item, Index head, Index most_keys, Scratch& scratch)
      : op_(op),
        item_(item),
        head_(head),
        valid_(op.key_valid[item].bytes),
        terms_(take_tile(kLanes, most_keys, scratch)) {}

  Pointer token(const Tensor& tokens, Index index, Index width) const {
    return tokens[item_] + (index * op_.heads + head_) * width;
  }

  // A key or a value, or null if that is left out.
  Pointer valid_token(const Tensor& tokens, Index key, Index width) const {
    return valid_ && !valid_[key] ? Pointer{} : token(tokens, key, width);
  }

  // Drops the keys that are left out from both ends of a range.
  void trim(Index& key, Index& count) const {
    for (; valid_ && count > 0 && !valid_[key]; ++key) --count;
    while (valid_ && count > 0 && !valid_[key + count - 1]) --count;
  }

  // `scores[j][i]` is that of key `key + j` and query `first + i`.
  void adjust(Index first, Index queries, Index key, Index count, Tile scores) const {
    for (Index i = 0; i < queries; i += kLanes) {
      const Index query = first + i;
      if (op_.bias.tensor || op_.mask.tensor || (op_.is_causal && key + count - 1 > query)) {
        for (Index lane = 0; lane < kLanes; ++lane) {
          load_terms(min(query + lane, op_.queries - 1), key, count, terms_[lane]);
        }
        for (Index j = 0; j < count; j += kLanes) {
          float square[kLanes][kLanes];
          transpose(terms_[0] + j, terms_.stride, square[0], kLanes);
          for (Index n = 0; n < min(kLanes, count - j); ++n) {
            add_term(scores[j + n] + i, load(square[n]));
          }
        }
      }
      for (Index j = 0; valid_ && j < count; ++j) {
        if (!valid_[key + j]) store(scores[j] + i, splat(-kInfinity));
      }
    }
  }

 private:
  Pointer row_of(const ScoreOperand& operand, Index query, Index key) const {
    return operand.tensor[item_] +
           (head_ * operand.head_stride + query * operand.query_stride + key * operand.key_stride);
  }

  // Writes what is added to one query's scores for `count` keys from `key`.
  void load_terms(Index query, Index key, Index count, float* terms) const {
    const bool repeats = op_.bias.tensor && op_.bias.key_stride == 0;
    load_row(row_of(op_.bias, query, key), repeats ? 1 : count, terms);
    for (Index j = 1; repeats && j < count; ++j) terms[j] = terms[0];
    if (const char* keep = row_of(op_.mask, query, key).bytes) {
      if (op_.mask.key_stride != 0) {
        for (Index j = 0; j < count; ++j) terms[j] = keep[j] ? terms[j] : -kInfinity;
      } else if (!keep[0]) {
        for (Index j = 0; j < count; ++j) terms[j] = -kInfinity;
      }
    }
    for (Index j = max(query + 1 - key, 0); op_.is_causal && j < count; ++j) terms[j] = -kInfinity;
  }

  const AttentionInput& op_;
  const Index item_, head_;
  const char* const valid_;
  const Tile terms_;
};

}  // namespace jaxops::JAXOPS_VARIANT
