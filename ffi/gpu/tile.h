// Tiles in shared memory: filling them, multiplying them, and writing the results out.
#pragma once

#include "ffi/gpu/fragments.h"

namespace jaxops::gpu {

// Rows of `kColumns` elements. A row is a line if `kAlongDepth`, and else one depth of all lines.
template <class T, int kColumns_, bool kAlongDepth_>
struct Tile {
  using Element = T;
  static constexpr int kColumns = kColumns_;
  static constexpr bool kAlongDepth = kAlongDepth_;
  // The padding spreads the rows that a fragment reads over all banks.
  static constexpr int kStride = kColumns + (kAlongDepth && sizeof(T) == 4 ? 8 : kPerChunk<T>);
  static constexpr int kRowBytes = kStride * sizeof(T);

  char* bytes;

  JAXOPS_DEVICE T* row(int i) const { return reinterpret_cast<T*>(bytes) + i * kStride; }
  JAXOPS_DEVICE const T* at(int line, int depth) const {
    return kAlongDepth ? row(line) + depth : row(depth) + line;
  }
};

// The tile for `kLines` by `kDepth` of a factor.
template <class T, int kLines, int kDepth, bool kAlongDepth>
struct FactorTile : Tile<T, kAlongDepth ? kDepth : kLines, kAlongDepth> {
  static constexpr int kRows = kAlongDepth ? kLines : kDepth;
  static constexpr int kBytes = kRows * FactorTile::kRowBytes;
};

// The threads that fill one row of a tile together. They read at least 64 bytes at a time.
template <class Tile>
constexpr int kRowThreads = Tile::kColumns * sizeof(typename Tile::Element) % 128 == 0 ? 8 : 4;

// A thread's chunks of a row start here, and lie `kRowThreads` chunks apart.
template <class Tile>
JAXOPS_DEVICE int own_column() {
  return (thread() & (kRowThreads<Tile> - 1)) * kPerChunk<typename Tile::Element>;
}

// Calls `body(row, own_column)` for this thread's rows of a tile.
template <class Tile, class Body>
JAXOPS_DEVICE void for_own_rows(const Tile&, int rows, const Body& body) {
  constexpr unsigned kTeam = kRowThreads<Tile>;
  const int column = own_column<Tile>();
  JAXOPS_ROLLED
  for (int row = thread() / kTeam; row < rows; row += threads() / kTeam) body(row, column);
}

// Starts to copy this thread's chunks of one row, which are aligned and either whole or empty.
template <class Tile, class T>
JAXOPS_DEVICE void stage_chunks(T* to, const T* from, int width) {
  constexpr int kStep = kRowThreads<Tile> * kPerChunk<T>;
  static_assert(Tile::kColumns % kStep == 0);
  const int first = own_column<Tile>();
  JAXOPS_EACH(i, Tile::kColumns / kStep) {
    copy_async(to + first + i * kStep, from + first + i * kStep, i * kStep < width - first);
  }
}

// Starts to copy `width` elements from `source(row)` into each of the first `count` of a tile's
// `rows`. All else becomes zeros, and so does a row whose source is null.
template <class Tile, class Source>
JAXOPS_DEVICE void stage(const Tile& tile, int rows, int count, int width, const Source& source) {
  using T = typename Tile::Element;
  for_own_rows(tile, rows, [&](int row, int column) {
    const T* from = row < count ? source(row) : nullptr;
    const int length = from ? width : 0;
    if (length % kPerChunk<T> == 0 && Chunk<T>::is_aligned(from)) {
      return stage_chunks<Tile>(tile.row(row), from, length);
    }
    JAXOPS_ROLLED
    for (; column < Tile::kColumns; column += kRowThreads<Tile> * kPerChunk<T>) {
      Chunk<T>::gather(from + column, 1, length - column).put(tile.row(row) + column);
    }
  });
}

// The usual case of `stage`, in a few instructions a chunk: rows lie `stride` apart. Returns false,
// and does nothing, unless they are all whole and aligned chunks.
template <class Tile, class T>
JAXOPS_DEVICE bool stage_evenly(const Tile& tile, int rows, int count, int width, const T* first,
                                Index stride) {
  if ((stride | width) % kPerChunk<T> != 0 || !Chunk<T>::is_aligned(first)) return false;
  for_own_rows(tile, rows, [&](int row, int) {
    stage_chunks<Tile>(tile.row(row), first + row * stride, row < count ? width : 0);
  });
  return true;
}

// Stages part of a row-major matrix, whatever its alignment.
template <class Tile, class T>
JAXOPS_DEVICE void stage_matrix(const Tile& tile, int rows, int count, int width, const T* first,
                                Index stride) {
  if (stage_evenly(tile, rows, count, width, first, stride)) return;
  stage(tile, rows, count, width, [&](int row) { return first + row * stride; });
}

// Stages the rows of the items from `item` on, starting at `column`.
template <class Tile>
JAXOPS_DEVICE void stage_items(const Tile& tile, int rows, int count, int width,
                               const Tensor& items, Index item, Index column) {
  const auto* data = typed<typename Tile::Element>(items.base) + column;
  const Index stride = items.strides[0];
  if (items.rank == 1 && stage_evenly(tile, rows, count, width, data + item * stride, stride))
    return;
  stage(tile, rows, count, width, [&](int row) { return data + items.offset(item + row); });
}

template <class T, int M, int N, class Right>
JAXOPS_DEVICE void multiply_step(Sums<T> (&sums)[M][N], const typename Path<T>::Left (&a)[M],
                                 const Right& right, int column, int depth) {
  JAXOPS_EACH(n, N) {
    const auto b = Path<T>::right(right, column + n * kSide, depth);
    JAXOPS_EACH(m, M) Path<T>::multiply(sums[m][n], a[m], b);
    if (n % 2 || Path<T>::kUnroll == 1) fence_schedule();
  }
}

// Adds the product of `left`'s lines from `row` on and `right`'s from `column` on to a warp's sums.
template <class T, int kDepth, int M, int N, class Left, class Right>
JAXOPS_DEVICE void multiply(Sums<T> (&sums)[M][N], const Left& left, int row, const Right& right,
                            int column) {
  JAXOPS_UNROLL(Path<T>::kUnroll)
  for (int depth = 0; depth < kDepth; depth += Path<T>::kDepth) {
    typename Path<T>::Left a[M];
    JAXOPS_EACH(m, M) a[m] = Path<T>::left(left, row + m * kSide, depth);
    multiply_step<T>(sums, a, right, column, depth);
  }
}

// The same with an earlier result as the left factor, which so stays in registers.
template <class T, int M, int N, int K, class Right>
JAXOPS_DEVICE void multiply(Sums<T> (&sums)[M][N], const Sums<T> (&left)[M][K],
                            const Right& right) {
  constexpr int kSteps = kSide / Path<T>::kDepth;
  JAXOPS_EACH(step, K * kSteps) {
    typename Path<T>::Left a[M];
    JAXOPS_EACH(m, M) a[m] = Path<T>::from_sums(left[m][step / kSteps], step % kSteps);
    multiply_step<T>(sums, a, right, 0, opaque(step * Path<T>::kDepth));
  }
}

// The shared memory through which one warp writes out sums that are `kColumns` wide.
template <int kColumns>
using Strip = FactorTile<float, kSide, kColumns, true>;

// Calls `write(row, column, floats)` for each chunk of a warp's sums within `rows` and `columns`,
// with neighbouring lanes on neighbouring chunks. No other use of shared memory may be under way.
template <class T, int M, int N, class Write>
JAXOPS_DEVICE void write_out(const Sums<T> (&sums)[M][N], int rows, int columns,
                             const Write& write) {
  using Layout = typename Path<T>::Layout;
  constexpr int kChunks = N * kSide / kPerChunk<T>;
  const Strip<N * kSide> strip{{shared_memory() + warp() * Strip<N * kSide>::kBytes}};
  JAXOPS_ROLLED
  for (int top = 0; top < M * kSide && top < rows; top += kSide) {
    JAXOPS_EACH(m, M) {
      if (m * kSide != top) continue;
      JAXOPS_EACH(n, N) {
        JAXOPS_EACH(r, Layout::kRows) {
          JAXOPS_EACH(c, Layout::kColumns) {
            strip.row(Layout::row(r))[n * kSide + Layout::column(c)] = sums[m][n].v[r][c];
          }
        }
      }
    }
    sync_warp();
    JAXOPS_ROLLED
    for (int i = lane(); i < kSide * kChunks; i += kWarp) {
      const int row = i / kChunks, column = i % kChunks * kPerChunk<T>;
      if (top + row >= rows || column >= columns) continue;
      write(top + row, column, Chunk<float, kPerChunk<T>>::at(strip.row(row) + column).floats());
    }
    sync_warp();
  }
}

}  // namespace jaxops::gpu
