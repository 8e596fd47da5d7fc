// Multi-scale deformable attention. An item is one image.
#pragma once

#include "ffi/common/call.h"
#include "ffi/common/sampler.h"

namespace jaxops {

constexpr int kMostLevels = 16;
constexpr Index kMostFusedPoints = 32;

struct Level {
  int32_t rows, columns;
  int32_t first_pixel, first_point, points;
};

// The two pixels around a coordinate, along an axis that spans [0, 1]. A discrete sample has only
// the first, which is on the level unless the coordinate is NaN.
template <class Lanes, class Real>
JAXOPS_INLINE Interval<Lanes> interval_at(Real coordinate, Real size, bool is_discrete) {
  const Real x = rounded_product(coordinate, size);
  if (!is_discrete) return {x - 0.5f, size};
  return {x == x ? Lanes::floor(clamped(x + 0.5f, Real{}, size - 1.0f)) : x, size};
}

// `value`, and how its levels are sampled.
struct Pyramid {
  Tensor value;
  Level levels[kMostLevels];
  int depth;
  Index items, pixels, heads, width, points;
  bool is_discrete;

  explicit Pyramid(Call& call)
      : value(call.input("value", "shd")),
        levels{},
        items(call.items()),
        pixels(0),
        heads(call.size('h')),
        width(call.size('d')),
        points(0),
        is_discrete(call.integer("discrete", 0, 1)) {
    Index rows[kMostLevels], columns[kMostLevels], counts[kMostLevels];
    depth = call.integers("rows", 1, kLongestSide, rows, kMostLevels);
    call.require(call.integers("columns", 1, kLongestSide, columns, kMostLevels) == depth &&
                     call.integers("points", 0, kLongestSide, counts, kMostLevels) == depth,
                 "`rows`, `columns` and `points` must have one length");
    for (int i = 0; i < depth; ++i) {
      auto narrow = [](Index n) { return static_cast<int32_t>(n); };
      levels[i] = {narrow(rows[i]), narrow(columns[i]), narrow(pixels), narrow(points),
                   narrow(counts[i])};
      pixels += rows[i] * columns[i];
      points += counts[i];
    }
    call.require(pixels == call.size('s') && pixels < kMostPixels,
                 "the levels must have the pixels of `value`, and fewer than 2^29");
    call.set_size('t', points);
  }
};

struct DeformableInput : Pyramid {
  Tensor locations, weights;
  Index queries;

  explicit DeformableInput(Call& call)
      : Pyramid(call),
        locations(call.input("locations", "qht2")),
        weights(call.input("weights", "qht")),
        queries(call.size('q')) {}
};

struct DeformableAttention : DeformableInput {
  Tensor out;

  explicit DeformableAttention(Call& call)
      : DeformableInput(call), out(call.output("out", "qhd")) {}
};

struct DeformableAttentionBackward : DeformableInput {
  Tensor cotangent, d_value, d_locations, d_weights;
  bool is_deterministic;

  explicit DeformableAttentionBackward(Call& call)
      : DeformableInput(call),
        cotangent(call.input("cotangent", "qhd")),
        d_value(call.optional_output("value", "shd")),
        d_locations(call.optional_output("locations", "qht2")),
        d_weights(call.optional_output("weights", "qht")),
        is_deterministic(call.integer("deterministic", 0, 1)) {}
};

struct FusedDeformableAttention : Pyramid {
  Tensor query, references, offset_weight, offset_bias, logit_weight, logit_bias;
  Tensor output_weight, output_bias, out;
  Index queries, inputs, outputs;
  Index coordinates;   // Of a reference: 2 for a point, and 4 for a box.
  Index level_stride;  // Between a query's references; 0 if the levels share one.
  float offset_scale;
  bool has_projection;

  explicit FusedDeformableAttention(Call& call)
      : Pyramid(call), query(call.input("query", "qc")), offset_scale(call.real("offset_scale")) {
    call.require(points <= kMostFusedPoints && heads <= INT32_MAX && width <= INT32_MAX,
                 "there are too many points, heads or channels to fuse");
    call.set_size('l', depth);
    call.set_size('o', 2 * heads * points);
    call.set_size('a', heads * points);
    call.set_size('m', heads * width);
    references = call.input("reference_points", "q#lr");
    offset_weight = call.input("offset_weight", "co");
    offset_bias = call.optional_input("offset_bias", "o");
    logit_weight = call.input("logit_weight", "ca");
    logit_bias = call.optional_input("logit_bias", "a");
    // Even with no elements, a weight that is given changes the result.
    has_projection = call.has_input("output_weight");
    if (!has_projection) call.set_size('n', heads * width);
    output_weight = call.optional_input("output_weight", "mn");
    output_bias = call.optional_input("output_bias", "n");
    out = call.output("out", "qn");
    queries = call.size('q');
    inputs = call.size('c');
    outputs = call.size('n');
    coordinates = call.size('r');
    level_stride = call.stride("reference_points", 1);
    call.require(coordinates == 2 || coordinates == 4, "a reference must have 2 or 4 coordinates");
    call.require(has_projection || !output_bias, "`output_bias` needs `output_weight`");
  }

  JAXOPS_INLINE Index references_per_query() const {
    return level_stride ? depth * coordinates : coordinates;
  }
};

}  // namespace jaxops

#define JAXOPS_DEFORMABLE_KERNELS(X)                            \
  X(deformable_attention, DeformableAttention)                  \
  X(deformable_attention_backward, DeformableAttentionBackward) \
  X(fused_deformable_attention, FusedDeformableAttention)
