// Ops that move or add the tokens of a map, with little arithmetic.
#pragma once

#include "ffi/common/call.h"

namespace jaxops {

struct Add {
  Tensor a, b, out;
  Index items, width;

  explicit Add(Call& call)
      : a(call.input("a", "c")),
        b(call.input("b", "c")),
        out(call.output("out", "c")),
        items(call.items()),
        width(call.size('c')) {}
};

// The sizes of the map whose axes are named "hwc".
struct MapSizes {
  Index items, rows, columns, channels;

  void read_sizes(const Call& call) {
    items = call.items();
    rows = call.size('h');
    columns = call.size('w');
    channels = call.size('c');
  }

  // Names the axes of the map at half the resolution "yx".
  void halve(Call& call) const {
    call.require(rows % 2 == 0 && columns % 2 == 0, "the map's height and width must be even");
    call.set_size('y', rows / 2);
    call.set_size('x', columns / 2);
  }
};

struct Windows : MapSizes {
  Tensor map, windows;
  Index side, down, across;

  Windows(Call& call, const Tensor& map_, const Tensor& windows_) : map(map_), windows(windows_) {
    read_sizes(call);
    side = call.size('s');
    call.require(side >= 1, "a window must have at least one token");
    down = rows / side + (rows % side != 0);
    across = columns / side + (columns % side != 0);
    Index count;
    call.require(!__builtin_mul_overflow(down, across, &count) && count == call.size('n'),
                 "the windows must cover the map exactly");
  }
};

struct WindowPartition : Windows {
  explicit WindowPartition(Call& call)
      : Windows{call, call.input("x", "hwc"), call.output("out", "nssc")} {}
};

struct WindowUnpartition : Windows {
  explicit WindowUnpartition(Call& call)
      : Windows{call, call.output("out", "hwc"), call.input("windows", "nssc")} {}
};

struct MaxPool2 : MapSizes {
  Tensor x, out;
  Index start, width;

  explicit MaxPool2(Call& call) : x(call.input("x", "hwc")) {
    read_sizes(call);
    halve(call);
    start = call.integer("start", 0, channels);
    width = call.integer("stop", start, channels) - start;
    call.set_size('o', width);
    out = call.output("out", "yxo");
  }
};

struct UpsampleAdd : MapSizes {
  Tensor lateral, coarse, out;

  explicit UpsampleAdd(Call& call) : lateral(call.input("lateral", "hwc")) {
    read_sizes(call);
    halve(call);
    coarse = call.input("coarse", "yxc");
    out = call.output("out", "hwc");
  }
};

}  // namespace jaxops

#define JAXOPS_LAYOUT_KERNELS(X)       \
  X(add, Add)                          \
  X(max_pool2, MaxPool2)               \
  X(upsample_add, UpsampleAdd)         \
  X(window_partition, WindowPartition) \
  X(window_unpartition, WindowUnpartition)
