// Deformable attention, forward, CPU.
//
// What:   out[q,h,:] = sum over t of weights[q,h,t] times the sample at locations[q,h,t]. The fused
//         op makes those from the queries, and projects the result, a tile of queries at a time.
// Tiling: with many queries, a task is a run of them for one head, which it first packs so that the
//         coarse levels stay in L2. With few, it is a run of queries for all heads, read in place
//         and fetched a row ahead.
//         Each output has one writer and one order of summing either way.
#include "ffi/cpu/layer.h"
#include "ffi/cpu/math.h"
#include "ffi/ops/deformable/sampler.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// Turns one query's offsets into locations, and its logits into weights. Each head has a padded
// row.
class Points {
 public:
  Points(const FusedDeformableAttention& op, Scratch& scratch)
      : op_(op), span_(padded(op.points)), origins_(scratch.take(7 * span_)) {
    copy({}, 7 * span_, pointer_to(origins_));
  }

  void set_references(Pointer references) {
    for (int l = 0; l < op_.depth; ++l) {
      const Level& level = op_.levels[l];
      float box[4];
      copy(references + l * op_.level_stride, op_.coordinates, pointer_to(box));
      const float spread = op_.offset_scale / static_cast<float>(max(level.points, 1));
      const bool is_box = op_.coordinates == 4;
      const float steps[] = {is_box ? spread * box[2] : 1.0f / static_cast<float>(level.columns),
                             is_box ? spread * box[3] : 1.0f / static_cast<float>(level.rows)};
      for (Index i = 2 * level.first_point; i < 2 * (level.first_point + level.points); ++i) {
        origins_[i] = box[i % 2];
        origins_[2 * span_ + i] = steps[i % 2];
      }
    }
  }

  // Both read whole vectors, past the head's own values.
  const float* locations(const float* offsets) const {
    float* pairs = origins_ + 4 * span_;
    for (Index i = 0; i < 2 * op_.points; i += kLanes) {
      store(pairs + i, load(origins_ + i) + load(offsets + i) * load(origins_ + 2 * span_ + i));
    }
    return pairs;
  }

  const float* weights(const float* logits) const {
    float* row = origins_ + 6 * span_;
    auto logit = [&](Index t) {
      return first_lanes(op_.points - t) ? load(logits + t) : splat(-kInfinity);
    };
    Vec peaks = splat(-kInfinity), sums{};
    for (Index t = 0; t < span_; t += kLanes) peaks = larger(peaks, logit(t));
    const float peak = largest_of(peaks);
    for (Index t = 0; t < span_; t += kLanes) {
      store(row + t, exp_negative(logit(t) - peak));
      sums += load(row + t);
    }
    const float inverse = 1.0f / sum_of(sums);
    for (Index t = 0; t < span_; t += kLanes) store(row + t, load(row + t) * inverse);
    return row;
  }

 private:
  const FusedDeformableAttention& op_;
  const Index span_;
  float* const origins_;  // Then steps, locations and weights.
};

}  // namespace

void run(const DeformableAttention& op, Context& context) {
  const bool packs = is_worth_packing(op, op.queries);
  const Index heads_at_once = packs ? 1 : op.heads, groups = op.items * op.heads / heads_at_once;
  // A head is packed anew for each run, so there are only as many as the threads need.
  const Index cost = max(op.heads * op.points * op.width, 1);
  const Index length = packs ? ceil_div(op.queries, ceil_div(context.threads(), groups))
                             : ceil_div(4 * Context::kElementsPerTask, cost);
  const Index runs = ceil_div(op.queries, length);
  context.parallel_for(groups * runs, [&](Index task, Scratch& scratch) {
    const Index group = task / runs * heads_at_once, item = group / op.heads;
    const Index first_head = group % op.heads, start = task % runs * length;
    const Pointer value = op.value[item], locations = op.locations[item];
    const Pointer weights = op.weights[item], out = op.out[item];
    const Sampler sampler(op, 0, op.depth, scratch);
    const Head packed =
        packs ? pack_head(op, value + first_head * op.width, op.pixels, scratch) : Head{};
    float* spare = scratch.take(padded(op.width));
    for (Index q = start; q < min(start + length, op.queries); ++q) {
      for (Index h = first_head; h < first_head + heads_at_once; ++h) {
        const Index row = q * op.heads + h, ahead = row + 4 * op.heads;
        if (packs && q + 4 < op.queries) {
          prefetch(locations + ahead * op.points * 2, op.points * 2);
          prefetch(weights + ahead * op.points, op.points);
          prefetch(out + ahead * op.width, op.width);
        }
        if (!packs && row + 1 < op.queries * op.heads) {
          sampler.foresee({value + (h + 1) % op.heads * op.width, op.heads * op.width},
                          sampler.read_pairs(locations + (row + 1) * op.points * 2));
        }
        float* sums = row_for(out + row * op.width, op.width, spare);
        sampler.sample(packs ? packed : Head{value + h * op.width, op.heads * op.width},
                       sampler.read_pairs(locations + row * op.points * 2),
                       sampler.read_weights(weights + row * op.points), sums);
        write_row(sums, op.width, out + row * op.width);
      }
    }
  });
}

