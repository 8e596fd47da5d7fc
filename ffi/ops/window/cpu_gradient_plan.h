// The memory of one tile of cpu_gradient.h.
#pragma once

#include "ffi/ops/window/op.h"

namespace jaxops::JAXOPS_VARIANT {

constexpr int kTileTokens = 64;

// Where each intermediate lies in a tile's memory.
struct TilePlan {
  struct Spot {
    int offset, stride;
  };
  int windows, channels, head, inner, mixed, hidden, side;  // The widths are padded.
  int size = 0;
  Spot x, g, work, branch, standard[2], normed[2], qkv, d_qkv, attended, d_attended, up, slopes;
  Spot weights, weight_slopes, d_scores, keys, notes;

  explicit TilePlan(const WindowLayer& op)
      : windows(static_cast<int>(max(kTileTokens / op.tokens(), 1))),
        channels(static_cast<int>(round_up(op.channels, kGroup))),
        head(static_cast<int>(round_up(op.head_width, kGroup))),
        inner(op.heads * head),
        mixed(op.parts * inner),
        hidden(static_cast<int>(round_up(op.hidden, kGroup))),
        side(op.table_side()) {
    const int rows = windows * op.tokens();
    auto take = [&](int height, int stride) {
      size += height * stride;
      return Spot{size - height * stride, stride};
    };
    // An odd number of cache lines apart, so that a column does not fall into one cache set.
    auto tokens = [&](int width) { return take(rows, width + 16); };
    x = tokens(channels), g = tokens(channels), work = tokens(channels), branch = tokens(channels);
    for (int i = 0; i < 2; ++i) standard[i] = tokens(channels), normed[i] = tokens(channels);
    qkv = take(rows + 16, mixed + 16);  // A transposition reads whole squares.
    d_qkv = tokens(mixed);
    attended = tokens(inner), d_attended = tokens(inner);
    up = tokens(hidden), slopes = tokens(hidden);
    weights = take(op.heads * rows, side);
    weight_slopes = op.weighting() == Weighting::kSoftmax ? weights : take(op.heads * rows, side);
    d_scores = take(rows, side);
    keys = take(windows, side);
    notes = take(4, static_cast<int>(round_up(rows, 16)));
  }

  JAXOPS_INLINE Index tiles(const WindowLayer& op) const {
    return ceil_div(Index{op.most_windows(0)} * op.most_windows(1), windows);
  }
};

}  // namespace jaxops::JAXOPS_VARIANT
