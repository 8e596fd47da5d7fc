// What the stages of the GPU's window layer share: a block's 64 tokens, and who holds what of them.
//
// A *team* is four warps, each with 16 of the tokens. Those are one window, or two or four smaller
// ones; a window's tokens are padded to its `span`. A block has one to four teams, which deal out
// groups of 32 channels in turn. Each keeps its groups of the residual stream in registers, as f32.
//
// Shared memory holds the factor that the next layers read, as [groups, 64 tokens, 32], and two
// *slots* of [64 tokens, 32] for each team.
#pragma once

#include "ffi/gpu/index.h"
#include "ffi/gpu/math.h"
#include "ffi/gpu/patch.h"
#include "ffi/ops/window/op.h"

namespace jaxops::gpu {

constexpr int kTileTokens = 64, kTeamWarps = kTileTokens / kSide;
constexpr int kOwnGroups = 2;  // More would not leave a warp the registers for its scores.
constexpr int kSlab = kTileTokens * kGroup;

JAXOPS_INLINE int groups_in(int width) { return (width + kGroup - 1) / kGroup; }

// What the host works out.
struct WindowPlan {
  WindowLayer op;
  int span, span_bits, factor_groups;
  float query_scale;
  Index windows;
  Divisor tiles, across;
  int window_reciprocal;  // i / window is i * this >> 16, for the tokens of a tile.
};

template <class T>
struct WindowTile {
  static constexpr bool kIsFp8 = std::is_same_v<T, E4M3>;
  using Soft = std::conditional_t<kIsFp8, F16, T>;  // The type of attention's weights and values.
  using Wide = Patch<Path<Multiplied<T>>, 2>;
  using Narrow = Patch<Path<Multiplied<T>>, 1>;
  static constexpr int kMostTeams = sizeof(T) == 4 ? 2 : 4;
  static constexpr int kRows = Wide::kRows, kRun = Wide::kRun;

  static constexpr int bytes_for(int factor_groups, int teams) {
    return kSlab * (factor_groups * sizeof(T) + 2 * teams * sizeof(Soft));
  }

  const WindowPlan& plan;
  const WindowLayer& op;
  const unsigned warp_ = uniform(warp());
  const Index block;
  const T* matrices;
  const float* vectors;
  Wide own[kOwnGroups];

  JAXOPS_DEVICE WindowTile(const WindowPlan& plan_, Index block_)
      : plan(plan_),
        op(plan_.op),
        block(block_),
        matrices(item_of<T>(op.matrices, origin().item)),
        vectors(item_of<float>(op.vectors, origin().item)) {}

  struct Origin {
    Index item, first_window;
  };
  // Worked out afresh each time, since the block's registers are all in use.
  JAXOPS_DEVICE Origin origin() const {
    Index item = block + uniform(0);
    const Index tile = plan.tiles.split(item);
    return {item, tile * (kTileTokens >> plan.span_bits)};
  }

  static JAXOPS_DEVICE int teams() { return threads() / (kTeamWarps * kWarp); }
  JAXOPS_DEVICE int team() const { return warp_ / kTeamWarps; }
  // This warp's first token, and the one in a lane's row `r`.
  JAXOPS_DEVICE int top() const { return warp_ % kTeamWarps * kSide; }
  JAXOPS_DEVICE int token(int r) const { return top() + Wide::row(r); }

  static JAXOPS_DEVICE T* factor(int group) {
    return reinterpret_cast<T*>(shared_memory()) + group * kSlab;
  }
  // From token `first` on. A token's place does not depend on the type that it is used for.
  template <class Element>
  JAXOPS_DEVICE Element* slot(int which, int team, int first) const {
    Soft* slots = reinterpret_cast<Soft*>(factor(plan.factor_groups));
    return reinterpret_cast<Element*>(slots + (2 * team + which) * kSlab + first * kGroup);
  }

  // Waits for the warps that have the same tokens, for those of the same window, or for both.
  JAXOPS_DEVICE void sync_teams() const { sync(teams() > 1); }
  JAXOPS_DEVICE void sync_window() const { sync(plan.span > kSide); }
  JAXOPS_DEVICE void sync_both() const { sync(teams() > 1 || plan.span > kSide); }
  static JAXOPS_DEVICE void sync(bool others) { others ? sync_block() : sync_warp(); }

  // Calls `body(patch, group)` for this warp's share of `width` channels.
  template <class Body>
  JAXOPS_DEVICE void each_own(int width, const Body& body) {
    JAXOPS_EACH(i, kOwnGroups) {
      const int group = team() + i * teams();
      if (group * kGroup < width) body(own[i], group);
    }
  }

  JAXOPS_DEVICE void share_own(int width) {
    each_own(width, [&](const Wide& x, int group) { x.put(factor(group) + top() * kGroup); });
  }

  // A layer's lines from `line` on, for one group of its inputs.
  JAXOPS_DEVICE const T* weights(const PackedLayer& layer, int input, int line) const {
    return matrices + (static_cast<unsigned>(layer.matrix) +
                       (input * static_cast<unsigned>(layer.lines) + line) * kGroup);
  }

  JAXOPS_DEVICE Wide bias(const PackedLayer& layer, int group) const {
    return Wide::of_rows(Wide::read(vectors + layer.bias + group * kGroup));
  }

  // A group of a layer's outputs, for the tokens `line(r)` of the shared factor.
  template <class Line>
  JAXOPS_DEVICE Wide dense(const PackedLayer& layer, int group, int inputs,
                           const Line& line) const {
    Wide sums = bias(layer, group);
    JAXOPS_ROLLED
    for (int input = 0; input * kGroup < inputs; ++input) {
      sums.template multiply<kGroup>(factor(input), line, weights(layer, input, group * kGroup));
    }
    return sums;
  }
  JAXOPS_DEVICE Wide dense(const PackedLayer& layer, int group, int inputs) const {
    return dense(layer, group, inputs, [&](int r) { return token(r); });
  }

  JAXOPS_DEVICE int in_window(int token) const { return token & (plan.span - 1); }
  JAXOPS_DEVICE int row_in_window(int i) const { return i * plan.window_reciprocal >> 16; }

  // The token in a corner of the 2x2 cell that `token` is in.
  JAXOPS_DEVICE int cell_mate(int token, int quadrant) const {
    const int i = in_window(token), row = row_in_window(i);
    if (i >= op.tokens()) return token;
    return token + (quadrant / 2 - row % 2) * op.window + quadrant % 2 - i % 2;
  }

  // The token in a corner of one of the tile's 16 cells. Padding cells cover the padding tokens.
  JAXOPS_DEVICE int token_of(int cell, int quadrant) const {
    const int i = in_window(4 * cell) / 4, row = row_in_window(2 * i);
    if (4 * i >= op.tokens()) return 4 * cell + quadrant;
    return 4 * cell - 2 * i + (row + quadrant / 2) * op.window + quadrant % 2;
  }

  static JAXOPS_DEVICE float to_f16(float x) { return kIsFp8 ? round_to_f16(x) : x; }
};

}  // namespace jaxops::gpu