void run(const FusedDeformableAttention& op, Context& context) {
  const Index logits = op.heads * op.points, channels = op.heads * op.width;
  const Partition parts(context, op.items * op.queries, op.queries,
                        op.inputs + 3 * logits + channels, op.outputs,
                        3 * op.inputs * logits + channels * (op.points + op.outputs), false);
  context.parallel_for(parts.tasks(), [&](Index task, Scratch& scratch) {
    const Part part = parts[task];
    const Index item = part.first / op.queries, start = part.first % op.queries, rows = part.count;
    const Pointer query = op.query[item] + start * op.inputs, value = op.value[item];
    const Rows out{op.out[item] + start * op.outputs, op.outputs};
    Left x{floats(query), op.inputs};
    if (query.dtype != DType::kF32) {
      const Tile widened = take_tile(rows, op.inputs, scratch);
      for (Index r = 0; r < rows; ++r) load_row(query + r * op.inputs, op.inputs, widened[r]);
      x = widened;
    }
    Gemm gemm(scratch);
    auto project = [&](const Tensor& weight, const Tensor& bias, Index columns) {
      const Tile tile = take_tile(rows, columns + kLanes, scratch);
      const float* shift = load_row(bias[item], columns, scratch);
      gemm.multiply(
          x, {weight[item], columns}, rows, columns, op.inputs, tile, false, [&](const Strip& s) {
            activate_rows(s.values, s.rows, s.columns, shift + s.column, Activation::kNone);
          });
      return tile;
    };
    const Tile offsets = project(op.offset_weight, op.offset_bias, 2 * logits);
    const Tile scores = project(op.logit_weight, op.logit_bias, logits);

    const Sampler sampler(op, 0, op.depth, scratch);
    Points points(op, scratch);
    const bool is_sparse = !is_worth_packing(op, op.queries);
    // A head's padded row runs into the next head's, which is written later.
    const Tile samples = take_tile(rows, channels + kLanes, scratch);
    for (Index r = 0; r < rows; ++r) {
      points.set_references(op.references[item] + (start + r) * op.references_per_query());
      for (Index h = 0; h < op.heads; ++h) {
        if (is_sparse && h + 1 < op.heads) {
          sampler.foresee({value + (h + 1) * op.width, channels},
                          points.locations(offsets[r] + 2 * (h + 1) * op.points));
        }
        sampler.sample({value + h * op.width, channels},
                       points.locations(offsets[r] + 2 * h * op.points),
                       points.weights(scores[r] + h * op.points), samples[r] + h * op.width);
      }
      if (!op.has_projection) copy(pointer_to(samples[r]), channels, out[r]);
    }
    if (!op.has_projection) return;
    const float* shift = load_row(op.output_bias[item], op.outputs, scratch);
    gemm.expect_epilogue(out, {});
    gemm.multiply(samples, {op.output_weight[item], op.outputs}, rows, op.outputs, channels,
                  take_tile(rows, op.outputs, scratch), false, [&](const Strip& strip) {
                    finish_strip(strip, shift, Activation::kNone, {}, out, nullptr);
                  });
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
