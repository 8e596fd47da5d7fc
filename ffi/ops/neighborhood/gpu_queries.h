// The queries of the tiles, in one list: all fine pixels, or the points' corners, sorted.
#pragma once

#include <stdexcept>

#include "ffi/gpu/index.h"
#include "ffi/gpu/math.h"
#include "ffi/gpu/sort.h"
#include "ffi/ops/neighborhood/op.h"

namespace jaxops::gpu {

JAXOPS_DEVICE Corners read_point(const Neighborhood& op, Index item, Index index) {
  const Pointer uv = op.uv[item] + 2 * index;
  return op.point_at(load_one(uv, 0, true), load_one(uv, 1, true));
}

struct Query {
  int pixel;   // Or -1 for none.
  int number;  // `4 * point + corner`, or else the pixel.
  Voxel at;
  float weight;
};

// A key of the sort is `tile * area + pixel of the tile`. NaN points have the one after the last.
// The forward pass sorts whole points, by their first corner. The backward pass sorts corners.
struct Queries {
  SortedLists sorted;  // One for each item, with a bin for each tile.
  int count;           // Of the entries.
  int area, per_entry;

  JAXOPS_DEVICE Entry* entries(Index item) const { return sorted.entries(item, 0); }
  JAXOPS_DEVICE int* starts(Index item) const { return sorted.starts(item, 0); }
  JAXOPS_DEVICE int key_of(const Neighborhood& op, int y, int x) const {
    return op.tile_of(y, x) * area + y % op.down.tile * op.across.tile + x % op.across.tile;
  }

  // Where the queries of a tile start.
  JAXOPS_DEVICE int start(const Neighborhood& op, Index item, int tile) const {
    return op.samples ? starts(item)[tile] * per_entry : tile * area;
  }

  JAXOPS_DEVICE Query at(const Neighborhood& op, Index item, int index) const {
    if (!op.samples) {
      const Cuboid tile = op.queries_of(op.tile_at(index / area));
      if (index % area >= tile.size()) return {-1, -1, {}, 0.0f};
      const Voxel voxel = tile.at(index % area);
      const int pixel = op.query_pixel(voxel);
      return {pixel, pixel, voxel, 1.0f};
    }
    const int number = per_entry == 4 ? 4 * entries(item)[index / 4].value + index % 4
                                      : entries(item)[index].value;
    const Corners point = read_point(op, item, number / 4);
    const int y = point.down.pixel(number / 2 % 2), x = point.across.pixel(number % 2);
    return {y * op.across.fine + x, number, {0, y, x}, point.weight(number % 4)};
  }
};

struct CornerKey {
  Neighborhood op;
  Queries queries;

  JAXOPS_DEVICE int operator()(Index item, Index, int i) const {
    const int number = i * queries.per_entry;
    const Corners point = read_point(op, item, number / 4);
    const int y = point.down.pixel(number / 2 % 2), x = point.across.pixel(number % 2);
    return point.is_nan ? op.tiles() * queries.area : queries.key_of(op, y, x);
  }
};

inline Queries list_queries(Context& context, const Neighborhood& op, int per_entry) {
  Queries queries{
      {}, 4 / per_entry * op.points, op.deep.tile * op.down.tile * op.across.tile, per_entry};
  if (Index{op.tiles()} * queries.area > kMostEntries) {
    throw std::invalid_argument("the map is too large for a GPU");
  }
  if (!op.samples) return queries;
  queries.sorted = SortedLists(context, op.q, op.items, 1, queries.count, op.tiles(), queries.area);
  queries.sorted.sort(context, CornerKey{op, queries});
  return queries;
}

}  // namespace jaxops::gpu
