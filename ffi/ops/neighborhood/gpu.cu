// Neighbourhood attention and its gradients, GPU.
//
// What:   one pass (see gpu_pass.h) forward, and up to four backward. Points are sorted by tile
//         first, so that a block reads each key and value once for up to 16 of them.
// Tiling: every result has one writer, which sums in an order that the sort fixes. The corners'
//         gradients wait in the workspace until their pixel adds them up, and so do the scores'
//         gradients for the bias.
#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/sums.h"
#include "ffi/ops/neighborhood/gpu_pass.h"

namespace jaxops::gpu {
namespace {

void run_pass(const Context& context, const Neighborhood& op, const Queries& queries, Pass pass,
              const Tensor& statistics, const Tensor& result, const Tensor& deltas) {
  const int width = pass == Pass::kForward || pass == Pass::kValues ? op.value_width : op.width;
  const Index slices = pass == Pass::kStatistics || !result ? 1 : ceil_div(width, kSlice);
  const bool owns_keys = pass >= Pass::kKeys;
  auto tiles = [&](const NeighborAxis& axis) -> Index {
    return owns_keys ? key_tiles(axis) : axis.tiles();
  };
  const Index across = tiles(op.across), down = tiles(op.down), deep = tiles(op.deep);
  const PassPlan plan{op,    queries, statistics, result, deltas, pass,
                      width, slices,  op.heads,   across, down,   deep};
  with_factor(context, op.q, [&](auto element) {
    using Block = PassBlock<decltype(element)>;
    launch(context, NeighborhoodKernel<decltype(element)>{plan},
           op.items * deep * down * across * op.heads * slices, Block::kWarps * context.warp_size(),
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

// Sums a tile's deltas by their entry of the bias. A place's `y` is a tile, and its `x` a head.
struct BiasBody {
  static constexpr int kBlocks = 2;
  Neighborhood op;
  Tensor deltas, sums;

  template <class>
  JAXOPS_DEVICE void at(const Place& p) const {
    const Cuboid tile = op.queries_of(op.tile_at(static_cast<int>(p.y)));
    const Cuboid entries{{1 - op.deep.taps, op.deep.taps},
                         {1 - op.down.taps, op.down.taps},
                         {1 - op.across.taps, op.across.taps}};
    Voxel offsets[4];
    JAXOPS_EACH(i, 4) offsets[i] = entries.at(static_cast<int>(p.channel) + i);
    Floats<4> sum{};
    JAXOPS_ROLLED
    for (int index = 0; index < tile.size(); ++index) {
      const Voxel query = tile.at(index);
      const AxisTaps zs = op.deep.taps_of(query.z), ys = op.down.taps_of(query.y),
                     xs = op.across.taps_of(query.x);
      const float* window = item_of<float>(deltas, p.item) +
                            (op.query_pixel(query) * Index{op.heads} + p.x) * op.window();
      JAXOPS_EACH(i, 4) {
        const int z = query.z + offsets[i].z, y = query.y + offsets[i].y,
                  x = query.x + offsets[i].x;
        if (!(zs.at(z) && ys.at(y) && xs.at(x))) continue;
        sum[i] +=
            window[((z - zs.first) * op.down.taps + y - ys.first) * op.across.taps + x - xs.first];
      }
    }
    float* row = item_of<float>(sums, p.item * op.tiles() + p.y);
    Chunk<float>::of(sum).store(row + p.x * op.bias_size() + p.channel, p.count);
  }
};

void sum_bias(const Neighborhood& op, Context& context, const Tensor& deltas) {
  const Index width = Index{op.heads} * op.bias_size();
  const Tensor sums = context.take_rows(with_inner_axis(op.q, op.tiles(), 0), width, DType::kF32);
  for_each_chunk_of<float>(context, {op.items, op.tiles(), op.heads, op.bias_size()},
                           BiasBody{op, deltas, sums});
  sum_rows(context, sums, width, with_inner_axis(op.d_bias, op.tiles(), 0));
}

void attend(const Neighborhood& op, Context& context) {
  require_one_dtype("`q`, `k` and `v`", op.v, {op.q, op.k});
  const Queries queries = list_queries(context, op, 4);
  run_pass(context, op, queries, Pass::kForward, absent(op.q), op.out, absent(op.q));
  for_each_chunk_of<float>(context, {op.items, 1, op.points, Index{op.heads} * op.value_width},
                           PointBody{{}, PointBody::Job::kFillNan, op, queries, absent(op.q)});
}

void differentiate(const Neighborhood& op, Context& context) {
  require_one_dtype("`q`, `k`, `v` and `cotangent`", op.q ? op.q : op.v,
                    {op.k, op.v, op.cotangent});
  const Queries queries = list_queries(context, op, 1);
  const Index count =
      op.samples ? queries.count : Index{op.deep.fine} * op.down.fine * op.across.fine;
  const Tensor none = absent(op.q);
  const Index width = Index{op.heads} * op.width;
  const Tensor statistics = context.take_rows(op.q, 2 * count * op.heads, DType::kF32);
  run_pass(context, op, queries, Pass::kStatistics, statistics, none, none);
  if (op.d_k) run_pass(context, op, queries, Pass::kKeys, statistics, op.d_k, none);
  if (op.d_v) run_pass(context, op, queries, Pass::kValues, statistics, op.d_v, none);
  if (op.d_uv) {
    for_each_chunk_of<float>(context, {op.items, 1, op.points, 2},
                             PointBody{{}, PointBody::Job::kSlopes, op, queries, statistics});
  }
  if (!(op.d_q || op.d_bias)) return;
  const Tensor deltas =
      context.take_rows(op.q, op.d_bias ? count * op.heads * op.window() : 0, DType::kF32);
  const Tensor rows = op.samples ? context.take_rows(op.q, count * width, DType::kF32) : op.d_q;
  run_pass(context, op, queries, Pass::kQueries, statistics, rows, deltas);
  if (op.d_bias) sum_bias(op, context, deltas);
  if (!op.samples) return;
  for_each_chunk_of<float>(context, {op.items, op.down.fine, op.across.fine, width},
                           PointBody{{}, PointBody::Job::kSumCorners, op, queries, rows});
}

}  // namespace

void run(const NeighborhoodAttention& op, Context& context) { attend(op, context); }
void run(const NeighborhoodAttentionBackward& op, Context& context) { differentiate(op, context); }
void run(const NeighborhoodUpsample& op, Context& context) { attend(op, context); }
void run(const NeighborhoodSample& op, Context& context) { attend(op, context); }
void run(const NeighborhoodUpsampleBackward& op, Context& context) { differentiate(op, context); }
void run(const NeighborhoodSampleBackward& op, Context& context) { differentiate(op, context); }

}  // namespace jaxops::gpu
