// The gradients of deformable attention, GPU.
//
// What:   with e = <cotangent, corner>, d_weights = sum of share * e, d_locations follows from the
//         differences of e, and each corner's d_value gains weight * share * cotangent.
// Tiling: a team of threads takes each point's own gradients. Only d_value has collisions. For the
//         same bits every time, each head's points are sorted by their cell, stably; a pixel then
//         reads the four cells around it, in order, and is written once. The opt-in
//         adds to f32 sums with atomics instead.
#include <stdexcept>

#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/rows.h"
#include "ffi/gpu/sort.h"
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
    const float dx = team.sum((1.0f - cell.down) * (e[1] - e[0]) + cell.down * (e[3] - e[2]));
    const float dy = team.sum((1.0f - cell.across) * (e[2] - e[0]) + cell.across * (e[3] - e[1]));
    if (team.rank() != 0 || own >= total) return;
    const Index index = row * op.points + t;
    if (op.d_weights) store(op.d_weights[item] + index, 1, Floats<2>{{d_weight, 0.0f}});
    if (!op.d_locations) return;
    const Floats<2> slopes{{point.weight * level.columns * dx, point.weight * level.rows * dy}};
    store(op.d_locations[item] + 2 * index, 2,
          cell.corners && !op.is_discrete ? slopes : Floats<2>{});
  }
};

// A point's top left corner may lie one pixel outside its level.
JAXOPS_INLINE int cell_count(const Level& level) { return (level.rows + 1) * (level.columns + 1); }

// The cells of all levels are numbered in turn. A point that lies in none has the number after
// them.
struct CellKey {
  Op op;
  int first_cells[kMostLevels + 1];
  Divisor points;

  // Entry `i` is point `i % points` of query `i / points`.
  JAXOPS_DEVICE int operator()(Index item, Index head, int i) const {
    Index query = i;
    const int t = static_cast<int>(points.split(query)), l = level_of(op, t);
    const Level& level = op.levels[l];
    const Point point = PointRow(op, item, query * op.heads + head)(t);
    const Cell cell(level, op.is_discrete, point.x, point.y);
    if (!cell.corners) return first_cells[op.depth];
    return first_cells[l] + (cell.top + 1) * (level.columns + 1) + cell.left + 1;
  }
};

// For one level. A team takes a chunk each of one head of a pixel. `ways` teams, in one warp, share
// a pixel's points out, so that a crowded level still fills the chip.
template <class T>
struct PixelKernel {
  static constexpr int kThreads = kBlockThreads, kBlocks = 2, N = kPerChunk<T>;
  Op op;
  SortedLists sorted;
  int l, first_cell, across, ways;
  Divisor tiles, heads, columns, rows, points;
  Index total;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Level& level = op.levels[l];
    const Index own = block * (kThreads / (across * ways)) + thread() / (across * ways);
    Index item = min(own, total - 1);
    const Index channel = (tiles.split(item) * across + (thread() & (across - 1))) * N;
    const Index head = heads.split(item), x = columns.split(item), y = rows.split(item);
    const int way = thread() / across & (ways - 1);
    const int count = own < total ? remaining(op.width, channel, N) : 0;
    const Entry* entries = sorted.entries(item, head);
    const int* starts = sorted.starts(item, head) + first_cell + y * (level.columns + 1) + x;
    const PointRow first(op, item, head);
    const T* cotangent = item_of<T>(op.cotangent, item) + head * op.width + channel;

    Floats<N> sum{};
    JAXOPS_EACH(below, 2) {
      // Two neighbouring cells' points follow one another.
      const int* pair = starts + below * (level.columns + 1);
      const int middle = pair[1], end = count > 0 ? pair[2] : 0;
      for (int i = pair[0] + way; i < end; i += ways) {
        Index query = entries[i].value;
        const int t = static_cast<int>(points.split(query));
        const auto g = Chunk<T>::load(cotangent + query * op.heads * op.width, count);
        const Point point = first.after(query * op.heads * op.points)(t);
        const Cell cell(level, op.is_discrete, point.x, point.y);
        const int k = 2 * (1 - below) + (i < middle);
        const auto terms = g.floats();
        if (!cell.has(k)) continue;
        JAXOPS_EACH(c, N) sum[c] += point.weight * cell.share(k) * terms[c];
      }
    }
    for (int bit = across; bit < across * ways; bit *= 2) {
      JAXOPS_EACH(c, N) sum[c] += shuffle(sum[c], lane() ^ bit);
    }
    if (way != 0) return;
    const Index pixel = level.first_pixel + y * level.columns + x;
    Chunk<T>::of(sum).store(
        item_of<T>(op.d_value, item) + (pixel * op.heads + head) * op.width + channel, count);
  }
};

void by_sorting(Context& context, const Op& op) {
  if (op.queries * op.points > kMostEntries) {
    throw std::invalid_argument("on a GPU, a head may have at most 2^30 points over all queries");
  }
  CellKey key{op, {}, op.points};
  int* cells = key.first_cells;
  for (int l = 0; l < op.depth; ++l) cells[l + 1] = cells[l] + cell_count(op.levels[l]);
  const SortedLists sorted(context, op.value, op.items, op.heads,
                           static_cast<int>(op.queries * op.points), cells[op.depth], 1);
  sorted.sort(context, key);
  with_element(op.d_value, [&](auto element) {
    using Kernel = PixelKernel<decltype(element)>;
    const Index chunks = ceil_div(op.width, Kernel::N);
    const int across = power_of_two_from(chunks, context.warp_size());
    const Index tiles = ceil_div(chunks, across);
    for (int l = 0; l < op.depth; ++l) {
      const Level& level = op.levels[l];
      const Index pixels = level.rows * level.columns, total = op.items * pixels * op.heads * tiles;
      // About 16 points for each way, if they are spread evenly.
      const int ways =
          power_of_two_from(op.queries * level.points / (4 * pixels), context.warp_size() / across);
      launch(context,
             Kernel{op, sorted, l, cells[l], across, ways, tiles, op.heads, level.columns,
                    level.rows, op.points, total},
             ceil_div(total, kBlockThreads / (across * ways)), kBlockThreads);
    }
  });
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
