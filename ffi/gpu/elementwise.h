// Kernels in which a thread makes one chunk of the result, with no help from the others.
#pragma once

#include "ffi/gpu/index.h"
#include "ffi/gpu/launch.h"

namespace jaxops::gpu {

struct Extent {
  Index items, rows, columns, channels;
};

// A chunk's first element, and how many it has.
struct Place {
  Index item, y, x, channel;
  int count;
};

template <class T, class Body>
struct ChunkKernel {
  static constexpr int kThreads = 256, kBlocks = Body::kBlocks;
  Body body;
  Divisor rows, columns, chunks;
  Index total, channels;

  JAXOPS_DEVICE void operator()(Index block) const {
    Index index = block * kThreads + thread();
    if (index >= total) return;
    const Index channel = chunks.split(index) * kPerChunk<T>;
    const Index x = columns.split(index), y = rows.split(index);
    body.template at<T>({index, y, x, channel, remaining(channels, channel, kPerChunk<T>)});
  }
};

// A body with little arithmetic. Many threads at a time keep enough loads in flight.
struct Streaming {
  static constexpr int kBlocks = 4;
};

// Calls `body.at<T>(place)` for each chunk of `extent`.
template <class T, class Body>
void for_each_chunk_of(const Context& context, Extent extent, const Body& body) {
  using Kernel = ChunkKernel<T, Body>;
  const Index chunks = ceil_div(extent.channels, kPerChunk<T>);
  const Index total = extent.items * extent.rows * extent.columns * chunks;
  launch(context, Kernel{body, extent.rows, extent.columns, chunks, total, extent.channels},
         ceil_div(total, Kernel::kThreads), Kernel::kThreads);
}

// The same, where T is the element type of `like`.
template <class Body>
void for_each_chunk(const Context& context, const Tensor& like, Extent extent, const Body& body) {
  with_element(like,
               [&](auto element) { for_each_chunk_of<decltype(element)>(context, extent, body); });
}

// Copies each item's `width` elements, converting them if the types differ.
void copy_rows(const Context& context, const Tensor& from, const Tensor& to, Index items,
               Index width);

}  // namespace jaxops::gpu
