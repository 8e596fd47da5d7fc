// The block of a window layer, on a tile of whole windows that lie side by side. See panels.h.
#pragma once

#include "ffi/cpu/fp8.h"
#include "ffi/cpu/panels.h"
#include "ffi/ops/window/op.h"

namespace jaxops::JAXOPS_VARIANT {

// One item's weights, in f32.
struct WindowWeights {
  const WindowLayer& op;
  const float *matrices, *vectors;
  Tile table;  // By head and key, with lanes along the queries. Null if there is none.
  Rounding rounding =
      op.rounds_to_fp8() ? Rounding::kNone : rounding_for(op.low ? op.coarse : op.x);

  bool is_fp8() const { return op.rounds_to_fp8(); }

  Product rounded(Product p) const {
    p.rounding = rounding;
    return p;
  }

  // `rows` of a layer's outputs from `first` on, with their bias.
  Product product(const PackedLayer& layer, Index first, Index rows, Tile in, Index depth,
                  Tile out) const {
    return rounded({matrices + layer.matrix + first * kGroup, layer.lines * kGroup, rows, depth, in,
                    out, vectors + layer.bias + first});
  }

  // What an "fp8" layer does to a factor, and to what it keeps in f16.
  void to_fp8(Tile tile, Index rows, Index columns) const {
    if (is_fp8()) transform_each(tile, rows, columns, [](Vec x) { return round_to_fp8(x); });
  }
  void to_f16(Tile tile, Index rows, Index columns) const {
    if (is_fp8()) transform_each(tile, rows, columns, [](Vec x) { return round_to_f16(x); });
  }
};

// What the block needs to know of each token.
struct TokenStates {
  float*
      regions;   // Tokens attend only within their own. A window with several does not start in 0.
  bool* inside;  // Whether it lies in the map.
};

class Block {
 public:
  // A softmax takes its scores in powers of two, so its table is scaled by this as well.
  static float score_unit(const WindowLayer& op) {
    return op.weighting() == Weighting::kSoftmax ? 1.44269504f : 1.0f;
  }

  // Tiles are `stride` wide, which leaves a vector's room after the last token.
  Block(const WindowWeights& weights, Index stride, const float (&branch_scales)[2],
        Scratch& scratch)
      : w_(weights),
        op_(weights.op),
        head_rows_(round_up(op_.head_width, kGroup)),
        inner_(op_.heads * head_rows_) {
    const Index widest = max(op_.channels, op_.outputs), heads = 3 * op_.head_width;
    normed_ = {scratch.take(widest * stride), stride};
    head_ = {scratch.take(max(heads, op_.pools ? op_.outputs : 0) * stride), stride};
    attended_ = {scratch.take(inner_ * stride), stride};
    panel_ = {scratch.take((widest + max(op_.tokens(), kHiddenRows)) * kTileColumns), kTileColumns};
    factors_ = {scratch.take(3 * stride), stride};
    const float scale = is_softmax() ? 1.0f / __builtin_sqrtf(op_.head_width) : 1.0f;
    const float values[] = {branch_scales[0], branch_scales[1], scale * score_unit(op_)};
    for (int i = 0; i < 3; ++i) {
      for (Index j = 0; j < stride; j += kLanes) store(factors_[i] + j, splat(values[i]));
    }
    for (Index head = 0; head < op_.heads; ++head) {
      copy({}, (head_rows_ - op_.head_width) * stride,
           pointer_to(attended_[head * head_rows_ + op_.head_width]));
    }
  }

  // Replaces `x` with the block's result. Now and then it calls `idle(share, whole)`, with shares
  // that add up to the whole.
  template <class Idle>
  void run(Tile x, Index windows, TokenStates states, const Idle& idle) {
    const Index tokens = windows * op_.tokens(), results = op_.pools ? tokens / 4 : tokens;
    normalize(0, x, op_.channels, tokens, normed_);
    for (Index j = 0; j < tokens && op_.border() != Border::kReflected; ++j) {
      if (states.inside[j]) continue;
      for (Index c = 0; c < op_.channels; ++c) normed_[c][j] = 0.0f;
    }
    if (op_.pools) {
      multiply<Form::kPacked>(
          w_.product(op_.shortcut, 0, op_.outputs, normed_, op_.channels, head_), tokens);
      pool(head_, op_.outputs, windows, x);
    }
    for (Index head = 0; head < op_.heads; ++head) attend(head, windows, states);
    w_.to_fp8(attended_, inner_, results);

    for (Index j = 0; j < results; j += kTileColumns) {
      const Index count = min(kTileColumns, results - j);
      const Tile own = x.from(0, j);
      idle(count, results);
      if (is_dropped(states.inside + j, count)) continue;
      add_branch(0, w_.product(op_.projection, 0, op_.outputs, attended_.from(0, j), inner_, own),
                 count);
      feed_forward(own, count);
    }
  }

