// What the f32 and int8 forward kernels share.
#pragma once

#include "ffi/cpu/layer.h"
#include "ffi/ops/dense/op.h"

namespace jaxops::JAXOPS_VARIANT {

// The residual of `part`, copied if the way that it broadcasts leaves its rows unevenly spaced.
inline Rows stage_residual(const Tensor& residual, Part part, Scratch& scratch) {
  if (!residual || residual.is_evenly_spaced(part.first, part.count)) {
    return {residual[part.first] + part.column, residual.strides[0]};
  }
  const Tile tile = take_tile(part.count, part.columns, scratch);
  for (Index r = 0; r < part.count; ++r) {
    load_row(residual[part.first + r] + part.column, part.columns, tile[r]);
  }
  return {pointer_to(tile.data), tile.stride};
}

// `run` rows in a row share their weights.
void run_in_int8(const Linear& op, Index run, Context& context);
void run_in_int8(const Mlp& op, Index run, Context& context);

}  // namespace jaxops::JAXOPS_VARIANT
