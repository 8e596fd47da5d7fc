// The gradients of deformable attention, CPU.
//
// What:   with e = <cotangent, corner>, d_weights = sum of share * e, d_locations follows from the
//         differences of e, and each corner's d_value gains weight * share * cotangent.
// Tiling: a task owns one head's d_value, or one level of it where that would leave threads idle.
//         It sums in f32 scratch and visits the queries in order, so nothing collides and the
//         thread count cannot change a bit.
#include "ffi/cpu/scatter.h"
#include "ffi/ops/deformable/sampler.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// The gradients of a row's locations and weights, from `t` on.
JAXOPS_INLINE void point_gradients(const Sampler& sampler, const Corners& corners, Head head,
                                   const float* cotangent, Vec weights, Index t, bool is_discrete,
                                   float* d_pairs, float* d_weights) {
  int32_t at[4][kLanes];
  JAXOPS_EACH(k, 4) store(at[k], corners.pixels[k]);
  const Index count = min(kLanes, sampler.points - t);
  Vec e[4] = {};
  sampler.for_channels(head, [&](auto vectors, Index channel, const auto& pixel) {
    constexpr int kVectors = decltype(vectors)::value;
    Vec g[kVectors];
    JAXOPS_EACH(v, kVectors) g[v] = load(cotangent + channel + v * kLanes);
    for (int k = 0; k < 4; ++k) {
      Vec dots[kLanes];
      JAXOPS_EACH(i, kLanes) {
        const auto read = pixel(i < count ? at[k][i] : -1);
        dots[i] = g[0] * read(0);
        JAXOPS_EACH(v, kVectors - 1) dots[i] += g[v + 1] * read(v + 1);
      }
      e[k] += sum_each<kLanes / 2>(dots, Lanes{});
    }
  });
  Mask is_live{};
  Vec total{};
  JAXOPS_EACH(k, 4) {
    e[k] = corners.pixels[k] >= 0 ? e[k] : Vec{};
    is_live |= corners.pixels[k] >= 0;
    total += corners.shares[k] * e[k];
  }
  store(d_weights + t, total);
  const Vec a = corners.across, b = corners.down;
  const Vec dx = weights * sampler.columns(t) * ((1.0f - b) * (e[1] - e[0]) + b * (e[3] - e[2]));
  const Vec dy = weights * sampler.rows(t) * ((1.0f - a) * (e[2] - e[0]) + a * (e[3] - e[1]));
  if (is_discrete) is_live = Mask{};
  join_pairs(is_live ? dx : Vec{}, is_live ? dy : Vec{}, d_pairs + 2 * t, Lanes{});
}

// `sums` has a padded row for each pixel, and one before them that takes what falls outside.
JAXOPS_INLINE void value_gradient(const Corners& corners, Vec weights, Index count,
                                  const float* cotangent, float* sums, Index stride) {
  int32_t at[4][kLanes];
  float scales[4][kLanes];
  JAXOPS_EACH(k, 4) {
    store(at[k], corners.pixels[k]);
    store(scales[k], corners.shares[k] * weights);
  }
  in_runs(stride, [&](auto vectors, Index c) __attribute__((always_inline)) {
    Vec g[decltype(vectors)::value];
    JAXOPS_EACH(v, vectors.value) g[v] = load(cotangent + c + v * kLanes);
    for (Index i = 0; i < count; ++i) {
      add_taps({&at[0][0] + i, &scales[0][0] + i, 4, kLanes}, g, {sums + c, stride});
    }
  });
}

}  // namespace

void run(const DeformableAttentionBackward& op, Context& context) {
  const Index heads = op.items * op.heads, stride = padded(op.width);
  const int parts = heads < context.threads() && op.depth > 1 ? op.depth : 1;
  const bool for_points = op.d_locations || op.d_weights;
  const bool is_sparse = !is_worth_packing(op, op.queries);
  context.parallel_for(heads * parts, [&](Index task, Scratch& scratch) {
    const Index item = task / parts / op.heads, h = task / parts % op.heads;
    const Sampler sampler(op, static_cast<int>(task % parts), op.depth / parts, scratch);
    const Index spacing = op.heads * op.width, first = sampler.first_pixel * spacing + h * op.width;
    Head head{op.value[item] + first, spacing};
    if (for_points && !is_sparse) head = pack_head(op, head.data, sampler.pixels, scratch);
    float* sums = nullptr;
    if (op.d_value) {
      sums = load_row({}, (sampler.pixels + 1) * stride, scratch) + stride;
    }
    const Index span = padded(sampler.points);
    float *d_pairs = scratch.take(3 * span), *d_row = d_pairs + 2 * span;
    float* spare = scratch.take(stride);
    const Pointer locations = op.locations[item], weights = op.weights[item];
    const Pointer cotangents = op.cotangent[item];
    const Pointer d_locations = op.d_locations[item], d_weights = op.d_weights[item];

    for (Index q = 0; q < op.queries; ++q) {
      const Index row = q * op.heads + h, point = row * op.points + sampler.first_point;
      if (q + 4 < op.queries) {
        const Index ahead = point + 4 * op.heads * op.points;
        prefetch(locations + 2 * ahead, 2 * sampler.points);
        prefetch(d_locations + 2 * ahead, 2 * sampler.points);
        prefetch(weights + ahead, sampler.points);
        prefetch(d_weights + ahead, sampler.points);
        prefetch(cotangents + (row + 4 * op.heads) * op.width, op.width);
      }
      if (is_sparse && q + 1 < op.queries) {
        const float* next = sampler.read_pairs(locations + 2 * (point + op.heads * op.points));
        if (for_points) sampler.foresee(head, next);
        if (sums) sampler.foresee({pointer_to(sums), stride}, next);
      }
      const float* pairs = sampler.read_pairs(locations + 2 * point);
      const float* scales = sampler.read_weights(weights + point);
      const float* cotangent = read_row(cotangents + row * op.width, op.width, spare);
      for (Index t = 0; t < sampler.points; t += kLanes) {
        const Corners corners = sampler.locate(pairs, t);
        if (for_points) {
          point_gradients(sampler, corners, head, cotangent, load(scales + t), t, op.is_discrete,
                          d_pairs, d_row);
        }
        if (sums) {
          value_gradient(corners, load(scales + t), min(kLanes, sampler.points - t), cotangent,
                         sums, stride);
        }
      }
      if (d_locations) write_row(d_pairs, 2 * sampler.points, d_locations + 2 * point);
      if (d_weights) write_row(d_row, sampler.points, d_weights + point);
    }
    const Pointer d_value = op.d_value[item] + first;
    for (Index i = 0; sums && i < sampler.pixels; ++i) {
      if (i + 8 < sampler.pixels) prefetch(d_value + (i + 8) * spacing, op.width);
      write_row(sums + i * stride, op.width, d_value + i * spacing);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
