#include "ffi/cpu/gemm.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

template <int kRows, int kVectors, bool kTransposed>
void micro_kernel(const float* a, Index stride, const float* b, Index depth, Tile out,
                  bool accumulate) {
  Vec sums[kRows][kVectors];
  JAXOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{};
  }
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) {
    Vec right[kVectors];
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = load(b + k * kTileColumns + v * kLanes);
    JAXOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec left = splat(kTransposed ? a[k * stride + r] : a[r * stride + k]);
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += left * right[v];
    }
  }
  JAXOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* address = out[r] + v * kLanes;
      store(address, accumulate ? load(address) + sums[r][v] : sums[r][v]);
    }
  }
}

using MicroKernel = void (*)(const float*, Index, const float*, Index, Tile, bool);

template <int... I>
JAXOPS_INLINE MicroKernel pick(Index index, std::integer_sequence<int, I...>) {
  static constexpr MicroKernel kKernels[] = {
      micro_kernel<I / 2 / kTileVectors + 1, I / 2 % kTileVectors + 1, I % 2>...};
  return kKernels[index];
}

// One tile of at most kTileRows by kTileColumns, whose left rows start at `row`.
JAXOPS_INLINE void multiply_tile(Left a, Index row, const float* panel, Index rows, Index columns,
                                 Index depth, Tile out, bool accumulate) {
  const Index index = ((rows - 1) * kTileVectors + (columns - 1) / kLanes) * 2 + a.transposed;
  pick(index, std::make_integer_sequence<int, kTileRows * kTileVectors * 2>{})(
      a.data + (a.transposed ? row : row * a.stride), a.stride, panel, depth, out, accumulate);
}

// How far apart a block's panels lie. The odd row keeps them out of each other's cache sets.
Index panel_rows(Index depth) { return padded(depth) + 1; }

Upcoming first_block(Right b, Index columns, Index depth) {
  const Index width = min(columns, block_columns(depth)), terms = min(depth, kBlockDepth);
  return {b.data, b.stride, b.transposed ? width : terms, b.transposed ? terms : width};
}

}  // namespace

void multiply_panel(Left a, const float* panel, Index rows, Index columns, Index depth, Tile out,
                    bool accumulate, Upcoming& upcoming) {
  for (Index row = 0; row < rows; row += kTileRows) {
    upcoming.fetch(1);
    multiply_tile(a, row, panel, min(kTileRows, rows - row), columns, depth, {out[row], out.stride},
                  accumulate);
  }
}

Gemm::Gemm(Scratch& scratch)
    : block_(scratch.take(kBlockFloats + block_columns(0))),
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
      JAXOPS_UNROLL
      for (int v = 0; v < kTileColumns; v += kLanes) {
        store(to + j * spacing + v, load(row + j + v));
      }
    }
    for (Index j = whole; j < columns; j += kLanes) {
      store(to + whole * spacing + j - whole, load(row + j));
    }
  }
}

void Gemm::expect(Right b, Index columns, Index depth) {
  expected_ = first_block(b, columns, depth);
}

void Gemm::expect_epilogue(Pointer written, Pointer read, Index stride) {
  written_ = {written, stride};
  read_ = {read, stride};
}

void Gemm::run(Left a, Right b, Index rows, Index columns, Index depth, Tile out, bool accumulate,
               const void* closure, Callback epilogue) {
  const Index block_width = block_columns(depth);
  for (Index first = 0; first < columns; first += block_width) {
    const Index width = min(block_width, columns - first);
    // An empty sum still takes one pass, which writes its zeros.
    for (Index k = 0; k < max(depth, 1); k += kBlockDepth) {
      const Index terms = min(kBlockDepth, depth - k), after = first + width;
      pack(b.from(k, first), width, terms);
      Upcoming next = k + terms < depth
                          ? first_block(b.from(k + terms, first), width, depth - k - terms)
                      : after < columns ? first_block(b.from(0, after), columns - after, depth)
                                        : expected_;
      const Index panels = ceil_div(width, kTileColumns), strip_pace = ceil_div(kTileRows, panels);
      const Index pace = ceil_div(next.rows, ceil_div(rows, kTileRows) * panels);
      const bool is_last = k + terms == depth;
      const Left block{a.data + (a.transposed ? k * a.stride : k), a.stride, a.transposed};
      for (Index row = 0; row < rows; row += kTileRows) {
        const Index height = min(kTileRows, rows - row);
        Upcoming written{written_.from(row, first).data, written_.stride, is_last * height, width};
        Upcoming read{read_.from(row, first).data, read_.stride, is_last * height, width};
        for (Index j = 0; j < width; j += kTileColumns) {
          next.fetch(pace);
          read.fetch(strip_pace);
          written.fetch(strip_pace);
          multiply_tile(block, row, block_ + j * panel_rows(terms), height,
                        min(kTileColumns, width - j), terms, {out[row] + first + j, out.stride},
                        accumulate || k > 0);
        }
        if (epilogue == nullptr || !is_last) continue;
        for (Index r = row; r < row + height; ++r) {
          epilogue(closure, r, first, width, out[r] + first);
        }
      }
    }
  }
  expected_ = {};
  written_ = read_ = {};
}

}  // namespace jaxops::JAXOPS_VARIANT
