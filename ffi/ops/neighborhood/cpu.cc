// Neighbourhood attention, forward, CPU.
//
// What:   two small products for each head of a tile: its scores, and its weights times the values.
//         Points are first sorted by the tile of their top left corner. Their four corners' weights
//         are merged before the second product.
// Tiling: a task is one head of one tile, so each result has one writer.
#include "ffi/ops/neighborhood/cpu_tile.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// Writes the values' mixture for column j of the weights to row `target(j)` of the result.
template <class Target>
void write_mixtures(const Neighborhood& op, const TileAttention& tile, Index item, Index head,
                    Index count, const Target& target, Tile sums) {
  const Index width = op.value_width;
  const Pointer out = op.out[item] + head * width;
  multiply<Form::kByColumns>({tile.p.data, tile.p.stride, count, tile.keys, tile.v, sums}, width);
  for (Index j = 0; j < count; ++j) write_row(sums[j], width, out + target(j) * op.heads * width);
}

// Calls `body(item, head, tile, its queries, scratch)`.
template <class Body>
void for_each_tile(const Neighborhood& op, Context& context, const Body& body) {
  const Index tiles = op.tiles();
  context.parallel_for(op.items * tiles * op.heads, [&](Index task, Scratch& scratch) {
    const int tile = static_cast<int>(task / op.heads % tiles);
    const Cuboid queries = op.queries_of(op.tile_at(tile));
    if (queries.size() > 0) body(task / op.heads / tiles, task % op.heads, tile, queries, scratch);
  });
}

void attend_everywhere(const Neighborhood& op, Context& context) {
  const TapTable table(op, context);
  for_each_tile(op, context, [&](Index item, Index head, int, Cuboid cuboid, Scratch& scratch) {
    const TileAttention tile(op, table, item, head, cuboid, scratch);
    const TileQueries queries(op, cuboid);
    const Tile sums = take_tile(kQueries, op.value_width, scratch);
    for (int first = 0; first < queries.count; first += kQueries) {
      const Index count = min(kQueries, queries.count - first);
      const Query* own = queries.all + first;
      float inverses[kQueries];
      for (int j = 0; j < kQueries; ++j) prefetch(tile.query(own[kQueries + j]), op.width);
      tile.weigh(own, count, inverses);
      tile.scale(inverses, count);
      write_mixtures(
          op, tile, item, head, count, [&](Index j) { return Index{own[j].pixel}; }, sums);
    }
  });
}

}  // namespace

void run(const NeighborhoodAttention& op, Context& context) { attend_everywhere(op, context); }
void run(const NeighborhoodUpsample& op, Context& context) { attend_everywhere(op, context); }

void run(const NeighborhoodSample& op, Context& context) {
  const TapTable table(op, context);
  const SortedCorners sorted(op, 1, context);
  for_each_tile(
      op, context, [&](Index item, Index head, int index, Cuboid cuboid, Scratch& scratch) {
        const int total = sorted.count(item, index), *corners = sorted.begin(item, index);
        if (total == 0) return;
        Query queries[kQueries];
        float shares[kQueries], inverses[kQueries];
        auto locate = [&](int first) {
          for (int lane = 0; lane < kLanes; ++lane) {
            const Corners point = read_point(op, item, corners[min(first + lane, total - 1)] / 4);
            for (int c = 0; c < 4; ++c) {
              const Query query = queries[c * kLanes + lane] = corner_of(op, point, c);
              shares[c * kLanes + lane] = point.weight(c);
              const Index row = Index{query.pixel} * op.heads + head;
              prefetch(op.q[item] + row * op.width, op.width);
            }
          }
        };
        locate(0);  // The queries arrive while the span is copied.
        ++cuboid.ys.end, ++cuboid.xs.end;
        const TileAttention tile(op, table, item, head, cuboid, scratch);
        const Tile sums = take_tile(kLanes, op.value_width, scratch);
        for (int first = 0; first < total; first += kLanes) {
          tile.weigh(queries, kQueries, inverses);
          Vec factors[4];
          JAXOPS_EACH(c, 4) factors[c] = load(shares + c * kLanes) * load(inverses + c * kLanes);
          for (Index key = 0; key < tile.keys; ++key) {
            Vec merged{};
            JAXOPS_EACH(c, 4) merged += load(tile.p[key] + c * kLanes) * factors[c];
            store(tile.p[key], merged);
          }
          if (first + kLanes < total) locate(first + kLanes);
          auto target = [&](Index j) { return Index{corners[first + j] / 4}; };
          write_mixtures(op, tile, item, head, min(kLanes, total - first), target, sums);
        }
      });

  const Index width = Index{op.heads} * op.value_width;
  context.parallel_for(op.items, [&](Index item, Scratch& scratch) {
    const int count = sorted.count(item, op.tiles()), *corners = sorted.begin(item, op.tiles());
    float* row = scratch.take(padded(width));
    for (Index i = 0; count && i < width; i += kLanes) store(row + i, splat(__builtin_nanf("")));
    for (int i = 0; i < count; ++i) write_row(row, width, op.out[item] + corners[i] / 4 * width);
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
