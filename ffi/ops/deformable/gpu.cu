// Deformable attention, forward, GPU.
//
// What:   out[q,h,:] = sum over t of weights[q,h,t] times the sample at locations[q,h,t].
// Tiling: a thread takes 16 bytes of one head of one query, so neighbours read a corner's channels
//         as one run. In the fused op, a block first multiplies 64 queries by one head's columns of
//         the two projections, and keeps their locations and weights in shared memory. The joined
//         heads then pass through the workspace to the output projection.
#include "ffi/gpu/elementwise.h"
#include "ffi/ops/deformable/gpu.h"
#include "ffi/ops/dense/gpu.h"

namespace jaxops::gpu {
namespace {

// A place's `y` is a query, and its `x` a head.
struct SampleBody {
  static constexpr int kBlocks = 3;
  DeformableAttention op;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    const Index row = p.y * op.heads + p.x;
    sample(op, item_of<T>(op.value, p.item) + p.x * op.width + p.channel, p.count,
           PointRow(op, p.item, row))
        .store(item_of<T>(op.out, p.item) + row * op.width + p.channel, p.count);
  }
};

template <class T>
struct FusedSampleKernel {
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp, kBlocks = 4;
  static constexpr int kRows = kWarps * kSide, kDepth = 4 * kPerChunk<T>,
                       kPoints = kMostFusedPoints;
  using Queries = FactorTile<T, kRows, kDepth, true>;
  using Offsets = FactorTile<T, 2 * kPoints, kDepth, false>;
  using Logits = FactorTile<T, kPoints, kDepth, false>;
  static constexpr int kStageBytes = Queries::kBytes + Offsets::kBytes + Logits::kBytes;
  // A query's pairs and then its weights. The odd length keeps threads on their own banks.
  static constexpr int kRowFloats = 3 * kPoints + 1;
  static constexpr int kBytes =
      2 * kStageBytes > 4 * kRows* kRowFloats ? 2 * kStageBytes : 4 * kRows * kRowFloats;

  FusedDeformableAttention op;
  Tensor samples;
  Index sample_stride;
  Divisor heads, query_tiles, chunks;

  static JAXOPS_DEVICE float* points_of(int row) {
    return reinterpret_cast<float*>(shared_memory()) + row * kRowFloats;
  }

  template <int N>
  static JAXOPS_DEVICE void keep(const Sums<T> (&sums)[1][N], int first) {
    using Layout = typename Path<T>::Layout;
    JAXOPS_EACH(n, N) {
      JAXOPS_EACH(r, Layout::kRows) {
        float* row = points_of(warp() * kSide + Layout::row(r)) + first + n * kSide;
        JAXOPS_EACH(c, Layout::kColumns) row[Layout::column(c)] = sums[0][n].v[r][c];
      }
    }
  }

  JAXOPS_DEVICE void project(Index item, Index head, Index start, int rows) const {
    const int points = static_cast<int>(op.points);
    const Index columns = op.heads * points;
    const T* query = item_of<T>(op.query, item) + start * op.inputs;
    const T* offset_weight = item_of<T>(op.offset_weight, item) + 2 * head * points;
    const T* logit_weight = item_of<T>(op.logit_weight, item) + head * points;
    Sums<T> offset_sums[1][2 * kPoints / kSide] = {}, logit_sums[1][kPoints / kSide] = {};
    auto with_tiles = [](Index first, const auto& body) {
      char* bytes = shared_memory() + first / kDepth % 2 * kStageBytes;
      body(Queries{{bytes}}, Offsets{{bytes + Queries::kBytes}},
           Logits{{bytes + Queries::kBytes + Offsets::kBytes}});
    };
    JAXOPS_ROLLED
    for (Index next = 0; next < op.inputs + kDepth; next += kDepth) {
      wait_copies<0>();
      if (next > 0)
        with_tiles(next - kDepth, [](const auto&... tiles) { (round_own(tiles), ...); });
      sync_block();
      if (const int count = remaining(op.inputs, next, kDepth)) {
        with_tiles(next, [&](const Queries& x, const Offsets& offsets, const Logits& logits) {
          stage_matrix(x, kRows, rows, count, query + next, op.inputs);
          stage_matrix(offsets, kDepth, count, 2 * points, offset_weight + next * 2 * columns,
                       2 * columns);
          stage_matrix(logits, kDepth, count, points, logit_weight + next * columns, columns);
        });
      }
      commit_copies();
      if (next == 0) continue;
      with_tiles(next - kDepth,
                 [&](const Queries& x, const Offsets& offsets, const Logits& logits) {
                   multiply<T, kDepth>(offset_sums, x, warp() * kSide, offsets, 0);
                   multiply<T, kDepth>(logit_sums, x, warp() * kSide, logits, 0);
                 });
    }
    sync_block();
    keep(offset_sums, 0);
    keep(logit_sums, 2 * kPoints);
  }

