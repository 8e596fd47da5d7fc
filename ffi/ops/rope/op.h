// Rotary position embedding. An item is one sequence of rows.
#pragma once

#include "ffi/common/call.h"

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

}  // namespace jaxops
