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
  int span, span_bits, factor_groups, teams;
  float query_scale;
  Index windows;
  Divisor tiles, across;
  int window_reciprocal;  // i / window is i * this >> 16, for the tokens of a tile.
};

template <class T>
struct WindowTile {
  static constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;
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
  T* matrices;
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

  JAXOPS_DEVICE int teams() const { return plan.teams; }
  JAXOPS_DEVICE int team() const { return warp_ / kTeamWarps; }
  // This warp's first token, and the one in a lane's row `r`.
  JAXOPS_DEVICE int top() const { return warp_ % kTeamWarps * kSide; }
  JAXOPS_DEVICE int token(int r) const { return top() + Wide::row(r); }

  // From a group on, and from token `first` on.
  static JAXOPS_DEVICE SharedLines<T> factor(int group, int first) {
    return {reinterpret_cast<T*>(shared_memory()) + group * kSlab + first * kGroup, first, kSlab};
  }
  // From token `first` on. A token's place does not depend on the type that it is used for.
  template <class Element>
  JAXOPS_DEVICE Element* slot_data(int which, int team, int first) const {
    Soft* slots = reinterpret_cast<Soft*>(factor(plan.factor_groups, 0).data);
    return reinterpret_cast<Element*>(slots + (2 * team + which) * kSlab + first * kGroup);
  }
  // The next slab is the next team's.
  JAXOPS_DEVICE SharedLines<T> slot(int which, int team, int first) const {
    return {slot_data<T>(which, team, first), first, 2 * kSlab * sizeof(Soft) / sizeof(T)};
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
    each_own(width, [&](const Wide& x, int group) { x.put(factor(group, top())); });
  }

  // A group of a layer's outputs, for every `step`th group of its inputs from `input` on.
  JAXOPS_DEVICE GlobalLines<T> weights(const PackedLayer& layer, int group, int input = 0,
                                       int step = 1) const {
    const unsigned slab = static_cast<unsigned>(layer.lines) * kGroup;
    return {
        {},
        matrices + (static_cast<unsigned>(layer.matrix) + input * slab + group * kGroup * kGroup),
        static_cast<int>(step * slab)};
  }

  JAXOPS_DEVICE typename Wide::Run bias(const PackedLayer& layer, int group) const {
    return Wide::read(vectors + layer.bias + group * kGroup);
  }

  // A group of a layer's outputs. The bias comes last: as the first sums, it would be in the wrong
  // registers for the matrix instructions.
  JAXOPS_DEVICE Wide dense(const PackedLayer& layer, int group, int inputs,
                           const SharedLines<T>& x) const {
    Wide sums{};
    sums.multiply_slabs(x, weights(layer, group), groups_in(inputs));
    sums.add_to_rows(bias(layer, group));
    return sums;
  }
  // For this warp's tokens of the shared factor.
  JAXOPS_DEVICE Wide dense(const PackedLayer& layer, int group, int inputs) const {
    return dense(layer, group, inputs, factor(0, top()));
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
