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
  int y, x;
  float weight;
};

// A key of the sort is `tile * area + pixel of the tile`. NaN points have the one after the last.
// The forward pass sorts whole points, by their first corner. The backward pass sorts corners.
struct Queries {
  Tensor sorted;  // For each item: the entries, as many spare ones, and where each tile's start.
  int count;      // Of the entries.
  int area, per_entry;

  JAXOPS_DEVICE Entry* entries(Index item) const {
    return reinterpret_cast<Entry*>(item_of<int>(sorted, item));
  }
  JAXOPS_DEVICE int* starts(Index item) const {
    return item_of<int>(sorted, item) + 4 * Index{count};
  }
  JAXOPS_DEVICE int key_of(const Neighborhood& op, int y, int x) const {
    return op.tile_of(y, x) * area + y % op.down.tile * op.across.tile + x % op.across.tile;
  }

  // Where the queries of a tile start.
  JAXOPS_DEVICE int start(const Neighborhood& op, Index item, int tile) const {
    return op.samples ? starts(item)[tile] * per_entry : tile * area;
  }

  JAXOPS_DEVICE Query at(const Neighborhood& op, Index item, int index) const {
    if (!op.samples) {
      const int tile = index / area, within = index % area, across = op.across.tiles();
      const int y = tile / across * op.down.tile + within / op.across.tile;
      const int x = tile % across * op.across.tile + within % op.across.tile;
      const int pixel = y < op.down.fine && x < op.across.fine ? y * op.across.fine + x : -1;
      return {pixel, pixel, y, x, 1.0f};
    }
    const int number = per_entry == 4 ? 4 * entries(item)[index / 4].value + index % 4
                                      : entries(item)[index].value;
    const Corners point = read_point(op, item, number / 4);
    const int y = point.down.pixel(number / 2 % 2), x = point.across.pixel(number % 2);
    return {y * op.across.fine + x, number, y, x, point.weight(number % 4)};
  }
};

struct CornerSortKernel {
  static constexpr int kThreads = kSortThreads, kBlocks = 1;
  Neighborhood op;
  Queries queries;

  JAXOPS_DEVICE void operator()(Index item) const {
    Entry* entries = queries.entries(item);
    const int count = queries.count, tiles = op.tiles(), beyond = tiles * queries.area;
    stable_sort(entries, entries + count, count, beyond, [&](int i) {
      const int number = i * queries.per_entry;
      const Corners point = read_point(op, item, number / 4);
      const int y = point.down.pixel(number / 2 % 2), x = point.across.pixel(number % 2);
      return Entry{point.is_nan ? beyond : queries.key_of(op, y, x), i};
    });
    for (int tile = thread(); tile <= tiles; tile += kThreads) {
      queries.starts(item)[tile] = first_from(entries, count, tile * queries.area);
    }
  }
};

inline Queries list_queries(Context& context, const Neighborhood& op, int per_entry) {
  Queries queries{absent(op.q), 4 / per_entry * op.points, op.down.tile * op.across.tile,
                  per_entry};
  if (Index{op.tiles()} * queries.area > kMostEntries) {
    throw std::invalid_argument("the fine map is too large for a GPU");
  }
  if (!op.samples) return queries;
  queries.sorted = context.take_rows(op.q, 4 * Index{queries.count} + op.tiles() + 1, DType::kF32);
  launch(context, CornerSortKernel{op, queries}, op.items, kSortThreads, sort_bytes(context));
  return queries;
}

}  // namespace jaxops::gpu
