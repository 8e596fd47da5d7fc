// The gradients of a window block, on a tile of whole windows.
//
// What:   the block is worked out again from its input, and then undone stage by stage. Nothing but
//         the two maps and the sums of the weights' gradients lies outside the tile.
// Layout: f32, a row for each token. Widths are padded as the packed weights are, with zeros, which
//         keeps the gradients of that padding zero too. A row of scores is padded to 16 keys.
//
// An `Engine` runs each of these after the one before it has ended:
//   each<N>(rows, columns, body(row, column))     for runs of N vectors
//   each_row(rows, body(row, line))               where `line` has
//       each(n, body(column)), sum(n, term(column)), peak(n, term(column))
//       read(pointer, n, padded n, row), write(row, n, pointer), set(address, x), add(address, x)
//       expect(pointer, n), which prefetches
//   add_columns(total, rows, columns, term(row, column))
//   multiply<left is transposed, right is transposed>(a, b, out, rows, columns, depth, adds)
//       It may leave anything in `out` between `columns` and the next multiple of 16.
//   forward, backward, add_weight_gradient        the three products of a packed layer
#pragma once

#include "ffi/cpu/fp8.h"
#include "ffi/cpu/panels.h"
#include "ffi/ops/window/cpu_gradient_plan.h"

namespace jaxops::JAXOPS_VARIANT {

JAXOPS_INLINE float reciprocal(float x) { return 1.0f / x; }
JAXOPS_INLINE float inverse_root(float x) { return 1.0f / __builtin_sqrtf(x); }

// What a tile adds to. One that is not wanted is null.
struct WeightSums {
  float *matrices, *vectors, *table, *branch_scales;
};

template <class Engine>
class BlockGradient {
 public:
  BlockGradient(Engine& engine, const WindowBlockBackward& op, const TilePlan& plan, Index item,
                float* memory, const WeightSums& sums)
      : e_(engine),
        op_(op),
        p_(plan),
        item_(item),
        memory_(memory),
        sums_(sums),
        vectors_(floats(op.vectors[item])),
        table_(floats(op.table[item])) {
    const Tile keys = at(p_.keys);
    each(p_.windows, p_.side, [&](int window, int j) { store(keys[window] + j, Vec{}); });
  }

  void run(Index tile) {
    const Index first = tile * p_.windows;
    const Index all = Index{op_.axis(0, item_).windows()} * op_.axis(1, item_).windows();
    if (first >= all) return;
    windows_ = static_cast<int>(min(p_.windows, all - first));
    rows_ = windows_ * op_.tokens();

    const Tile x = at(p_.x), g = at(p_.g), keys = at(p_.keys);
    each_token(first, [&](int row, const auto& line, Index pixel, bool is_key) {
      auto read = [&](const Tensor& map, float* to) {
        const Pointer from = pixel < 0 ? Pointer{} : map[item_] + pixel * op_.channels;
        line.read(from, op_.channels, p_.channels, to);
      };
      read(op_.x, x[row]);
      read(op_.cotangent, g[row]);
      line.set(note(kInside) + row, pixel >= 0);
      line.set(keys[row / op_.tokens()] + row % op_.tokens(), is_key);
    });
    attention_forward();
    expect(first + windows_, op_.x);
    mlp_forward();
    expect(first + windows_, op_.cotangent);
    mlp_backward();
    expect(first, op_.d_x);
    attention_backward();
    if (!op_.d_x) return;
    each_token(first, [&](int row, const auto& line, Index pixel, bool) {
      if (pixel >= 0) line.write(g[row], op_.channels, op_.d_x[item_] + pixel * op_.channels);
    });
  }

 private:
  // Rows of `notes`, after each norm's inverse deviations.
  static constexpr int kInside = 2, kRowSums = 3;
  static constexpr float kLn2 = 0.693147181f;

  Tile at(TilePlan::Spot spot) const { return {memory_ + spot.offset, spot.stride}; }
  float* note(int which) const { return at(p_.notes)[which]; }
  bool is_fp8() const { return op_.rounds_to_fp8(); }
  bool is_softmax() const { return op_.weighting() == Weighting::kSoftmax; }
  float branch_scale(int which) const {
    return op_.branch_scales ? floats(op_.branch_scales[item_])[which] : 1.0f;
  }
  float score_scale() const {
    return is_softmax() ? inverse_root(static_cast<float>(op_.head_width)) : 1.0f;
  }

  template <class Body>
  void each(int rows, int columns, const Body& body) const {
    e_.template each<1>(rows, columns, body);
  }

