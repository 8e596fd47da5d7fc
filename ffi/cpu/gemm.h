// The matrix product that every fused kernel is built from. It runs on one thread.
//
// The micro-kernel keeps a kTileRows by kTileColumns tile of the product in registers. It
// broadcasts elements of the left operand from wherever they lie, so that one is never packed.
// The right operand is converted to f32 and packed, a block at a time, into panels of kTileColumns
// columns; a block stays in L2 while strips of kTileRows left rows, each in L1, pass over it.
//
// An element of the product is summed in order within each kBlockDepth terms, and those sums are
// added in order. How rows and columns are tiled never changes its bits.
#pragma once

#include "ffi/cpu/rows.h"

namespace jaxops::JAXOPS_VARIANT {

constexpr Index kBlockDepth = 384;         // A strip of the left operand is 9 KiB.
constexpr Index kBlockFloats = 384 * 128;  // 192 KiB: fits the smallest common L2.

// A product this small in rows and columns reads an f32 right operand in place.
constexpr Index kUnpackedRows = 2 * kTileRows, kUnpackedColumns = 2048;
static_assert(kUnpackedRows * (kUnpackedColumns + 16) <= kBlockFloats);

// What a product rounds the elements of both operands to. Its sums are always f32.
enum class Rounding { kNone, kBF16 };

// kBF16 for bf16 activations, if this processor multiplies those faster than f32; see bf16.h.
Rounding rounding_for(const Tensor& activations);

// Element (i, j) is at `i * stride + j`, or at `j * stride + i` if transposed.
struct Left {
  const float* data;
  Index stride;
  bool transposed;
  Rounding rounding;  // Of any product that it starts.

  JAXOPS_INLINE Left(const float* data_, Index stride_, bool transposed_ = false,
                     Rounding rounding_ = Rounding::kNone)
      : data(data_), stride(stride_), transposed(transposed_), rounding(rounding_) {}
  JAXOPS_INLINE Left(Tile tile, Rounding rounding_ = Rounding::kNone)
      : Left(tile.data, tile.stride, false, rounding_) {}

  JAXOPS_INLINE Left from(Index row, Index column) const {
    return {data + (transposed ? column * stride + row : row * stride + column), stride, transposed,
            rounding};
  }
};

struct Right {
  Pointer data;
  Index stride;
  bool transposed = false;

  JAXOPS_INLINE Right from(Index row, Index column) const {
    return {data + (transposed ? column * stride + row : row * stride + column), stride,
            transposed};
  }
};

// Rows an odd number of cache lines apart, so that a column does not fall into one cache set.
JAXOPS_INLINE Index tile_stride(Index columns) { return (ceil_div(columns, 16) | 1) * 16; }

JAXOPS_INLINE Tile take_tile(Index rows, Index columns, Scratch& scratch) {
  return {scratch.take(rows * tile_stride(columns)), tile_stride(columns)};
}

JAXOPS_INLINE Tile shared_tile(Index rows, Index columns, Context& context) {
  const Index floats = rows * tile_stride(columns);
  float* data = context.shared(floats);
  prefer_huge_pages(data, floats * 4);
  return {data, tile_stride(columns)};
}

// Several tiles of one size, from one block of scratch.
template <int N>
JAXOPS_INLINE void take_tiles(Tile* const (&tiles)[N], Index rows, Index columns,
                              Scratch& scratch) {
  const Tile all = take_tile(N * rows, columns, scratch);
  for (int i = 0; i < N; ++i) *tiles[i] = all.from(i * rows, 0);
}

// How many columns of a right operand `depth` deep make one block.
JAXOPS_INLINE Index block_columns(Index depth) {
  return kBlockFloats / min(max(padded(depth), 96), kBlockDepth) / kTileColumns * kTileColumns;
}

// Rows that will be needed soon. The micro-kernel leaves the memory system idle, so fetching a few
// of them before each of its calls hides their latency.
struct Upcoming {
  Pointer next;
  Index stride, rows, columns;

