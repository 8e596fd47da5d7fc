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

}  // namespace

void multiply_panel(Left a, const float* panel, Index rows, Index columns, Index depth, Tile out,
                    bool accumulate) {
  for (Index row = 0; row < rows; row += kTileRows) {
    multiply_tile(a, row, panel, min(kTileRows, rows - row), columns, depth, {out[row], out.stride},
                  accumulate);
  }
}

Gemm::Gemm(Scratch& scratch)
    : block_(scratch.take(kBlockFloats)), spare_(scratch.take(kLanes * kBlockDepth)) {}

// Panel p starts at `p * kTileColumns * padded(depth)`.
void Gemm::pack(Right b, Index columns, Index depth) {
  const Index panel_rows = padded(depth);
  if (b.transposed) {
    for (Index j = 0; j < columns; j += kTileColumns) {
      pack_transposed([&](Index column) { return b.data + (j + column) * b.stride; },
                      min(kTileColumns, columns - j), depth, block_ + j * panel_rows, spare_);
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
        store(to + j * panel_rows + v, load(row + j + v));
      }
    }
    for (Index j = whole; j < columns; j += kLanes) {
      store(to + whole * panel_rows + j - whole, load(row + j));
    }
  }
}

void Gemm::run(Left a, Right b, Index rows, Index columns, Index depth, Tile out, bool accumulate,
               const void* closure, Callback epilogue) {
  const Index block_width = block_columns(padded(depth));
  for (Index first = 0; first < columns; first += block_width) {
    const Index width = min(block_width, columns - first);
    // An empty sum still takes one pass, which writes its zeros.
    for (Index k = 0; k < max(depth, 1); k += kBlockDepth) {
      const Index terms = min(kBlockDepth, depth - k);
      const Index b_offset = b.transposed ? first * b.stride + k : k * b.stride + first;
      pack({b.data + b_offset, b.stride, b.transposed}, width, terms);
      const Left block{a.data + (a.transposed ? k * a.stride : k), a.stride, a.transposed};
      for (Index row = 0; row < rows; row += kTileRows) {
        const Index height = min(kTileRows, rows - row);
        for (Index j = 0; j < width; j += kTileColumns) {
          multiply_tile(block, row, block_ + j * padded(terms), height,
                        min(kTileColumns, width - j), terms, {out[row] + first + j, out.stride},
                        accumulate || k > 0);
        }
        if (epilogue == nullptr || k + terms < depth) continue;
        for (Index r = row; r < row + height; ++r) {
          epilogue(closure, r, first, width, out[r] + first);
        }
      }
    }
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
