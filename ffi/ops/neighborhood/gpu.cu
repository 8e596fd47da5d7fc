// Neighbourhood attention and its gradients, GPU.
//
// What:   one pass (see gpu_pass.h) forward, and up to four backward. Points are sorted by tile
//         first, so that a block reads each key and value once for up to 16 of them.
// Tiling: every result has one writer, which sums in an order that the sort fixes. The corners'
//         gradients wait in the workspace until their pixel adds them up.
#include "ffi/gpu/elementwise.h"
#include "ffi/ops/neighborhood/gpu_pass.h"

namespace jaxops::gpu {
namespace {

void run_pass(const Context& context, const Neighborhood& op, const Queries& queries, Pass pass,
              const Tensor& statistics, const Tensor& result) {
  const int width = pass == Pass::kForward || pass == Pass::kValues ? op.value_width : op.width;
  const Index slices = pass == Pass::kStatistics ? 1 : ceil_div(width, kSlice);
  const bool owns_keys = pass >= Pass::kKeys;
  const Index across = owns_keys ? ceil_div(op.across.coarse, kKeySide) : op.across.tiles();
  const Index down = owns_keys ? ceil_div(op.down.coarse, kKeySide) : op.down.tiles();
  const PassPlan plan{op, queries, statistics, result, pass, width, slices, op.heads, across, down};
  with_factor(context, op.q, [&](auto element) {
    using Block = PassBlock<decltype(element)>;
    launch(context, NeighborhoodKernel<decltype(element)>{plan},
           op.items * down * across * op.heads * slices, Block::kWarps * context.warp_size(),
           Block::kBytes);
  });
}

// What a thread does by itself for the points: one of three things, on four channels.
struct PointBody : Streaming {
  enum class Job { kFillNan, kSumCorners, kSlopes } job;
  Neighborhood op;
  Queries queries;
  Tensor source;

  template <class>
  JAXOPS_DEVICE void at(const Place& p) const {
    Floats<4> x{};
    if (job == Job::kFillNan) {
      if (!read_point(op, p.item, p.x).is_nan) return;
      JAXOPS_EACH(i, 4) x[i] = bit_cast<float>(0x7fc00000u);
      return store(op.out[p.item] + (p.x * op.heads * op.value_width + p.channel), p.count, x);
    }
    if (job == Job::kSlopes) {
      const Corners point = read_point(op, p.item, p.x);
      const float* statistics = item_of<float>(source, p.item) + 8 * p.x * op.heads;
      JAXOPS_ROLLED
      for (int c = 0; c < 4 && !point.is_nan; ++c) {
        float mean = 0.0f;
        for (int head = 0; head < op.heads; ++head)
          mean += statistics[2 * (c * op.heads + head) + 1];
        x[0] += point.by_u(c) * mean;
        x[1] += point.by_v(c) * mean;
      }
      return store(op.d_uv[p.item] + 2 * p.x, 2, x);
    }
    const int y = static_cast<int>(p.y), column = static_cast<int>(p.x);
    const int key = queries.key_of(op, y, column),
              *starts = queries.starts(p.item) + op.tile_of(y, column);
    const Entry* entries = queries.entries(p.item) + starts[0];
    const int count = starts[1] - starts[0];
    const Index width = Index{op.heads} * op.width;
    JAXOPS_ROLLED
    for (int i = first_from(entries, count, key); i < count && entries[i].key == key; ++i) {
      add(x, source[p.item] + (entries[i].value * width + p.channel), p.count);
    }
    store(op.d_q[p.item] + ((p.y * op.across.fine + p.x) * width + p.channel), p.count, x);
  }
};

void attend(const Neighborhood& op, Context& context) {
  require_one_dtype("`q`, `k` and `v`", op.v, {op.q, op.k});
  const Queries queries = list_queries(context, op, 4);
  run_pass(context, op, queries, Pass::kForward, absent(op.q), op.out);
  for_each_chunk_of<float>(context, {op.items, 1, op.points, Index{op.heads} * op.value_width},
                           PointBody{{}, PointBody::Job::kFillNan, op, queries, absent(op.q)});
}

void differentiate(const Neighborhood& op, Context& context) {
  require_one_dtype("`q`, `k`, `v` and `cotangent`", op.q ? op.q : op.v,
                    {op.k, op.v, op.cotangent});
  const Queries queries = list_queries(context, op, 1);
  const Index count = op.samples ? queries.count : Index{op.down.fine} * op.across.fine;
  const Index width = Index{op.heads} * op.width;
  const Tensor statistics = context.take_rows(op.q, 2 * count * op.heads, DType::kF32);
  run_pass(context, op, queries, Pass::kStatistics, statistics, absent(op.q));
  if (op.d_k) run_pass(context, op, queries, Pass::kKeys, statistics, op.d_k);
  if (op.d_v) run_pass(context, op, queries, Pass::kValues, statistics, op.d_v);
  if (op.d_uv) {
    for_each_chunk_of<float>(context, {op.items, 1, op.points, 2},
                             PointBody{{}, PointBody::Job::kSlopes, op, queries, statistics});
  }
  if (!op.d_q) return;
  const Tensor rows = op.samples ? context.take_rows(op.q, count * width, DType::kF32) : op.d_q;
  run_pass(context, op, queries, Pass::kQueries, statistics, rows);
  if (!op.samples) return;
  for_each_chunk_of<float>(context, {op.items, op.down.fine, op.across.fine, width},
                           PointBody{{}, PointBody::Job::kSumCorners, op, queries, rows});
}

}  // namespace

void run(const NeighborhoodUpsample& op, Context& context) { attend(op, context); }
void run(const NeighborhoodSample& op, Context& context) { attend(op, context); }
void run(const NeighborhoodUpsampleBackward& op, Context& context) { differentiate(op, context); }
void run(const NeighborhoodSampleBackward& op, Context& context) { differentiate(op, context); }

}  // namespace jaxops::gpu
