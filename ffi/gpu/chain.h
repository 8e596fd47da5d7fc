// Two products in a row, f(rows x first) x second, whose middle stays in registers. Attention and
// the MLP are both this.
//
// Tiling: a block keeps its rows in shared memory, and each warp the results of 16 or 32 of them
//         in registers. The middle axis passes by in steps. A step's second factor arrives during
//         its first product, and the next step's first factor during its second.
#pragma once

#include <utility>

#include "ffi/gpu/tile.h"

namespace jaxops::gpu {

// Rows are up to `kInputs` wide, and results up to `kOutputs`.
template <class T, int kInputs_, int kOutputs_, bool kFirstAlongDepth>
struct Chain {
  static constexpr int kInputs = kInputs_, kOutputs = kOutputs_;
  static constexpr int kRowBytes = kInputs * sizeof(T);
  // The largest sizes whose sums fit the registers, and whose tiles fit shared memory. Two
  // fragments a warp halve its reads of the factors, which would otherwise bound a half-precision
  // product; on AMD's RDNA chips they would spill, as would the longest step.
  static constexpr int kDown = kIsNvidia && sizeof(T) == 2 && kInputs <= 96 ? 2 : 1;
  static constexpr int kWarps = kRowBytes <= 512 ? 4 : 2;
  static constexpr int kStep = kIsNvidia && kRowBytes <= 128     ? 64
                               : sizeof(T) == 2 || kInputs <= 96 ? 32
                                                                 : 16;
  static constexpr int kWarpRows = kDown * kSide;

  using Layout = typename Path<T>::Layout;
  using Rows = Tile<T, kInputs, true>;
  using First = FactorTile<T, kStep, kInputs, kFirstAlongDepth>;
  using Second = FollowingTile<T, kOutputs, kStep>;
  using Middle = Sums<T>[kDown][kStep / kSide];
  using Results = Sums<T>[kDown][kOutputs / kSide];

  // A block with few rows is launched with fewer warps.
  static int warps_for(Index rows) { return min(kWarps, ceil_div(rows, kWarpRows)); }
  static constexpr int bytes_for(int warps) {
    const int tiles = First::kBytes + Second::kBytes + warps * kWarpRows * Rows::kRowBytes;
    return tiles > warps * Strip<kOutputs>::kBytes ? tiles : warps * Strip<kOutputs>::kBytes;
  }

  static JAXOPS_DEVICE int block_rows() { return threads() / kWarp * kWarpRows; }
  static JAXOPS_DEVICE int top() { return warp() * kWarpRows; }

  // `task` has
  //   begin, end   of the middle axis
  //   next(at)     the first step from `at` on that has work, the same in all threads
  //   stage_rows(tile), stage_first(tile, at), stage_second(tile, at)
  //   transform(middle, results, at)
  // Afterwards, shared memory is free for `write_out`.
  template <class Task>
  static JAXOPS_DEVICE void run(Task& task, Results& results) {
    const First first{{shared_memory()}};
    const Second second{{first.bytes + First::kBytes}};
    const Rows rows{second.bytes + Second::kBytes};
    Index at = task.next(task.begin);
    task.stage_rows(rows);
    if (at < task.end) task.stage_first(first, at);
    commit_copies();
    wait_copies<0>();
    round_own(rows, block_rows());
    JAXOPS_ROLLED
    while (true) {
      wait_copies<0>();
      if (at < task.end) round_own(first);
      sync_block();
      if (at >= task.end) return;
      task.stage_second(second, at);
      commit_copies();
      Middle middle = {};
      multiply<T, kInputs>(middle, rows, top(), first, 0);

      wait_copies<0>();
      round_own(second);
      sync_block();
      const Index next = task.next(at + kStep);
      if (next < task.end) task.stage_first(first, next);
      commit_copies();
      task.transform(middle, results, at);
      multiply<T>(results, middle, second);
      at = next;
    }
  }
};

// Calls `body` with the least of `kWidths` that holds `width`, as an integral constant. Returns
// whether there is one.
template <int... kWidths, class Body>
bool with_width(std::integer_sequence<int, kWidths...>, Index width, const Body& body) {
  return ((width <= kWidths && (body(std::integral_constant<int, kWidths>{}), true)) || ...);
}

}  // namespace jaxops::gpu
