#include "ffi/cpu/gemm.h"

#include "ffi/cpu/bf16.h"
#include "ffi/cpu/micro_kernel.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// What a tile does with the values already in `out`. Resuming continues their sum term by term.
enum class Mode { kOverwrite, kAdd, kResume };

template <int kRows, int kVectors, bool kTransposed>
void micro_kernel(const float* a, Index a_stride, const float* b, Index b_stride, Index depth,
                  const Tile& tile, Mode mode) {
  const Tile out = tile;
  Vec sums[kRows][kVectors];
  JAXOPS_EACH(r, kRows) {
    JAXOPS_EACH(v, kVectors) sums[r][v] = mode == Mode::kResume ? load(out[r] + v * kLanes) : Vec{};
  }
  add_products<kTransposed>(sums, a, a_stride, b, b_stride, depth);
  JAXOPS_EACH(r, kRows) {
    JAXOPS_EACH(v, kVectors) {
      float* address = out[r] + v * kLanes;
      store(address, mode == Mode::kAdd ? load(address) + sums[r][v] : sums[r][v]);
    }
  }
}

using MicroKernel = decltype(&micro_kernel<1, 1, false>);

template <int... I>
JAXOPS_INLINE MicroKernel pick(Index index, std::integer_sequence<int, I...>) {
  static constexpr MicroKernel kKernels[] = {
      micro_kernel<I / 2 / kTileVectors + 1, I / 2 % kTileVectors + 1, I % 2>...};
  return kKernels[index];
}

// The first tile of a product of `rows` by `columns`.
JAXOPS_INLINE void multiply_tile(Left a, const float* b, Index b_stride, Index rows, Index columns,
                                 Index depth, Tile out, Mode mode) {
  const Index vectors = ceil_div(min(columns, kTileColumns), kLanes);
  const Index index = ((min(rows, kTileRows) - 1) * kTileVectors + vectors - 1) * 2 + a.transposed;
  pick(index, std::make_integer_sequence<int, kTileRows * kTileVectors * 2>{})(
      a.data, a.stride, b, b_stride, depth, out, mode);
}

// How far apart a block's panels lie. The odd row keeps them out of each other's cache sets.
Index panel_rows(Index depth) { return padded(depth) + 1; }

// A packed block, and after it the room for the same in pairs of bf16.
Index packed_floats() { return kBlockFloats + block_columns(0); }
constexpr Index kPairedFloats = kBlockFloats / 2 + 16 * kBlockDepth;

Upcoming first_block(Right b, Index columns, Index depth) {
  const Index width = min(columns, block_columns(depth)), terms = min(depth, kBlockDepth);
  return {b.data, b.stride, b.transposed ? width : terms, b.transposed ? terms : width};
}

}  // namespace

void multiply_tiles(Left a, Tile b, Index rows, Index columns, Index depth, Tile out,
                    bool accumulate, Upcoming& upcoming) {
  if (a.rounding == Rounding::kBF16 && rows > 0) {
    upcoming.fetch(ceil_div(rows, kTileRows) * ceil_div(columns, kTileColumns));
    return multiply_in_bf16(form_of(a), product_of(a, b, rows, depth, out, accumulate), columns);
  }
  // A last strip of a row or two would wait on its own multiply-adds, so the last two share.
  const Index last =
      rows > kTileRows && rows % kTileRows ? rows / kTileRows * kTileRows - kTileRows : rows;
  for (Index j = 0; j < columns; j += kTileColumns) {
    for (Index row = 0, height; row < rows; row += height) {
      height = row == last ? (rows - row + 1) / 2 : min(kTileRows, rows - row);
      upcoming.fetch(1);
      multiply_tile(a.from(row, 0), b.data + j, b.stride, height, columns - j, depth,
                    out.from(row, j), accumulate ? Mode::kAdd : Mode::kOverwrite);
    }
  }
}

Gemm::Gemm(Scratch& scratch)
    : block_(scratch.take(packed_floats() + kPairedFloats)),
      spare_(scratch.take(kLanes * kBlockDepth)) {}

void Gemm::pack(Right b, Index columns, Index depth) {
  const Index spacing = panel_rows(depth);
  if (b.transposed) {
    for (Index j = 0; j < columns; j += kTileColumns) {
      pack_transposed([&](Index column) { return b.data + (j + column) * b.stride; },
                      min(kTileColumns, columns - j), depth, block_ + j * spacing, spare_);
    }
    return;
  }
  const Index whole = columns / kTileColumns * kTileColumns;
  for (Index k = 0; k < depth; ++k) {
    const float* row = read_row(b.data + k * b.stride, columns, spare_);
    float* to = block_ + k * kTileColumns;
    for (Index j = 0; j < whole; j += kTileColumns) {
      JAXOPS_EACH(v, kTileVectors) {
        store(to + j * spacing + v * kLanes, load(row + j + v * kLanes));
      }
    }
    for (Index j = whole; j < columns; j += kLanes) {
      store(to + whole * spacing + j - whole, load(row + j));
    }
  }
}