  // Calls `body(row, line, pixel, is_key)`. The pixel of a token beyond the map is negative.
  template <class Body>
  void each_token(Index first, const Body& body) const {
    const WindowAxis across = op_.axis(0, item_), down = op_.axis(1, item_);
    const int per_row = across.windows(), n = op_.window;
    const int top = static_cast<int>(first / per_row), left = static_cast<int>(first % per_row);
    e_.each_row(rows_, [&](int row, const auto& line) {
      const int window = left + row / (n * n), within = row % (n * n);
      const int y = down.place(top + window / per_row, within / n);
      const int x = across.place(window % per_row, within % n);
      const bool is_inside = down.has(y) && across.has(x);
      body(row, line, is_inside ? Index{y} * op_.columns + x : -1,
           is_inside || op_.border() != Border::kMasked ||
               (down.has_padded(y) && across.has_padded(x)));
    });
  }

  void expect(Index first, const Tensor& map) const {
    each_token(first, [&](int, const auto& line, Index pixel, bool) {
      if (pixel >= 0) line.expect(map[item_] + pixel * op_.channels, op_.channels);
    });
  }

  // What an "fp8" layer does to a factor. One that it clips becomes the next float beyond the
  // largest FP8 value, from which `unless_clipped` knows that it has no slope.
  Vec factor(Vec x) const {
    if (!is_fp8()) return x;
    const Vec rounded = round_to_fp8(x);
    return absolute(round_to_f16(x)) > kLargestFp8 ? rounded * 0x1.000002p0f : rounded;
  }
  Vec unless_clipped(Vec gradient, Vec rounded) const {
    if (!is_fp8()) return gradient;
    return absolute(rounded) > kLargestFp8 ? Vec{} : gradient;
  }
  Vec half(Vec x) const { return is_fp8() ? round_to_f16(x) : x; }

  bool is_layer_norm(int norm) const { return op_.norm(norm) == WindowNorm::kLayer; }
  bool is_gain(int norm) const { return op_.norm(norm) == WindowNorm::kGain; }
  float norm_share(int norm) const {
    return is_layer_norm(norm) ? 1.0f / static_cast<float>(op_.channels) : 1.0f;
  }

  // Tokens beyond the map become zeros.
  void normalize(int norm) const {
    const int c = op_.channels, width = p_.channels;
    const float *scale = vectors_ + op_.norms[norm], *bias = scale + width;
    const Tile x = at(p_.x), standard = at(p_.standard[norm]), normed = at(p_.normed[norm]);
    const float share = norm_share(norm);
    e_.each_row(rows_, [&](int row, const auto& line) {
      const float inside = note(kInside)[row];
      float mean = 0.0f, inverse = inside;
      auto centred = [&](int j) { return first_lanes(c - j) ? load(x[row] + j) - mean : Vec{}; };
      if (is_layer_norm(norm)) mean = line.sum(width, centred) * share;
      if (!is_gain(norm)) {
        const float squares = line.sum(width, [&](int j) { return centred(j) * centred(j); });
        inverse = inside > 0.0f ? inverse_root(squares * share + op_.eps) : 0.0f;
      }
      line.set(note(norm) + row, inverse);
      line.each(width, [&](int j) {
        const Vec y = centred(j) * inverse;
        store(standard[row] + j, y);
        store(normed[row] + j, factor(y * load(scale + j) + load(bias + j) * inside));
      });
    });
  }

  // Takes the gradient of the norm's result from `work`, and adds that of its input to `g`.
  void normalize_backward(int norm) const {
    const int c = op_.channels, width = p_.channels;
    const float* scale = vectors_ + op_.norms[norm];
    const Tile g = at(p_.g), d = at(p_.work);
    const Tile standard = at(p_.standard[norm]), normed = at(p_.normed[norm]);
    const float share = norm_share(norm);
    e_.each_row(rows_, [&](int row, const auto& line) {
      const float inside = note(kInside)[row], inverse = note(norm)[row];
      if (is_fp8() || inside == 0.0f) {
        line.each(width, [&](int j) {
          store(d[row] + j, unless_clipped(load(d[row] + j), load(normed[row] + j)) * inside);
        });
      }
      auto scaled = [&](int j) { return load(d[row] + j) * load(scale + j); };
      auto projected = [&](int j) { return scaled(j) * load(standard[row] + j); };
      const float mean = is_layer_norm(norm) ? line.sum(width, scaled) * share : 0.0f;
      const float along = is_gain(norm) ? 0.0f : line.sum(width, projected) * share;
      line.each(width, [&](int j) {
        const Vec term = (scaled(j) - mean - load(standard[row] + j) * along) * inverse;
        store(g[row] + j, first_lanes(c - j) ? load(g[row] + j) + term : Vec{});
      });
    });
    if (!sums_.vectors) return;
    float* total = sums_.vectors + op_.norms[norm];
    e_.add_columns(total, rows_, width,
                   [&](int row, int j) { return load(d[row] + j) * load(standard[row] + j); });
    e_.add_columns(total + width, rows_, width, [&](int row, int j) { return load(d[row] + j); });
  }