 private:
  // With the panel of its inputs, this much of the hidden layer stays in L1.
  static constexpr Index kHiddenRows = kTileColumns <= 16 ? 6 * kGroup : 3 * kGroup;

  bool is_softmax() const { return op_.weighting() == Weighting::kSoftmax; }

  // Whether none of `count` tokens has a result, as in the rows of a window above or below the map.
  bool is_dropped(const bool* inside, Index count) const {
    return !op_.pools && !__builtin_memchr(inside, true, count);
  }

  void add_branch(int branch, Product product, Index columns) const {
    product.factors = factors_[branch];
    product.accumulates = true;
    multiply<Form::kPacked>(product, columns);
  }

  void normalize(int which, Tile x, Index width, Index columns, Tile out) const {
    const float* scale = w_.vectors + op_.norms[which];
    const float* bias = scale + round_up(width, kGroup);
    const WindowNorm norm = op_.norm(which);
    const bool rounds = w_.is_fp8();
    const float share = norm == WindowNorm::kLayer ? 1.0f / static_cast<float>(width) : 1.0f;
    for (Index j = 0; j < columns; j += kLanes) {
      Vec mean{}, inverse = splat(1.0f);
      auto centred = [&](Index c) { return load(x[c] + j) - mean; };
      if (norm == WindowNorm::kLayer) mean = sum_rows(width, centred) * share;
      if (norm != WindowNorm::kGain) {
        const Vec squares = sum_rows(width, [&](Index c) { return centred(c) * centred(c); });
        const Vec sum = squares * share + op_.eps;
        JAXOPS_EACH(lane, kLanes) inverse[lane] = __builtin_sqrtf(sum[lane]);
        inverse = 1.0f / inverse;
      }
      for (Index c = 0; c < width; ++c) {
        const Vec y = centred(c) * inverse * scale[c] + bias[c];
        store(out[c] + j, rounds ? round_to_fp8(y) : y);
      }
    }
  }

  // The maximum of each 2x2 cell of tokens. `to` may be `from`.
  void pool(Tile from, Index rows, Index windows, Tile to) const {
    const Index n = op_.window;
    auto larger_or_nan = [](float a, float b) { return a > b || a != a ? a : b; };
    for (Index row = 0; row < rows; ++row) {
      float* cell = to[row];
      for (const float* line = from[row]; line < from[row] + windows * n * n; line += 2 * n) {
        for (Index i = 0; i < n; i += 2) {
          *cell++ = larger_or_nan(larger_or_nan(line[i], line[i + 1]),
                                  larger_or_nan(line[n + i], line[n + i + 1]));
        }
      }
    }
  }

  // Turns one vector of queries' scores into weights. Returns what is left to multiply them by.
  Vec weigh(Tile scores) const {
    const Index keys = op_.tokens();
    auto score = [&](Index key) { return load(scores[key]); };
    if (op_.weighting() == Weighting::kFp8Exponential) {
      transform_each(scores, keys, 1, [](Vec s) { return fp8_exponential(round_to_f16(s)); });
      const Vec inverse = 1.0f / sum_rows(keys, score);
      transform_each(scores, keys, 1, [&](Vec e) { return round_to_f16(e * inverse); });
      return splat(1.0f);
    }
    if (op_.weighting() == Weighting::kL2Exponential) {
      transform(scores, keys, 1, [](auto& x) {
        for (Vec& s : x) {
          const Vec t = clip(s, L2Exponential::kBound);
          s = t * (1.0f - L2Exponential::kCubic * t * t) - L2Exponential::kShift;
        }
        power_of_two(x);
      });
    } else {
      const Vec peak =
          reduce_rows(keys, splat(-kInfinity), score, [](Vec a, Vec b) { return larger(a, b); });
      transform(scores, keys, 1, [&](auto& x) {
        for (Vec& s : x) s -= peak;
        power_of_two(x);
      });
    }
    return 1.0f / sum_rows(keys, score);
  }

