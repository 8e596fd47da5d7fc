// The right operand of matrix products in 8-bit integers.
//
// A column of it is `scale * code`, with codes from -127 to 127. A row of a left operand is
// `centre + step * code`, with -128 at its least value and 127 at its largest. So their product is
//     scale * (step * sum of code * code + centre * sum of the column's codes).
// As in gemm.h, it lies in panels of kTileColumns columns. The sums are exact, so they need no
// blocks in depth. The layout of the codes follows the processor; see int8_terms.h.
#pragma once

#include "ffi/cpu/gemm.h"

namespace jaxops::JAXOPS_VARIANT {

class Int8Matrix {
 public:
  static Index floats(Index depth, Index columns);

  Int8Matrix() = default;
  // `memory` holds `floats(depth, columns)`.
  Int8Matrix(Index depth, Index columns, float* memory);

  JAXOPS_INLINE explicit operator bool() const { return panels_ != nullptr; }
  // How many columns stay in L2.
  JAXOPS_INLINE Index block_columns() const {
    return max(min(kBlockFloats / max(words_, 1), 512) / kTileColumns, 1) * kTileColumns;
  }

  // Rounds the panel that starts at `column`. `values` start there too.
  void set_panel(Index column, Rows values) const;

  // Room for rounded rows of a left operand.
  Tile take_codes(Index rows, Scratch& scratch) const;
  // Rounds a padded row into one of those.
  void round(const float* row, float* codes) const;

  // out[rows, kTileColumns] = codes * the panel that starts at `column`.
  void multiply(Tile codes, Index rows, Index column, Tile out) const;

 private:
  template <class Terms>
  void set_panel_as(Index column, Rows values) const;
  template <class Terms>
  void round_as(const float* row, float* codes) const;
  template <class Terms, int kRows = kTileRows>
  void multiply_as(Tile codes, Index rows, Index column, Tile out) const;

  // The rows of `notes_`. The last holds integers, which cancel the left codes' offset.
  enum Note { kScale, kScaledTotal, kStart, kNotes };

  bool has_dots_ = false;
  Index depth_ = 0, columns_ = 0, words_ = 0;
  float* panels_ = nullptr;
  Tile notes_{};
};

}  // namespace jaxops::JAXOPS_VARIANT
