// The block of a window layer, on the residual stream of a `WindowTile`.
//
// Heads, and groups of the hidden layer, are dealt to the teams in rounds. Each team leaves its
// result in its first slot, and then every team adds all those, in order, to its own channels. So
// the number of teams changes no sum's order, and no bit, unless the branches are scaled.
#pragma once

#include "ffi/ops/window/gpu_tile.h"

namespace jaxops::gpu {

template <class T>
struct WindowBlockStages : WindowTile<T> {
  using Tile = WindowTile<T>;
  using Tile::each_own, Tile::sync_teams, Tile::sync_window, Tile::sync_both, Tile::Tile;
  using Tile::kIsFp8, Tile::kRows, Tile::kRun, Tile::op, Tile::plan, Tile::vectors;
  using Tile::team, Tile::teams, Tile::top, Tile::token, Tile::factor, Tile::weights, Tile::dense;
  using typename Tile::Narrow, typename Tile::Soft, typename Tile::Wide;
  using Scores = Narrow[kTeamWarps];

  // Bit `r` of `blank` makes a lane's row zeros after the first norm. Bit `i` of `dropped` leaves
  // token `i` of this warp's window out of its keys.
  JAXOPS_DEVICE void run_block(int blank, uint64_t dropped) {
    normalize(0, op.channels, blank);
    if (pools()) take_shortcut();
    attend(start_branch(0, op.projection), dropped);
    normalize(1, op.outputs, 0);
    feed_forward(start_branch(1, op.down));
  }

 private:
  // The FP8 instance knows these as it is compiled.
  JAXOPS_DEVICE bool is_softmax() const { return !kIsFp8 && op.weighting() == Weighting::kSoftmax; }
  JAXOPS_DEVICE bool is_gelu() const {
    return !kIsFp8 && op.activation() == WindowActivation::kGelu;
  }
  JAXOPS_DEVICE bool is_layer_norm(int which) const {
    return !kIsFp8 && op.norm(which) == WindowNorm::kLayer;
  }
  JAXOPS_DEVICE bool pools() const { return !kIsFp8 && op.pools; }

  JAXOPS_DEVICE SharedLines<T> own_slot() const { return this->slot(0, team(), top()); }

  // Adds the bias of a branch's last layer, and returns the branch's scale.
  JAXOPS_DEVICE float start_branch(int branch, const PackedLayer& last) {
    const float scale =
        op.branch_scales ? load_one(op.branch_scales[this->origin().item], branch, true) : 1.0f;
    each_own(op.outputs,
             [&](Wide& x, int group) { x.add_to_rows(this->bias(last, group), scale); });
    return scale;
  }

  static JAXOPS_DEVICE float sum_across(float x) {
    return Wide::Layout::across_row(x, [](float a, float b) { return a + b; });
  }

  // Each row's sum of `term(x, r)` over `width` channels. The groups' sums meet in shared memory.
  template <class Term>
  JAXOPS_DEVICE Floats<kRows> row_sums(int width, int pass, const Term& term) {
    constexpr int kGroups = kOwnGroups * Tile::kMostTeams;
    float* sums = this->template slot_data<float>(0, 0, top()) + pass * kSide * kGroups;
    each_own(width, [&](const Wide& x, int group) {
      const int count = width - group * kGroup - Wide::column();
      JAXOPS_EACH(r, kRows) {
        float sum = 0.0f;
        JAXOPS_EACH(i, kRun) sum += i < count ? term(x.rows[r][i], r) : 0.0f;
        sum = sum_across(sum);
        if (Wide::column() == 0) sums[group * kSide + Wide::row(r)] = sum;
      }
    });
    sync_teams();
    Floats<kRows> total{};
    JAXOPS_ROLLED
    for (int group = 0; group * kGroup < width; ++group) {
      JAXOPS_EACH(r, kRows) total[r] += sums[group * kSide + Wide::row(r)];
    }
    return total;
  }

  // Makes the norm of the residual stream the shared factor.
  JAXOPS_DEVICE void normalize(int which, int width, int blank) {
    const float share = is_layer_norm(which) ? 1.0f / static_cast<float>(width) : 1.0f;
    Floats<kRows> mean{}, inverse;
    if (is_layer_norm(which)) mean = row_sums(width, 0, [&](float x, int) { return x * share; });
    JAXOPS_EACH(r, kRows) inverse[r] = 1.0f;
    if (op.norm(which) != WindowNorm::kGain) {
      inverse = row_sums(width, 1, [&](float x, int r) { return (x - mean[r]) * (x - mean[r]); });
      JAXOPS_EACH(r, kRows) inverse[r] = fast_rsqrt(inverse[r] * share + op.eps);
    }
    each_own(width, [&](Wide x, int group) {
      const float* gains = vectors + op.norms[which] + group * kGroup;
      const auto gain = Wide::read(gains), shift = Wide::read(gains + groups_in(width) * kGroup);
      JAXOPS_EACH(r, kRows) {
        JAXOPS_EACH(i, kRun) {
          const float y = (x.rows[r][i] - mean[r]) * inverse[r] * gain[i] + shift[i];
          x.rows[r][i] = blank >> r & 1 ? 0.0f : y;
        }
      }
      x.put(factor(group, top()));
    });
    sync_both();
  }

