// Matrix products of f32 tiles whose elements are first rounded to bf16, as a GPU's are.
//
// Kernels keep their tiles in f32 in every dtype. A product rounds its operands into pairs of terms
// as it goes, which is a few instructions for each few dozen that multiply.
#pragma once

#include "ffi/cpu/panels.h"

namespace jaxops::JAXOPS_VARIANT {

// Makes row k of `to` the pairs of rows 2k and 2k + 1 of `from`, in whole vectors.
void pair_rows(Tile from, Index depth, Index columns, Tile to);

// The rows of a left operand that are rounded at a time.
constexpr Index kPairedRows = 8 * kTileRows;

// As `multiply_in_bf16`, where `p.b` has been through `pair_rows`. It is at most kBlockDepth deep.
void multiply_by_pairs(Form form, const Product& p, Index columns);

JAXOPS_INLINE Form form_of(Left a) { return a.transposed ? Form::kByColumns : Form::kByRows; }

// out (+)= a * b.
JAXOPS_INLINE Product product_of(Left a, Tile b, Index rows, Index depth, Tile out, bool adds) {
  return {a.data, a.stride, rows, depth, b, out, nullptr, adds ? out : Tile{}};
}

}  // namespace jaxops::JAXOPS_VARIANT