  // `d_in` may be `in`.
  void layer_backward(const PackedLayer& layer, Tile in, int depth, Tile d_out, Tile d_in) const {
    if (sums_.vectors) {
      e_.add_columns(sums_.vectors + layer.bias, rows_, static_cast<int>(layer.lines),
                     [&](int row, int j) { return load(d_out[row] + j); });
    }
    if (sums_.matrices) e_.add_weight_gradient(layer, in, d_out, rows_, depth, sums_.matrices);
    e_.backward(layer, d_out, d_in, rows_, depth);
  }

  // Returns the gradient of a branch. `result` is the branch itself, if its scale has a gradient.
  Tile branch_backward(int which, Tile result) const {
    const Tile g = at(p_.g), scaled = at(p_.work);
    if (sums_.branch_scales) {
      float* sums = note(kRowSums);
      e_.each_row(rows_, [&](int row, const auto& line) {
        auto term = [&](int j) { return load(g[row] + j) * load(result[row] + j); };
        line.set(sums + row, line.sum(p_.channels, term));
      });
      e_.each_row(1, [&](int, const auto& line) {
        auto term = [&](int j) { return first_lanes(rows_ - j) ? load(sums + j) : Vec{}; };
        line.add(sums_.branch_scales + which, line.sum(p_.notes.stride, term));
      });
    }
    if (!op_.branch_scales) return g;
    const float scale = branch_scale(which);
    each(rows_, p_.channels,
         [&](int row, int j) { store(scaled[row] + j, load(g[row] + j) * scale); });
    return scaled;
  }

  void mlp_forward() const {
    const Tile up = at(p_.up), slopes = at(p_.slopes);
    const float* bias = vectors_ + op_.up.bias;
    normalize(1);
    e_.forward(op_.up, at(p_.normed[1]), up, rows_, p_.channels);
    if (op_.activation() == WindowActivation::kSoftGate) {
      each(rows_, p_.hidden, [&](int row, int j) {
        using Gate = SoftGate;
        const Vec z = load(up[row] + j) + load(bias + j), c = clip(z, Gate::kBound);
        const Vec gate = 0.5f + c * (Gate::kLinear - Gate::kSquare * absolute(c));
        const Vec rise = z * (Gate::kLinear - 2.0f * Gate::kSquare * absolute(c));
        const Vec y = factor(z * gate);
        store(up[row] + j, y);
        store(slopes[row] + j, unless_clipped(absolute(z) > Gate::kBound ? gate : gate + rise, y));
      });
    } else {
      constexpr int N = 2;
      e_.template each<N>(rows_, p_.hidden, [&](int row, int j) {
        Vec z[N], slope[N];
        JAXOPS_EACH(i, N) z[i] = load(up[row] + j + i * kLanes) + load(bias + j + i * kLanes);
        activate<Activation::kGelu>(z, slope);
        JAXOPS_EACH(i, N) store(up[row] + j + i * kLanes, z[i]);
        JAXOPS_EACH(i, N) store(slopes[row] + j + i * kLanes, slope[i]);
      });
    }

    // The last product is needed only for its scale's gradient, or to see what the output clips.
    if (!sums_.branch_scales && !(is_fp8() && op_.rounds_output)) return;
    const Tile x = at(p_.x), g = at(p_.g), down = at(p_.work);
    const float scale = branch_scale(1);
    e_.forward(op_.down, up, down, rows_, p_.hidden);
    each(rows_, p_.channels, [&](int row, int j) {
      const Vec y = load(down[row] + j) + load(vectors_ + op_.down.bias + j);
      store(down[row] + j, y);
      if (!op_.rounds_output) return;
      store(g[row] + j, unless_clipped(load(g[row] + j), factor(load(x[row] + j) + y * scale)));
    });
  }

  void mlp_backward() const {
    const Tile up = at(p_.up), slopes = at(p_.slopes);
    layer_backward(op_.down, up, p_.hidden, branch_backward(1, at(p_.work)), up);
    each(rows_, p_.hidden,
         [&](int row, int j) { store(up[row] + j, load(up[row] + j) * load(slopes[row] + j)); });
    layer_backward(op_.up, at(p_.normed[1]), p_.channels, up, at(p_.work));
    normalize_backward(1);
  }