  // Each token's maximum over its cell, of what the team has in its first slot.
  JAXOPS_DEVICE Wide pool_slot() const {
    Wide peak;
    peak.apply([](float) { return -kInfinity; });
    sync_window();
    const int first = uniform(top());  // Or the mates would take registers throughout.
    JAXOPS_ROLLED
    for (int quadrant = 0; quadrant < 4; ++quadrant) {
      JAXOPS_EACH(r, kRows) {
        const int mate = this->cell_mate(first + Wide::row(r), quadrant);
        const auto x = Wide::read(this->slot(0, team(), 0), mate);
        JAXOPS_EACH(i, kRun) peak.rows[r][i] = larger(x[i], peak.rows[r][i]);
      }
    }
    sync_window();
    return peak;
  }

  // Makes the pooled shortcut the residual stream. A cell's four tokens are then alike.
  JAXOPS_DEVICE void take_shortcut() {
    JAXOPS_ROLLED
    for (int i = 0; i < kOwnGroups; ++i) {
      const int group = team() + i * teams();
      dense(op.shortcut, group * kGroup < op.outputs ? group : 0, op.channels).put(own_slot());
      this->own[0] = this->own[1];
      this->own[1] = pool_slot();
    }
  }

  // Adds the first `count` teams' slots, times a layer's input groups `first`, `first + step`, ...
  JAXOPS_DEVICE void add_slots(const PackedLayer& layer, int first, int step, int count,
                               float scale) {
    each_own(op.outputs, [&](Wide& x, int group) {
      auto add_product = [&](Wide& sums) {
        sums.multiply_slabs(this->slot(0, 0, top()), weights(layer, group, first, step),
                            count < teams() ? count : teams());
      };
      if (!op.branch_scales) return add_product(x);
      Wide term{};
      add_product(term);
      JAXOPS_EACH(r, kRows)
        JAXOPS_EACH(i, kRun) x.rows[r][i] += scale * term.rows[r][i];
    });
    sync_teams();
  }

  // Calls `body(patch, first_key)` for each 16 keys of this warp's window.
  template <class Tiles, class Body>
  JAXOPS_DEVICE void each_key_tile(Tiles& scores, const Body& body) const {
    JAXOPS_EACH(tile, kTeamWarps) {
      if (tile * kSide < op.tokens()) body(scores[tile], tile * kSide);
    }
  }

  // Calls `body(score, r)` for each of this lane's.
  template <class Body>
  JAXOPS_DEVICE void each_score(Scores& scores, const Body& body) const {
    each_key_tile(scores, [&](Narrow& s, int) {
      JAXOPS_EACH(r, kRows)
        JAXOPS_EACH(i, Narrow::kRun) body(s.rows[r][i], r);
    });
  }

  JAXOPS_DEVICE void mask(Scores& scores, uint64_t dropped, float value) const {
    if (dropped == 0) return;
    each_key_tile(scores, [&](Narrow& s, int key) {
      const int bits = uniform(static_cast<int>(dropped >> key & 0xffff)) >> Narrow::column();
      JAXOPS_EACH(r, kRows)
        JAXOPS_EACH(i, Narrow::kRun) s.rows[r][i] = bits >> i & 1 ? value : s.rows[r][i];
    });
  }

  JAXOPS_DEVICE void weigh(Scores& scores, uint64_t dropped) const {
    Floats<kRows> peak, total{};
    if (is_softmax()) {
      mask(scores, dropped, -kInfinity);
      JAXOPS_EACH(r, kRows) peak[r] = -kInfinity;
      each_score(scores, [&](float s, int r) { peak[r] = fmaxf(peak[r], s); });
      JAXOPS_EACH(r, kRows) {
        peak[r] = Wide::Layout::across_row(peak[r], [](float a, float b) { return fmaxf(a, b); });
      }
      each_score(scores, [&](float& s, int r) { s = fast_exp2((s - peak[r]) * kLog2E); });
    } else {
      each_score(scores, [](float& s, int) {
        using Fit = L2Exponential;
        const float t = clip(s, Fit::kBound),
                    power = t * (1.0f - Fit::kCubic * t * t) - Fit::kShift;
        s = kIsFp8 ? fp8_exponential(round_to_f16(s)) : fast_exp2(power);
      });
      mask(scores, dropped, 0.0f);
    }
    each_score(scores, [&](float s, int r) { total[r] += s; });
    JAXOPS_EACH(r, kRows) total[r] = 1.0f / sum_across(total[r]);
    each_score(scores, [&](float& s, int r) { s *= total[r]; });
  }

