// Rotary position embedding. An item is one sequence of rows, or one map.
#pragma once

#include "ffi/common/map.h"
#include "ffi/common/turns.h"

namespace jaxops {

struct Rope {
  Tensor x, cos, sin, out;
  Index items, rows, width, period, rotated;

  explicit Rope(Call& call)
      : x(call.input("x", "rd")),
        cos(call.input("cos", "td")),
        sin(call.input("sin", "td")),
        out(call.output("out", "rd")),
        items(call.items()),
        rows(call.size('r')),
        width(call.size('d')),
        period(call.size('t')),
        rotated(call.integer("rotated", 0, INT64_MAX)) {
    call.require(width % 2 == 0, "the width must be even");
    call.require(period >= 1, "the tables must have a row");
  }
};

struct Rope2d {
  InputMap x;
  Tensor periods, out;
  Index items, quarter;  // A head has four channels for each period.

  explicit Rope2d(Call& call)
      : x(call),
        periods(call.input("periods", "f")),
        out(call.output("out", "hwc")),
        items(call.items()),
        quarter(call.size('f')) {
    call.require(quarter <= INT32_MAX / 4 && x.channels == 4 * quarter * call.integer("heads", 1),
                 "`x` must have four channels for each head and period");
  }
};

}  // namespace jaxops

#define JAXOPS_ROPE_KERNELS(X) \
  X(rope, Rope)                \
  X(rope2d, Rope2d)
