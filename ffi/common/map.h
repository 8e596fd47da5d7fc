// An input map whose channels come last or first.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

struct InputMap {
  Tensor data;
  Index rows, columns, channels;
  bool planar;

  // Gives the axes the names 'h', 'w' and 'c'.
  explicit InputMap(Call& call) : planar(call.integer("planar", 0, 1)) {
    data = call.input("x", planar ? "chw" : "hwc");
    rows = call.size('h');
    columns = call.size('w');
    channels = call.size('c');
    call.require(max(rows, columns) <= INT32_MAX, "the map is too long");
  }

  JAXOPS_INLINE Index channel_stride() const { return planar ? rows * columns : 1; }
  JAXOPS_INLINE Index offset(Index y, Index x, Index channel) const {
    return (y * columns + x) * (planar ? 1 : channels) + channel * channel_stride();
  }
};

}  // namespace jaxops