  JAXOPS_INLINE void fetch(Index count) {
    for (; count > 0 && rows > 0; --count) {
      prefetch(next, columns);
      if (--rows > 0) next = next + stride;
    }
  }
};

// out (+)= a[rows, depth] * b[depth, columns], for a `b` that is in cache and so is read in place,
// such as a packed panel.
void multiply_tiles(Left a, Tile b, Index rows, Index columns, Index depth, Tile out,
                    bool accumulate, Upcoming& upcoming);

JAXOPS_INLINE void multiply_tiles(Left a, Tile b, Index rows, Index columns, Index depth, Tile out,
                                  bool accumulate = false) {
  Upcoming none{};
  multiply_tiles(a, b, rows, columns, depth, out, accumulate, none);
}

// Makes `to` the transpose of `from`, in whole squares of kLanes.
JAXOPS_INLINE void transpose_tile(Tile from, Index rows, Index columns, Tile to) {
  for (Index i = 0; i < rows; i += kLanes) {
    for (Index j = 0; j < columns; j += kLanes) {
      transpose(from[i] + j, from.stride, to[j] + i, to.stride);
    }
  }
}

// Packs columns [0, columns) of a `depth`-row panel from their transpose: `row(j)` is column j, as
// a Pointer to `depth` elements. `panel` needs padded(depth) rows; `spare`, kLanes padded rows.
template <class Row>
JAXOPS_INLINE void pack_transposed(const Row& row, Index columns, Index depth, float* panel,
                                   float* spare) {
  const Index stride = padded(depth);
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index lane = 0; lane < kLanes; ++lane) {
      load_row(j + lane < columns ? row(j + lane) : Pointer{}, depth, spare + lane * stride);
    }
    for (Index k = 0; k < depth; k += kLanes) {
      transpose(spare + k, stride, panel + k * kTileColumns + j, kTileColumns);
    }
  }
}

// A few finished rows of a product, or a range of their columns.
struct Strip {
  Index row, rows, column, columns;
  Tile values;
};

class Gemm {
 public:
  explicit Gemm(Scratch& scratch);

  // What the next product should prefetch: the right operand of the one after it, and the rows that
  // its epilogue writes and reads.
  void expect(Right b, Index columns, Index depth);
  void expect_epilogue(Rows written, Rows read);

  // Says that only the epilogue reads the products, so that they need not leave L1.
  void discard_products() { discards_ = true; }

  // out (+)= a[rows, depth] * b[depth, columns].
  void multiply(Left a, Right b, Index rows, Index columns, Index depth, Tile out,
                bool accumulate = false) {
    run(a, b, rows, columns, depth, out, accumulate, {});
  }

  // The same, calling `epilogue(strip)` once for each Strip of `out`, as soon as it is complete and
  // while it is in L1.
  template <class Function>
  void multiply(Left a, Right b, Index rows, Index columns, Index depth, Tile out, bool accumulate,
                const Function& epilogue) {
    auto call = [](const void* closure, const Strip& strip) {
      (*static_cast<const Function*>(closure))(strip);
    };
    run(a, b, rows, columns, depth, out, accumulate, {&epilogue, call});
  }

 private:
  struct Epilogue {
    const void* closure;
    void (*call)(const void* closure, const Strip& strip);

    JAXOPS_INLINE void operator()(const Strip& strip) const {
      if (call) call(closure, strip);
    }
  };

  void run(Left a, Right b, Index rows, Index columns, Index depth, Tile out, bool accumulate,
           Epilogue epilogue);
  void run_packed(Left a, Right b, Index rows, Index columns, Index depth, Tile out,
                  bool accumulate, Epilogue epilogue);
  void run_unpacked(Left a, Right b, Index rows, Index columns, Index depth, Tile out,
                    bool accumulate);
  void pack(Right b, Index columns, Index depth);
  Tile pair_block(Index columns, Index depth) const;

  float *block_, *spare_;
  Upcoming expected_{};
  Rows written_{}, read_{};
  bool discards_ = false;
};

}  // namespace jaxops::JAXOPS_VARIANT
