// The parts of attention's products in 8-bit integers that `Int8Matrix` does not cover.
#pragma once

#include "ffi/cpu/int8.h"

namespace jaxops::JAXOPS_VARIANT {

// The same on every processor, since 8-bit weights and values are scaled tile by tile.
constexpr Index kKeyTile = 192;

// One tile of values. A channel is `mean + scale * code`, with codes from -127 to 127.
//
// A query's weights are `step * level`, with levels from 0 to 255. Its exact sum of weights
// multiplies the mean, so those that round to 0 still count, as weights of an average value.
class Int8Values {
 public:
  static Index floats(Index width);

  Int8Values() = default;
  // `memory` holds `floats(width)`.
  Int8Values(Index width, float* memory);

  // Rounds `keys` padded rows.
  void set(Tile values, Index keys) const;

  // out[width, kTileColumns] += values^T weights[keys, kTileColumns]. Each query's largest weight
  // is in `peaks`, and their sum in `totals`. The weights are a packed panel with
  // room for a multiple of 4 rows, and are overwritten.
  void add_product(Tile weights, Index keys, const float* peaks, const float* totals,
                   Tile out) const;

 private:
  enum Note { kMean, kScale, kStart, kNotes };

  template <class Terms>
  void set_as(Tile values, Index keys) const;
  template <class Terms>
  void add_as(Tile weights, Index keys, const float* peaks, const float* totals, Tile out) const;
  template <class Terms, int kRows = kTileRows>
  void add_strips(Index row, Tile levels, Index words, const float* steps, const float* totals,
                  Tile out) const;

  Index width_ = 0;
  Tile notes_{}, words_{};
};

// The vectors A[x] and B[y] of cpu_memory.cc, for a panel of queries. All those of one query share
// a scale, on which the codes of any A and any B add up to a code.
class Int8Vectors {
 public:
  static Index floats(Index vectors, Index depth);

  Int8Vectors() = default;
  // Rounds `vectors` panels of `depth` rows, each with a row of biases after it. The first `split`
  // are the A. `memory` holds `floats(vectors, depth)`.
  Int8Vectors(Tile panels, Index vectors, Index split, Index depth, float* memory);

  // The scores of at most kTileRows tokens, from `round_row`, under the vectors `a` and `b`.
  void score(Tile tokens, Index rows, Index a, Index b, Tile out) const;

 private:
  enum Note { kTotal, kBias, kNotes };  // These rows follow each vector's words.

  Tile vector(Index index) const {
    return {scales_ + (1 + index * height_) * kTileColumns, kTileColumns};
  }

  template <class Terms>
  void set_as(Tile panels, Index vectors, Index split, Index depth) const;
  template <class Terms, int kRows = kTileRows>
  void score_as(Tile tokens, Index rows, Tile a, Tile b, Tile out) const;

  bool has_dots_ = false;
  Index height_ = 0;
  float* scales_ = nullptr;
};

}  // namespace jaxops::JAXOPS_VARIANT