  // Scales the scores first.
  JAXOPS_DEVICE void add_table(Scores& scores, int head) const {
    const int side = op.table_side(), query = this->in_window(top());
    const bool has_rows = op.table && query < side;
    const float* table =
        item_of<float>(op.table, this->origin().item) + (head * side + query) * side;
    each_key_tile(scores, [&](Narrow& s, int key) {
      JAXOPS_EACH(r, kRows) {
        typename Narrow::Run terms{};
        if (has_rows) terms = Narrow::read(table + Narrow::row(r) * side + key);
        JAXOPS_EACH(i, Narrow::kRun) s.rows[r][i] = s.rows[r][i] * plan.query_scale + terms[i];
      }
    });
  }

  // The part of a slot that belongs to the 16 tokens from `first` on. Their values wait in the
  // second slot, transposed.
  JAXOPS_DEVICE ShortLines<Soft> short_lines(int which, int first) const {
    return {{}, this->template slot_data<Soft>(which, team(), first)};
  }

  // A head wider than a group passes through the slots a group at a time.
  JAXOPS_DEVICE void attend(float scale, uint64_t dropped) {
    const int chunks = groups_in(op.head_width), inner = op.heads * chunks;
    const int first_key = top() - this->in_window(top());
    const int key_slot = op.parts == 3;  // Or the queries are the keys.
    JAXOPS_ROLLED
    for (int round = 0; round < op.heads; round += teams()) {
      const int head = round + team();
      const bool is_active = head < op.heads;
      Scores scores = {};
      JAXOPS_ROLLED
      for (int chunk = 0; chunk < chunks && op.parts > 1; ++chunk) {
        JAXOPS_ROLLED
        for (int part = 0; part <= key_slot && is_active; ++part) {
          dense(op.qkv, part * inner + head * chunks + chunk, op.channels)
              .put(this->slot(part, team(), top()));
        }
        if (pools()) pool_slot().put(own_slot());
        sync_window();
        each_key_tile(scores, [&](Narrow& s, int key) {
          if (!is_active) return;
          s.multiply(own_slot(), this->slot(key_slot, team(), first_key + key));
        });
        sync_window();
      }
      if (is_active) add_table(scores, head);
      if (is_active && op.parts > 1) weigh(scores, dropped);
      Chunk<Soft, Narrow::kRun> shares[kTeamWarps][kRows];  // They take fewer registers.
      JAXOPS_EACH(tile, kTeamWarps)
        JAXOPS_EACH(r, kRows) shares[tile][r] = scores[tile].template rounded<Soft>(r);

      JAXOPS_ROLLED
      for (int chunk = 0; chunk < chunks; ++chunk) {
        if (is_active) {
          dense(op.qkv, (op.parts - 1) * inner + head * chunks + chunk, op.channels)
              .put_transposed(short_lines(1, top()));
        }
        sync_window();
        if (is_active) {
          Wide mixed{};
          each_key_tile(shares, [&](const auto& p, int key) {
            mixed.multiply_result(p, short_lines(1, first_key + key), short_lines(0, top()));
          });
          mixed.put(own_slot());
        }
        sync_both();
        add_slots(op.projection, round * chunks + chunk, chunks, op.heads - round, scale);
      }
    }
  }

  JAXOPS_DEVICE void feed_forward(float scale) {
    const int groups = groups_in(op.hidden);
    JAXOPS_ROLLED
    for (int round = 0; round < groups; round += teams()) {
      if (round + team() < groups) {
        Wide hidden = dense(op.up, round + team(), op.outputs);
        if (is_gelu()) {
          JAXOPS_EACH(r, kRows) activate(Activation::kGelu, hidden.rows[r].v);
        } else {
          hidden.apply([](float z) {
            const float c = fminf(fmaxf(z, -SoftGate::kBound), SoftGate::kBound);
            return z * (0.5f + c * (SoftGate::kLinear - SoftGate::kSquare * fabsf(c)));
          });
        }
        hidden.put(own_slot());
      }
      sync_teams();
      add_slots(op.down, round, 1, groups - round, scale);
    }
  }
};

}  // namespace jaxops::gpu
