// The gradient of a sampled map: each tap adds to its pixel, and the sums must have a fixed order.
//
// The points are sorted by their *cell*, stably. That is the pixel at or before the point along
// each axis, moved onto the map. A pixel then reads the cells around it in order, and is written
// once.
//
// `Points` describes the sorted lists. Each list has its own `width` channels of every pixel.
//   term(item, list, point, pixel)   that point's Term for a pixel
#pragma once

#include "ffi/common/sampler.h"
#include "ffi/gpu/math.h"
#include "ffi/gpu/sort.h"

namespace jaxops::gpu {

struct Pixel {
  int x, y, z;
};

// A pixel gains `weight` times the row that starts `offset` elements into the item's terms.
struct Term {
  bool counts;
  float weight;
  Index offset;
};

// The coordinate of a cell along one axis.
JAXOPS_DEVICE int cell_of(const Interval<OneLane>& around, int size) {
  return around.first() < 0 ? 0 : around.first() < size ? around.first() : size - 1;
}

// out = before + the terms, for one map. Its pixels and their cells count from `first`.
struct Scatter {
  SortedLists sorted;
  Tensor terms, before, out;
  Index items, lists, width;
  int sizes[3], first;
  Interpolation mode;
};

// A team takes a chunk each of one list's channels of a pixel. `ways` teams, in one warp, share a
// pixel's points out, so that a small and crowded map still fills the chip.
template <class T, class Points>
struct ScatterKernel {
  static constexpr int kThreads = 256, kBlocks = 2, N = kPerChunk<T>;
  Points points;
  Scatter s;
  int across, ways;
  Divisor tiles, lists, columns, rows, layers;
  Index total;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index own = block * (kThreads / (across * ways)) + thread() / (across * ways);
    Index item = min(own, total - 1);
    const Index channel = (tiles.split(item) * across + (thread() & (across - 1))) * N;
    const Index list = lists.split(item);
    const int x = static_cast<int>(columns.split(item)), y = static_cast<int>(rows.split(item));
    const Pixel pixel{x, y, static_cast<int>(layers.split(item))};
    const int way = thread() / across & (ways - 1);
    const int count = own < total ? remaining(s.width, channel, N) : 0;
    const Entry* entries = s.sorted.entries(item, list);
    const int* starts = s.sorted.starts(item, list) + s.first;
    const T* terms = item_of<T>(s.terms, item) + channel;

    // A point's taps lie from one pixel before its cell to two after it, or fewer.
    const int taps = taps_of(s.mode);
    auto low = [&](int at) { return at > taps / 2 ? at - taps / 2 : 0; };
    auto end = [&](int at, int axis) { return remaining(s.sizes[axis], 0, at + 1 + taps / 4); };
    Floats<N> sum{};
    JAXOPS_ROLLED
    for (int z = low(pixel.z); z < end(pixel.z, 2) && count > 0; ++z) {
      JAXOPS_ROLLED
      for (int row = low(y); row < end(y, 1); ++row) {
        const int* cells = starts + (z * s.sizes[1] + row) * s.sizes[0];
        const int last = cells[end(x, 0)];  // Neighbouring cells' points follow one another.
        JAXOPS_ROLLED
        for (int i = cells[low(x)] + way; i < last; i += ways) {
          const Term term = points.term(item, list, entries[i].value, pixel);
          if (!term.counts) continue;
          const auto values = Chunk<T>::load(terms + term.offset, count).floats();
          JAXOPS_EACH(c, N) sum[c] += term.weight * values[c];
        }
      }
    }
    for (int bit = across; bit < across * ways; bit *= 2) {
      JAXOPS_EACH(c, N) sum[c] += shuffle(sum[c], lane() ^ bit);
    }
    if (way != 0) return;
    const Index number = s.first + (pixel.z * s.sizes[1] + y) * s.sizes[0] + x;
    const Index offset = (number * s.lists + list) * s.width + channel;
    add(sum, s.before[item] + offset, count);
    store(s.out[item] + offset, count, sum);
  }
};

// Each list has about `count` points on this map.
template <class Points>
void scatter(const Context& context, const Scatter& s, const Points& points, Index count) {
  with_element(s.terms, [&](auto element) {
    using Kernel = ScatterKernel<decltype(element), Points>;
    const Index chunks = ceil_div(s.width, Kernel::N);
    const Index pixels = Index{s.sizes[0]} * s.sizes[1] * s.sizes[2];
    const int across = power_of_two_from(chunks, context.warp_size());
    const Index tiles = ceil_div(chunks, across), total = s.items * pixels * s.lists * tiles;
    // About 16 points for each way, if they are spread evenly.
    const int ways = power_of_two_from(count / (4 * max(pixels, 1)), context.warp_size() / across);
    launch(
        context,
        Kernel{points, s, across, ways, tiles, s.lists, s.sizes[0], s.sizes[1], s.sizes[2], total},
        ceil_div(total, Kernel::kThreads / (across * ways)), Kernel::kThreads);
  });
}

}  // namespace jaxops::gpu
