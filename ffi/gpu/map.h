// Kernels that make a map with its channels last from one in either layout.
#pragma once

#include "ffi/common/map.h"
#include "ffi/gpu/elementwise.h"

namespace jaxops::gpu {

// `count` channels of a pixel.
template <class T>
JAXOPS_DEVICE Floats<kPerChunk<T>> read_channels(const InputMap& map, const T* first, int count) {
  if (!map.planar) return Chunk<T>::load(first, count).floats();
  Floats<kPerChunk<T>> x;
  JAXOPS_EACH(i, kPerChunk<T>) {
    x[i] = i < count ? widen<T>(bits_of(first[i * map.channel_stride()]), 0) : 0.0f;
  }
  return x;
}

// For a planar input, neighbouring pairs of lanes take neighbouring pixels. A warp then reads runs
// of each plane, and a pair writes a whole sector.
template <class Body>
struct MapBody {
  static constexpr int kBlocks = Body::kBlocks;
  Body body;
  Divisor pairs;  // Of chunks, in a pixel.
  Index channels;
  bool planar;

  template <class T>
  JAXOPS_DEVICE void at(Place p) const {
    if (planar) {
      p.channel += pairs.split(p.y) * 2 * kPerChunk<T>;
      p.count = remaining(channels, p.channel, kPerChunk<T>);
    }
    if (p.count > 0) body.template at<T>(p);
  }
};

// Calls `body.at<T>(place)` for each chunk of the result, where T is the type of `map`.
template <class Body>
void for_each_chunk(const Context& context, const InputMap& map, Extent extent, const Body& body) {
  const Index pair = 32 / byte_width(map.data.base.dtype), pairs = ceil_div(map.channels, pair);
  if (map.planar) extent = {extent.items, extent.rows * pairs, extent.columns, pair};
  for_each_chunk(context, map.data, extent, MapBody<Body>{body, pairs, map.channels, map.planar});
}

}  // namespace jaxops::gpu
