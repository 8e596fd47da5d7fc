// The gradients of deformable attention, GPU.
//
// What:   with e = <cotangent, corner>, d_weights = sum of share * e, d_locations follows from the
//         differences of e, and each corner's d_value gains weight * share * cotangent.
// Tiling: a team of threads takes each point's own gradients. Only d_value has collisions. For the
//         same bits every time, it comes from scatter.h, with a list for each head. The opt-in
//         adds to f32 sums with atomics instead.
#include <stdexcept>

#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/rows.h"
#include "ffi/gpu/scatter.h"
#include "ffi/ops/deformable/gpu.h"

namespace jaxops::gpu {
namespace {

using Op = DeformableAttentionBackward;
constexpr int kBlockThreads = 256;

JAXOPS_DEVICE int level_of(const Op& op, int point) {
  int l = 0;
  while (point >= op.levels[l].first_point + op.levels[l].points) ++l;
  return l;
}

template <class T>
struct PointKernel {
  static constexpr int kThreads = kBlockThreads, kBlocks = 2, N = kPerChunk<T>;
  Op op;
  Tensor sums;  // For atomics, or absent.
  Team team;
  Divisor points, heads, queries;
  Index total;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index own = block * (kThreads / team.size) + thread() / team.size;
    Index item = min(own, total - 1);
    const int t = static_cast<int>(points.split(item));
    const Index head = heads.split(item), row = queries.split(item) * op.heads + head;
    const Level& level = op.levels[level_of(op, t)];
    const Point point = PointRow(op, item, row)(t);
    const Cell cell(level, op.is_discrete, point.x, point.y);
    const T* value = item_of<T>(op.value, item) + head * op.width;
    const T* cotangent = item_of<T>(op.cotangent, item) + row * op.width;
    const Index stride = op.heads * op.width;

    float e[4] = {};
    JAXOPS_ROLLED
    for (Index channel = team.rank() * N; channel < op.width && own < total;
         channel += team.size * N) {
      const int count = remaining(op.width, channel, N);
      Chunk<T> corners[4];
      cell.read(level, value + channel, stride, count, corners);
      const auto g = Chunk<T>::load(cotangent + channel, count).floats();
      JAXOPS_EACH(k, 4) {
        const auto x = corners[k].floats();
        JAXOPS_EACH(i, N) e[k] += g[i] * x[i];
      }
      if (!sums) continue;
      float* first = item_of<float>(sums, item) + head * op.width + channel;
      JAXOPS_EACH(k, 4) {
        if (!cell.has(k)) continue;
        float* to = first + cell.pixel(level, k) * stride;
        JAXOPS_EACH(i, N) {
          if (i < count) atomic_add(to + i, point.weight * cell.share(k) * g[i]);
        }
      }
    }
    float d_weight = 0.0f;
    JAXOPS_EACH(k, 4) {
      e[k] = cell.has(k) ? e[k] : 0.0f;
      d_weight += cell.share(k) * e[k];
    }
    d_weight = team.sum(d_weight);
    const float dx = team.sum(cell.y.weight(0) * (e[1] - e[0]) + cell.y.weight(1) * (e[3] - e[2]));
    const float dy = team.sum(cell.x.weight(0) * (e[2] - e[0]) + cell.x.weight(1) * (e[3] - e[1]));
    if (team.rank() != 0 || own >= total) return;
    const Index index = row * op.points + t;
    if (op.d_weights) store(op.d_weights[item] + index, 1, Floats<2>{{d_weight, 0.0f}});
    if (!op.d_locations) return;
    const Floats<2> slopes{{point.weight * level.columns * dx, point.weight * level.rows * dy}};
    store(op.d_locations[item] + 2 * index, 2,
          cell.corners && !op.is_discrete ? slopes : Floats<2>{});
  }
};

// Entry `i` of a head's list is point `i % points` of query `i / points`.
struct HeadPoints {
  Op op;
  Divisor points;

  // Its cell, among those of all levels. A point with no corner has the cell after the last.
  JAXOPS_DEVICE int operator()(Index item, Index head, int i) const {
    Index query = i;
    const int t = static_cast<int>(points.split(query));
    const Level& level = op.levels[level_of(op, t)];
    const Point point = PointRow(op, item, query * op.heads + head)(t);
    const Cell cell(level, op.is_discrete, point.x, point.y);
    if (!cell.corners) return static_cast<int>(op.pixels);
    return level.first_pixel + cell_of(cell.y, level.rows) * level.columns +
           cell_of(cell.x, level.columns);
  }
};

struct LevelPoints : HeadPoints {
  Level level;

  JAXOPS_DEVICE Term term(Index item, Index head, int i, Pixel pixel) const {
    Index query = i;
    const int t = static_cast<int>(points.split(query));
    const Index row = query * op.heads + head;
    const Point point = PointRow(op, item, row)(t);
    const Cell cell(level, op.is_discrete, point.x, point.y);
    const unsigned right = pixel.x - cell.x.first(), below = pixel.y - cell.y.first();
    const int k = static_cast<int>(2 * below + right) & 3;
    return {(right | below) < 2 && cell.has(k), point.weight * cell.share(k), row * op.width};
  }
};

void by_sorting(Context& context, const Op& op) {
  if (op.queries * op.points > kMostEntries) {
    throw std::invalid_argument("on a GPU, a head may have at most 2^30 points over all queries");
  }
  const HeadPoints points{op, op.points};
  const SortedLists sorted(context, op.value, op.items, op.heads,
                           static_cast<int>(op.queries * op.points), static_cast<int>(op.pixels),
                           1);
  sorted.sort(context, points);
  for (int l = 0; l < op.depth; ++l) {
    const Level& level = op.levels[l];
    scatter(context,
            {sorted,
             op.cotangent,
             absent(op.value),
             op.d_value,
             op.items,
             op.heads,
             op.width,
             {level.columns, level.rows, 1},
             level.first_pixel,
             Interpolation::kLinear},
            LevelPoints{points, level}, op.queries * level.points);
  }
}

}  // namespace

void run(const DeformableAttentionBackward& op, Context& context) {
  require_one_dtype("`value`, its gradient and `cotangent`", op.value, {op.d_value, op.cotangent});
  const Index size = op.pixels * op.heads * op.width;
  Tensor sums = absent(op.value);
  if (op.d_value && op.is_deterministic) by_sorting(context, op);
  if (op.d_value && !op.is_deterministic) {
    sums = context.take_rows(op.value, size, DType::kF32);
    context.zero({sums.base.bytes, context.spare() - sums.base.bytes});
  }
  if (!(sums || op.d_locations || op.d_weights)) return;
  with_element(op.value, [&](auto element) {
    using Kernel = PointKernel<decltype(element)>;
    const Team team{power_of_two_from(ceil_div(op.width, Kernel::N), context.warp_size())};
    const Index total = op.items * op.queries * op.heads * op.points;
    launch(context, Kernel{op, sums, team, op.points, op.heads, op.queries, total},
           ceil_div(total, kBlockThreads / team.size), kBlockThreads);
  });
  if (sums) copy_rows(context, sums, op.d_value, op.items, size);
}

}  // namespace jaxops::gpu