  void attend(Index head, Index windows, TokenStates states) {
    const Index d = op_.head_width, keys = op_.tokens(), tokens = windows * keys;
    const Index queries = op_.pools ? keys / 4 : keys;
    for (Index part = 0; part < op_.parts; ++part) {
      Product product = w_.product(op_.qkv, (part * op_.heads + head) * head_rows_, d, normed_,
                                   op_.channels, head_.from(part * d, 0));
      if (part == 0 && is_softmax()) product.factors = factors_[2];
      multiply<Form::kPacked>(product, tokens);
    }
    const Tile q = head_, k = head_.from(op_.parts == 3 ? d : 0, 0);
    const Tile v = head_.from((op_.parts - 1) * d, 0);
    w_.to_fp8(q, (op_.parts - 1) * d, tokens);
    w_.to_f16(v, d, tokens);
    if (op_.pools) pool(q, d, windows, q);

    // A window's last vector may run into the next one's columns, which that then writes again.
    const Tile table = w_.table.data ? w_.table.from(head * keys, 0) : Tile{};
    for (Index window = 0; window < windows; ++window) {
      const Index first = window * keys;
      const float* regions = states.regions + first;
      const bool masks = regions[0] != 0.0f;
      for (Index j = 0; j < queries; j += kTileColumns) {
        const Index count = min(kTileColumns, queries - j), column = window * queries + j;
        if (is_dropped(states.inside + column, count)) continue;
        const Tile start = table.data ? table.from(0, j) : Tile{};
        Product mix{v.data + first, v.stride, d,
                    keys,           start,    attended_.from(head * head_rows_, column)};
        float inverses[kTileColumns];
        if (op_.parts > 1) {
          multiply<Form::kByColumns>(w_.rounded({k.data + first, k.stride, keys, d,
                                                 q.from(0, column), panel_, nullptr, start}),
                                     count);
          for (Index i = 0; i < count; i += kLanes) {
            for (Index key = 0; masks && key < keys; ++key) {
              const Mask sees = load(regions + j + i) == regions[key];
              store(panel_[key] + i, sees ? load(panel_[key] + i) : splat(-kInfinity));
            }
            store(inverses + i, weigh(panel_.from(0, i)));
          }
          mix.b = panel_;
          mix.factors = inverses;
        }
        multiply<Form::kByRows>(w_.rounded(mix), count);
      }
    }
  }

  // The MLP branch of one panel.
  void feed_forward(Tile x, Index columns) {
    const Index width = op_.outputs;
    const Tile hidden = panel_.from(width, 0);
    normalize(1, x, width, columns, panel_);
    for (Index first = 0; first < op_.hidden; first += kHiddenRows) {
      const Index rows = min(kHiddenRows, op_.hidden - first);
      multiply<Form::kPacked>(w_.product(op_.up, first, rows, panel_, width, hidden), columns);
      auto gate = [](Vec z) {
        const Vec c = clip(z, SoftGate::kBound);
        return z * (0.5f + c * (SoftGate::kLinear - SoftGate::kSquare * absolute(c)));
      };
      if (op_.activation() == WindowActivation::kGelu) {
        transform(hidden, rows, columns, [](auto& z) { activate<Activation::kGelu>(z); });
      } else if (w_.is_fp8()) {
        transform_each(hidden, rows, columns, [&](Vec z) { return round_to_fp8(gate(z)); });
      } else {
        transform_each(hidden, rows, columns, gate);
      }
      Product down = w_.product(op_.down, 0, width, hidden, rows, x);
      down.a += first * op_.down.lines;
      if (first > 0) down.bias = nullptr;
      add_branch(1, down, columns);
    }
  }

  const WindowWeights w_;
  const WindowLayer& op_;
  const Index head_rows_, inner_;
  Tile normed_, head_, attended_;
  Tile panel_;    // One panel's scores, or its MLP's inputs and hidden layer.
  Tile factors_;  // Rows that repeat the two branches' scales, and the queries'.
};

}  // namespace jaxops::JAXOPS_VARIANT