Tile Gemm::pair_block(Index columns, Index depth) const {
  const Tile pairs{block_ + packed_floats(), tile_stride(columns)};
  for (Index j = 0; j < columns; j += kTileColumns) {
    pair_rows({block_ + j * panel_rows(depth), kTileColumns}, depth, min(kTileColumns, columns - j),
              pairs.from(0, j));
  }
  return pairs;
}

void Gemm::expect(Right b, Index columns, Index depth) {
  expected_ = first_block(b, columns, depth);
}

void Gemm::expect_epilogue(Rows written, Rows read) {
  written_ = written;
  read_ = read;
}

// Reads `b` where it lies, along its rows, a few at a time. Packing would cost more than it saves.
void Gemm::run_unpacked(Left a, Right b, Index rows, Index columns, Index depth, Tile out,
                        bool accumulate) {
  // From memory, as many rows as the hardware prefetchers follow. From cache, fewer calls.
  const Index step = depth * b.stride > 4 * kBlockFloats ? 8 : 32;
  const Tile sums{block_, tile_stride(columns)};
  for (Index start = 0; start < depth; start += kBlockDepth) {
    for (Index k = start; k < min(depth, start + kBlockDepth); k += step) {
      for (Index j = 0; j < columns; j += kTileColumns) {
        for (Index row = 0; row < rows; row += kTileRows) {
          multiply_tile(a.from(row, k), floats(b.from(k, j).data), b.stride, rows - row,
                        columns - j, min(step, depth - k), sums.from(row, j),
                        k > start ? Mode::kResume : Mode::kOverwrite);
        }
      }
    }
    for (Index r = 0; r < rows; ++r) {
      for (Index j = 0; j < columns; j += kLanes) {
        const Vec sum = load(sums[r] + j);
        store(out[r] + j, accumulate || start > 0 ? load(out[r] + j) + sum : sum);
      }
    }
  }
}

void Gemm::run(Left a, Right b, Index rows, Index columns, Index depth, Tile out, bool accumulate,
               Epilogue epilogue) {
  if (rows <= kUnpackedRows && columns <= kUnpackedColumns && !b.transposed &&
      is_padded_row(b.data, columns) && depth > 0 && a.rounding == Rounding::kNone) {
    run_unpacked(a, b, rows, columns, depth, out, accumulate);
    epilogue({0, rows, 0, columns, out});
  } else {
    run_packed(a, b, rows, columns, depth, out, accumulate, epilogue);
  }
  expected_ = {};
  written_ = read_ = {};
}

void Gemm::run_packed(Left a, Right b, Index rows, Index columns, Index depth, Tile out,
                      bool accumulate, Epilogue epilogue) {
  const bool in_bf16 = a.rounding == Rounding::kBF16;
  const Index block_width = block_columns(depth), height = in_bf16 ? kPairedRows : kTileRows;
  for (Index first = 0; first < columns; first += block_width) {
    const Index width = min(block_width, columns - first), after = first + width;
    const Index panels = ceil_div(width, kTileColumns), strip_pace = ceil_div(height, panels);
    // An empty sum still takes one pass, which writes its zeros.
    for (Index k = 0; k < max(depth, 1); k += kBlockDepth) {
      const Index terms = min(kBlockDepth, depth - k), left = depth - k - terms;
      const bool adds = accumulate || k > 0;
      pack(b.from(k, first), width, terms);
      const Tile pairs = in_bf16 ? pair_block(width, terms) : Tile{};

      Upcoming next = expected_;
      if (after < columns) next = first_block(b.from(0, after), columns - after, depth);
      if (left > 0) next = first_block(b.from(k + terms, first), width, left);
      const Index pace = ceil_div(next.rows, ceil_div(rows, height) * panels);

      for (Index row = 0; row < rows; row += height) {
        const Index count = min(height, rows - row), finished = left > 0 ? 0 : count;
        const Tile strip = out.from(discards_ && depth <= kBlockDepth ? 0 : row, first);
        Upcoming written{written_[row] + first, written_.stride, finished, width};
        Upcoming read{read_[row] + first, read_.stride, finished, width};
        for (Index j = 0; j < width; j += kTileColumns) {
          next.fetch(pace);
          read.fetch(strip_pace);
          written.fetch(strip_pace);
          if (in_bf16) continue;
          multiply_tile(a.from(row, k), block_ + j * panel_rows(terms), kTileColumns, count,
                        width - j, terms, strip.from(0, j), adds ? Mode::kAdd : Mode::kOverwrite);
        }
        if (in_bf16) {
          multiply_by_pairs(form_of(a),
                            product_of(a.from(row, k), pairs, count, terms, strip, adds), width);
        }
        if (finished > 0) epilogue({row, finished, first, width, strip});
      }
    }
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
