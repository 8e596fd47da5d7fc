// Adaptive average pooling. An item is one map.
#pragma once

#include "ffi/common/map.h"

namespace jaxops {

// The inputs [first, end) of one output, where an axis goes from `inputs` to `outputs`.
struct Bin {
  Index first, end;

  JAXOPS_INLINE Bin(Index i, Index inputs, Index outputs)
      : first(i * inputs / outputs), end(ceil_div((i + 1) * inputs, outputs)) {}
  JAXOPS_INLINE Index size() const { return end - first; }
};

struct AdaptiveAvgPool {
  InputMap x;
  Tensor out;
  Index items, rows, columns;

  explicit AdaptiveAvgPool(Call& call)
      : x(call),
        items(call.items()),
        rows(call.integer("rows", 0)),
        columns(call.integer("columns", 0)) {
    call.set_size('y', rows);
    call.set_size('x', columns);
    out = call.output("out", "yxc");
    call.require((x.rows || !rows) && (x.columns || !columns), "there is nothing to average");
  }
};

}  // namespace jaxops

#define JAXOPS_POOL_KERNELS(X) X(adaptive_avg_pool, AdaptiveAvgPool)