  // A head's queries (0), keys (1) or values (2) in a window, or their gradients.
  Tile part(TilePlan::Spot spot, int which, int head, int window) const {
    const int index = which == 0 ? 0 : which + op_.parts - 3;
    return at(spot).from(window * op_.tokens(), index * p_.inner + head * p_.head);
  }
  Tile of_head(TilePlan::Spot spot, int head, int window = 0) const {
    return at(spot).from((head * p_.windows + window) * op_.tokens(), 0);
  }
  Tile table(float* tables, int head) const { return {tables + head * p_.side * p_.side, p_.side}; }
  Tile weights(int head, int window) const {
    return op_.parts == 1 ? table(table_, head) : of_head(p_.weights, head, window);
  }

  // The weight of a score in an "l2" or "fp8" layer, and the slope of its logarithm.
  Vec exponential(Vec score, Vec& slope) const {
    if (op_.weighting() == Weighting::kFp8Exponential) {
      using Fit = Fp8ExponentialFit;
      const Vec s = round_to_f16(score), t = round_to_f16(s * Fit::kScale);
      const Vec rise = round_to_f16(Fit::kSlope - t * t) - 2.0f * t * t;
      slope = absolute(t) > Fit::kBound ? Vec{} : rise * (32.0f * kLn2 * Fit::kScale);
      return fp8_exponential(s);
    }
    using Fit = L2Exponential;
    const Vec t = clip(score, Fit::kBound);
    slope = absolute(score) > Fit::kBound ? Vec{} : kLn2 * (1.0f - 3.0f * Fit::kCubic * t * t);
    Vec y[] = {t * (1.0f - Fit::kCubic * t * t) - Fit::kShift};
    power_of_two(y);
    return y[0];
  }

  // Turns a head's products into weights. `weight_slopes` gets each weight times the slope of its
  // logarithm, which for a softmax is the weight itself.
  void weigh(int head) const {
    const Tile weights = of_head(p_.weights, head), slopes = of_head(p_.weight_slopes, head);
    const int t = op_.tokens(), side = p_.side;
    const float scale = score_scale();
    e_.each_row(rows_, [&](int row, const auto& line) {
      float* w = weights[row];
      const float* keep = at(p_.keys)[row / t];
      const float* terms = table_ ? table(table_, head)[row % t] : nullptr;
      auto score = [&](int j) { return load(w + j) * scale + (terms ? load(terms + j) : Vec{}); };
      if (!is_softmax()) {
        const float inverse = reciprocal(line.sum(side, [&](int j) {
          Vec slope;
          const Vec any = exponential(score(j), slope),
                    weight = load(keep + j) > 0.0f ? any : Vec{};
          store(slopes[row] + j, load(keep + j) > 0.0f ? weight * slope : Vec{});
          store(w + j, weight);
          return weight;
        }));
        return line.each(side, [&](int j) {
          store(slopes[row] + j, load(slopes[row] + j) * inverse);
          store(w + j, half(load(w + j) * inverse));
        });
      }
      auto masked = [&](int j) { return load(keep + j) > 0.0f ? score(j) : splat(-kInfinity); };
      const float peak = line.peak(side, masked);
      const float inverse = reciprocal(line.sum(side, [&](int j) {
        Vec y[] = {(masked(j) - peak) * 1.44269504f};
        power_of_two(y);
        store(w + j, y[0]);
        return y[0];
      }));
      line.each(side, [&](int j) { store(w + j, load(w + j) * inverse); });
    });
  }

  // Turns the gradient of a head's weights into that of its scores.
  void weigh_backward(int head) const {
    const Tile weights = of_head(p_.weights, head), slopes = of_head(p_.weight_slopes, head);
    const Tile d = at(p_.d_scores);
    const int t = op_.tokens();
    e_.each_row(rows_, [&](int row, const auto& line) {
      const float* keep = at(p_.keys)[row / t];
      auto kept = [&](int j) { return load(keep + j) > 0.0f ? load(d[row] + j) : Vec{}; };
      if (op_.parts == 1) return line.each(p_.side, [&](int j) { store(d[row] + j, kept(j)); });
      const float mean = line.sum(p_.side, [&](int j) { return kept(j) * load(weights[row] + j); });
      line.each(p_.side,
                [&](int j) { store(d[row] + j, (kept(j) - mean) * load(slopes[row] + j)); });
    });
    if (!sums_.table) return;
    const Tile total = table(sums_.table, head);
    each(t, p_.side, [&](int query, int j) {
      Vec sum = load(total[query] + j);
      JAXOPS_ROLLED
      for (int row = query; row < rows_; row += t) sum += load(d[row] + j);
      store(total[query] + j, sum);
    });
  }

