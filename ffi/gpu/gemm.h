// The one matrix-product kernel.
//
// Tiling: a block makes 128 x 128 results, and each of its eight warps 32 x 64 of them. The depth
//         passes through shared memory 64 bytes at a time, in three stages, so two are on their way
//         while one is multiplied.
//
// A `Problem` is a batch of products. It has `kLeftAlongDepth` and `kRightAlongDepth`, which say
// how its factors lie in memory, the kernel's `kBlocks`, a `Note` that it keeps in shared memory
// for each row, and a class `Task<T>`, made by every thread from (problem, corner, notes), with
//   depth
//   stage(left, right, first, count)   starts to fill the tiles with `count` of depth from `first`
//   adjust(left, first, count)         may change this thread's part of a tile that has arrived
//   write(row, column, count, floats)  takes results
#pragma once

#include "ffi/gpu/index.h"
#include "ffi/gpu/launch.h"
#include "ffi/gpu/math.h"
#include "ffi/gpu/tile.h"

namespace jaxops::gpu {

constexpr int kGemmSide = 128;

// Where a block's results lie, and how many there are.
struct Corner {
  Index product, row, column;
  int rows, columns;
};

template <class T, class Problem>
struct Gemm {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarp, kBlocks = Problem::kBlocks;
  static constexpr int kDepth = 4 * kPerChunk<T>, kStages = 3;
  static constexpr int kDown = 2, kAcross = 4;  // A warp's fragments.
  using Left = FactorTile<T, kGemmSide, kDepth, Problem::kLeftAlongDepth>;
  using Right = FactorTile<T, kGemmSide, kDepth, Problem::kRightAlongDepth>;
  using Note = typename Problem::Note;
  static constexpr int kStageBytes = Left::kBytes + Right::kBytes;
  static constexpr int kTileBytes = kStages * kStageBytes;
  static constexpr int kBytes = kTileBytes + kGemmSide * sizeof(Note);
  static_assert(kBytes <= kSharedBytes && kWarps * Strip<kAcross * kSide>::kBytes <= kTileBytes);

  Problem problem;
  Index rows, columns;
  Divisor row_tiles, column_tiles;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index column = column_tiles.split(block) * kGemmSide;
    const Index row = row_tiles.split(block) * kGemmSide;
    const Corner corner{block, row, column, remaining(rows, row, kGemmSide),
                        remaining(columns, column, kGemmSide)};
    const typename Problem::template Task<T> task(
        problem, corner, reinterpret_cast<Note*>(shared_memory() + kTileBytes));
    sync_block();

    const int top = warp() % 4 * kDown * kSide, start = warp() / 4 * kAcross * kSide;
    const bool has_results = top < corner.rows && start < corner.columns;
    auto left = [](int slot) { return Left{{shared_memory() + slot * kStageBytes}}; };
    auto right = [&](int slot) { return Right{{left(slot).bytes + Left::kBytes}}; };
    constexpr int kAhead = (kStages - 1) * kDepth;
    Sums<T> sums[kDown][kAcross] = {};
    int filling = 0;
    JAXOPS_ROLLED
    for (Index first = -kAhead; first < task.depth; first += kDepth) {
      const int ready = filling + 1 == kStages ? 0 : filling + 1;
      if (first >= 0) {
        wait_copies<kStages - 2>();
        task.adjust(left(ready), first, remaining(task.depth, first, kDepth));
        round_own(left(ready));
        round_own(right(ready));
        sync_block();
      }
      if (const int count = remaining(task.depth, first + kAhead, kDepth)) {
        task.stage(left(filling), right(filling), first + kAhead, count);
      }
      commit_copies();
      if (first >= 0 && has_results) {
        multiply<T, kDepth>(sums, left(ready), top, right(ready), start);
      }
      filling = ready;
    }
    sync_block();
    if (!has_results) return;
    write_out<T>(sums, corner.rows - top, corner.columns - start, [&](int i, int j, auto x) {
      task.write(top + i, start + j, corner.columns - start - j, x);
    });
  }
};

// Runs `products` products with `rows` by `columns` results, of factors with the type of `factor`.
template <class Problem>
void run_gemm(const Context& context, const Tensor& factor, const Problem& problem, Index products,
              Index rows, Index columns) {
  const Index down = ceil_div(rows, kGemmSide), across = ceil_div(columns, kGemmSide);
  with_factor(context, factor, [&](auto element) {
    using Kernel = Gemm<decltype(element), Problem>;
    launch(context, Kernel{problem, rows, columns, down, across}, products * down * across,
           Kernel::kWarps * context.warp_size(), Kernel::kBytes);
  });
}

// What follows a layer's product. With a `cotangent`, it writes the gradient of the product
// instead.
struct Epilogue {
  Tensor bias, residual, cotangent, out;
  Activation activation;

  Epilogue grouped(const Grouping& by) const {
    return {by(bias), by(residual), by(cotangent), by(out), activation};
  }

  // `x` belongs `offset + column` elements into the item's result.
  template <int N>
  JAXOPS_DEVICE void write(Index item, Index offset, Index column, int count, Floats<N> x) const {
    if (bias) add(x, bias[item] + column, count);
    if (cotangent) {
      const Floats<N> y = load<N>(cotangent[item] + (offset + column), count);
      JAXOPS_EACH(i, N) x[i] = y[i] * slope(activation, x[i]);
    } else {
      activate(activation, x.v);
    }
    if (residual) add(x, residual[item] + (offset + column), count);
    store(out[item] + (offset + column), count, x);
  }
};

}  // namespace jaxops::gpu
