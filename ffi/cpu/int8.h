// A dense layer whose product is taken in 8-bit integers.
//
// What:   a column of the weight is `scale * code`, with codes from -127 to 127. A row of the input
//         is `centre + step * code`, with -128 at its least value and 127 at its largest. So
//             out = scale * (step * sum of code * code + centre * sum of the column's codes).
// Tiling: the weight is rounded and packed once a call, into panels that all tasks share. As in
//         gemm.h, a block of panels stays in L2 while strips of rows pass over it. The sums are
//         exact, so they need no blocks in depth.
#pragma once

#include "ffi/cpu/gemm.h"

namespace jaxops::JAXOPS_VARIANT {

class Int8Layer {
 public:
  Int8Layer(Index inputs, Index outputs, Context& context);

  void set_weights(Pointer weight, Pointer bias, Context& context);

  // Room for rounded rows.
  Tile take_codes(Index rows, Scratch& scratch) const;
  // Rounds a padded row into one of those.
  void round(const float* row, float* codes) const;
  // out = activation(codes * weight + bias) + residual.
  void apply(Tile codes, Index rows, Activation activation, Rows residual, Rows out,
             Scratch& scratch) const;

 private:
  template <class Terms>
  void pack_columns(Pointer weight, Index column, float* spare) const;
  template <class Terms>
  void round_as(const float* row, float* codes) const;
  template <class Terms, int kRows = kTileRows>
  void multiply_tile(Tile codes, Index rows, Index column, Tile out) const;

  // The rows of `notes_`. The last holds integers: what cancels the left codes' offset.
  enum Note { kScale, kScaledTotal, kBias, kStart, kNotes };

  bool has_dots_;
  Index inputs_, outputs_, words_;
  float* panels_;
  Tile notes_;
};

}  // namespace jaxops::JAXOPS_VARIANT
