// Tiles in shared memory: filling them, multiplying them, and writing the results out.
#pragma once

#include "ffi/gpu/fragments.h"

namespace jaxops::gpu {

// Rows of `kColumns` elements. A row is a line if `kAlongDepth`, and else one depth of all lines.
// One that `kFollowsSums` is the right factor of an earlier result.
template <class T, int kColumns_, bool kAlongDepth_, bool kFollowsSums_ = false>
struct Tile {
  using Element = T;
  static constexpr int kColumns = kColumns_;
  static constexpr bool kAlongDepth = kAlongDepth_, kFollowsSums = kFollowsSums_;
  static_assert(!(kAlongDepth && kFollowsSums));
  // The padding spreads what a fragment reads over all banks: 16 bytes of each of eight rows, but
  // for TF32 across the depth 32 bytes of four, which are neighbours unless it follows sums.
  static constexpr bool kReadsFourRows = std::is_same_v<T, TF32> && !kAlongDepth && !kFollowsSums;
  static constexpr int kStride = kColumns + (kReadsFourRows ? 2 : 1) * kPerChunk<T>;
  static constexpr int kRowBytes = kStride * sizeof(T);

  char* bytes;

  JAXOPS_DEVICE T* row(int i) const { return reinterpret_cast<T*>(bytes) + i * kStride; }
  JAXOPS_DEVICE const T* at(int line, int depth) const {
    return kAlongDepth ? row(line) + depth : row(depth) + line;
  }
};

// The tile for `kLines` by `kDepth` of a factor.
template <class T, int kLines, int kDepth, bool kAlongDepth, bool kFollowsSums = false>
struct FactorTile : Tile<T, kAlongDepth ? kDepth : kLines, kAlongDepth, kFollowsSums> {
  static constexpr int kRows = kAlongDepth ? kLines : kDepth;
  static constexpr int kBytes = kRows * FactorTile::kRowBytes;
};

template <class T, int kLines, int kDepth>
using FollowingTile = FactorTile<T, kLines, kDepth, false, true>;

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
  int row = thread() / kTeam;
  // Eight threads are served at a time. Two teams of four miss each other's banks four rows apart.
  if (kTeam == 4) row = (row & ~7) | (row & 1) << 2 | (row >> 1 & 3);
  JAXOPS_ROLLED
  for (; row < rows; row += threads() / kTeam) body(row, column);
}

// Makes this thread's part of a tile, which has arrived, ready to be multiplied. So TF32 is rounded
// once, and not again by each warp that reads it.
template <class Tile>
JAXOPS_DEVICE void round_own(const Tile& tile, int rows) {
  using T = typename Tile::Element;
  if constexpr (std::is_same_v<T, TF32>) {
    constexpr int kStep = kRowThreads<Tile> * kPerChunk<T>;
    for_own_rows(tile, rows, [&](int row, int column) {
      T* first = tile.row(row) + column;
      JAXOPS_EACH(i, Tile::kColumns / kStep) {
        Chunk<T>::at(first + i * kStep).as_factor().put(first + i * kStep);
      }
    });
  }
}
template <class Tile>
JAXOPS_DEVICE void round_own(const Tile& tile) {
  round_own(tile, Tile::kRows);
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

// Whether rows that lie `stride` apart are all whole and aligned chunks.
template <class T>
JAXOPS_DEVICE bool is_in_chunks(const T* first, Index stride, int width) {
  return (stride | width) % kPerChunk<T> == 0 && Chunk<T>::is_aligned(first);
}

// Stages such rows, in a few instructions a chunk. Those that it does not `keep(row)` become zeros.
template <class Tile, class T, class Keep>
JAXOPS_DEVICE void stage_in_chunks(const Tile& tile, int rows, int width, const T* first,
                                   Index stride, const Keep& keep) {
  for_own_rows(tile, rows, [&](int row, int) {
    stage_chunks<Tile>(tile.row(row), first + row * stride, keep(row) ? width : 0);
  });
}

// The usual case of `stage`. Returns false, and does nothing, unless the rows are in chunks.
template <class Tile, class T>
JAXOPS_DEVICE bool stage_evenly(const Tile& tile, int rows, int count, int width, const T* first,
                                Index stride) {
  if (!is_in_chunks(first, stride, width)) return false;
  stage_in_chunks(tile, rows, width, first, stride, [&](int row) { return row < count; });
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
  static_assert(!Right::kFollowsSums);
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
  static_assert(Right::kFollowsSums);
  constexpr int kSteps = kSide / Path<T>::kDepth;
  JAXOPS_EACH(step, K * kSteps) {
    typename Path<T>::Left a[M];
    JAXOPS_EACH(m, M) a[m] = Path<T>::from_sums(left[m][step / kSteps], step % kSteps);
    multiply_step<T>(sums, a, right, 0, opaque(step * Path<T>::kDepth));
  }
}

// The shared memory through which one warp writes out sums that are `kColumns` wide.
template <int kColumns>
struct Strip {
  static constexpr int kStride = kColumns + 8, kBytes = kSide * kStride * sizeof(float);

  static JAXOPS_DEVICE float* row(int i) {
    return reinterpret_cast<float*>(shared_memory() + warp() * kBytes) + i * kStride;
  }
};

// Calls `write(row, column, floats)` for each chunk of a warp's sums within `rows` and `columns`,
// with neighbouring lanes on neighbouring chunks. No other use of shared memory may be under way.
template <class T, int M, int N, class Write>
JAXOPS_DEVICE void write_out(const Sums<T> (&sums)[M][N], int rows, int columns,
                             const Write& write) {
  using Layout = typename Path<T>::Layout;
  constexpr int kChunks = N * kSide / kPerChunk<T>, kRun = Layout::kRun;
  constexpr Strip<N * kSide> strip;
  JAXOPS_ROLLED
  for (int top = 0; top < M * kSide && top < rows; top += kSide) {
    JAXOPS_EACH(m, M) {
      if (m * kSide != top) continue;
      JAXOPS_EACH(n, N) {
        JAXOPS_EACH(r, Layout::kRows) {
          float* row = strip.row(Layout::row(r)) + n * kSide + Layout::first_column();
          JAXOPS_EACH(run, Layout::kColumns / kRun) {
            Floats<kRun> x;
            JAXOPS_EACH(i, kRun) x[i] = sums[m][n].v[r][run * kRun + i];
            Chunk<float, kRun>::of(x).put(row + Layout::offset(run * kRun));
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