  JAXOPS_DEVICE void place(Index item, Index head, Index query, float* pairs) const {
    const Pointer references = op.references[item] + query * op.references_per_query();
    const Pointer bias = op.offset_bias[item] + 2 * head * op.points;
    const bool is_box = op.coordinates == 4;
    JAXOPS_ROLLED
    for (int l = 0; l < op.depth; ++l) {
      const Level& level = op.levels[l];
      const Pointer reference = references + l * op.level_stride;
      JAXOPS_EACH(axis, 2) {
        const float origin = load_one(reference, axis, true);
        const float extent =
            is_box ? op.offset_scale * load_one(reference, 2 + axis, is_box) : 1.0f;
        const float step = extent / (is_box ? level.points : axis ? level.rows : level.columns);
        for (int t = level.first_point; t < level.first_point + level.points; ++t) {
          const int i = 2 * t + axis;
          pairs[i] = origin + (pairs[i] + load_one(bias, i, static_cast<bool>(bias))) * step;
        }
      }
    }
  }

  JAXOPS_DEVICE void weigh(Index item, Index head, float* logits) const {
    const Pointer bias = op.logit_bias[item] + head * op.points;
    const int points = static_cast<int>(op.points);
    float peak = -kInfinity, total = 0.0f;
    for (int t = 0; t < points; ++t) {
      peak = fmaxf(peak, logits[t] += load_one(bias, t, static_cast<bool>(bias)));
    }
    for (int t = 0; t < points; ++t) total += logits[t] = fast_exp2((logits[t] - peak) * kLog2E);
    for (int t = 0; t < points; ++t) logits[t] *= fast_reciprocal(total);
  }

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index head = heads.split(block), start = query_tiles.split(block) * kRows, item = block;
    const int rows = remaining(op.queries, start, kRows);
    project(item, head, start, rows);
    sync_block();
    if (thread() < rows) place(item, head, start + thread(), points_of(thread()));
    if (thread() >= kRows && thread() < kRows + rows) {
      weigh(item, head, points_of(thread() - kRows) + 2 * kPoints);
    }
    sync_block();
    const T* value = item_of<T>(op.value, item) + head * op.width;
    T* out = item_of<T>(samples, item) + start * sample_stride + head * op.width;
    JAXOPS_ROLLED
    for (Index i = thread(); i < rows * chunks.size(); i += kThreads) {
      Index row = i;
      const Index channel = chunks.split(row) * kPerChunk<T>;
      const int count = remaining(op.width, channel, kPerChunk<T>);
      const float* p = points_of(static_cast<int>(row));
      sample(op, value + channel, count, [&](int t) {
        return Point{p[2 * t], p[2 * t + 1], p[2 * kPoints + t]};
      }).store(out + row * sample_stride + channel, count);
    }
  }
};

}  // namespace

void run(const DeformableAttention& op, Context& context) {
  require_one_dtype("`value` and `out`", op.out, {op.value});
  for_each_chunk(context, op.out, {op.items, op.queries, op.heads, op.width}, SampleBody{op});
}

void run(const FusedDeformableAttention& op, Context& context) {
  require_one_dtype("`query`, `value`, the weights and `out`", op.out,
                    {op.query, op.value, op.offset_weight, op.logit_weight, op.output_weight});
  const Index channels = op.heads * op.width;
  const DType dtype = op.out.base.dtype;
  const Index stride = op.has_projection ? round_up(channels, 16 / byte_width(dtype)) : channels;
  const Tensor samples =
      op.has_projection ? context.take_rows(op.out, op.queries * stride, dtype) : op.out;
  with_factor(context, op.out, [&](auto element) {
    using Kernel = FusedSampleKernel<decltype(element)>;
    const Index tiles = ceil_div(op.queries, Kernel::kRows);
    const Index chunks = ceil_div(op.width, kPerChunk<decltype(element)>);
    launch(context, Kernel{op, samples, stride, op.heads, tiles, chunks},
           channels > 0 ? op.items * tiles * op.heads : 0, Kernel::kWarps * context.warp_size(),
           Kernel::kBytes);
  });
  if (!op.has_projection) return;
  auto by_query = [&](const Tensor& tensor, Index step) {
    return with_inner_axis(tensor, op.queries, step);
  };
  const Tensor none = by_query(absent(op.out), 0);
  const Epilogue epilogue{by_query(op.output_bias, 0), none, none, by_query(op.out, op.outputs),
                          Activation::kNone};
  run_layer<false>(context, {by_query(samples, stride), none, none, by_query(op.output_weight, 0),
                             epilogue, channels, op.outputs, 0.0f});
}

}  // namespace jaxops::gpu