  void attention_forward() const {
    const Tile qkv = at(p_.qkv), attended = at(p_.attended), x = at(p_.x), branch = at(p_.branch);
    const int t = op_.tokens(), values = p_.mixed - p_.inner;
    normalize(0);
    e_.forward(op_.qkv, at(p_.normed[0]), qkv, rows_, p_.channels);
    each(rows_, p_.mixed, [&](int row, int j) {
      const Vec y = load(qkv[row] + j) + load(vectors_ + op_.qkv.bias + j);
      store(qkv[row] + j, j < values ? factor(y) : half(y));
    });
    JAXOPS_ROLLED
    for (int head = 0; head < op_.heads; ++head) {
      JAXOPS_ROLLED
      for (int w = 0; w < windows_ && op_.parts > 1; ++w) {
        e_.template multiply<false, true>(part(p_.qkv, 0, head, w), part(p_.qkv, 1, head, w),
                                          weights(head, w), t, t, op_.head_width, false);
      }
      if (op_.parts > 1) weigh(head);
      JAXOPS_ROLLED
      for (int w = 0; w < windows_; ++w) {
        e_.template multiply<false, false>(weights(head, w), part(p_.qkv, 2, head, w),
                                           part(p_.attended, 0, head, w), t, p_.head, t, false);
      }
    }
    if (is_fp8()) {
      each(rows_, p_.inner,
           [&](int row, int j) { store(attended[row] + j, factor(load(attended[row] + j))); });
    }
    const float scale = branch_scale(0);
    e_.forward(op_.projection, attended, branch, rows_, p_.inner);
    each(rows_, p_.channels, [&](int row, int j) {
      const Vec y = load(branch[row] + j) + load(vectors_ + op_.projection.bias + j);
      store(branch[row] + j, y);
      store(x[row] + j, load(x[row] + j) + y * scale);
    });
  }

  void attention_backward() const {
    const Tile attended = at(p_.attended), d_attended = at(p_.d_attended);
    const Tile qkv = at(p_.qkv), d_qkv = at(p_.d_qkv);
    const int t = op_.tokens();
    layer_backward(op_.projection, attended, p_.inner, branch_backward(0, at(p_.branch)),
                   d_attended);
    if (is_fp8()) {
      each(rows_, p_.inner, [&](int row, int j) {
        store(d_attended[row] + j,
              unless_clipped(load(d_attended[row] + j), load(attended[row] + j)));
      });
    }
    JAXOPS_ROLLED
    for (int head = 0; head < op_.heads; ++head) {
      JAXOPS_ROLLED
      for (int w = 0; w < windows_; ++w) {
        const Tile g = part(p_.d_attended, 0, head, w);
        e_.template multiply<true, false>(weights(head, w), g, part(p_.d_qkv, 2, head, w), t,
                                          p_.head, t, false);
        e_.template multiply<false, true>(g, part(p_.qkv, 2, head, w),
                                          at(p_.d_scores).from(w * t, 0), t, t, op_.head_width,
                                          false);
      }
      weigh_backward(head);
      JAXOPS_ROLLED
      for (int w = 0; w < windows_ && op_.parts > 1; ++w) {
        const Tile d = at(p_.d_scores).from(w * t, 0);
        e_.template multiply<false, false>(d, part(p_.qkv, 1, head, w), part(p_.d_qkv, 0, head, w),
                                           t, p_.head, t, false);
        // Where the queries are the keys too, they get both gradients.
        e_.template multiply<true, false>(d, part(p_.qkv, 0, head, w), part(p_.d_qkv, 1, head, w),
                                          t, p_.head, t, op_.parts == 2);
      }
    }
    const float scale = score_scale();
    each(rows_, p_.mixed - p_.inner, [&](int row, int j) {
      store(d_qkv[row] + j, unless_clipped(load(d_qkv[row] + j) * scale, load(qkv[row] + j)));
    });
    layer_backward(op_.qkv, at(p_.normed[0]), p_.channels, d_qkv, at(p_.work));
    normalize_backward(0);
  }

  Engine& e_;
  const WindowBlockBackward& op_;
  const TilePlan& p_;
  const Index item_;
  float* const memory_;
  const WeightSums sums_;
  float *const vectors_, *const table_;
  int windows_ = 0, rows_ = 0;  // Of this tile.
};

}  // namespace jaxops::JAXOPS_VARIANT
