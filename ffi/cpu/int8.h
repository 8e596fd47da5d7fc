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

// Whether a word holds four codes, for `DotTerms`, and not two.
bool has_byte_dots();
Index code_words(Index codes);

constexpr Index kRowHeader = 2;  // A rounded row starts with its step and its centre.

// The floats that a rounded row of a left operand takes.
JAXOPS_INLINE Index rounded_floats(Index n) { return kRowHeader + padded(code_words(n)); }
// Rounds a padded row of `n`.
void round_row(const float* row, Index n, float* codes);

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
  // The same from int8 `codes` that were rounded before, and their `scales`.
  void set_panel(Index column, Rows codes, Pointer scales) const;

  // out[rows, kTileColumns] = codes * the panel that starts at `column`.
  void multiply(Tile codes, Index rows, Index column, Tile out) const;

 private:
  template <class Terms, class Codes>
  void pack_as(Index column, const Codes& codes, const float* scales) const;
  template <class Codes>
  void pack(Index column, const Codes& codes, const float* scales) const;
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
