// A window layer, GPU.
//
// What:   any of the stages in op.h, from one read of the maps to one write.
// Tiling: see gpu_tile.h. Weights are read where they lie, through the caches; see patch.h. So they
//         must come rounded, if they are FP8 or TF32. Widths are run-time values, so there is one
//         kernel for each type of factor.
// Teams:  a block has the fewest that hold its channels. Where the blocks would leave processors
//         idle it has the most that fit, which is the *wide* schedule.
#include <cmath>
#include <stdexcept>

#include "ffi/gpu/launch.h"
#include "ffi/ops/window/gpu_block.h"

namespace jaxops::gpu {
namespace {

template <class T>
struct WindowStages : WindowBlockStages<T> {
  using Block = WindowBlockStages<T>;
  using Block::each_own, Block::token, Block::top, Block::factor, Block::to_f16, Block::Block;
  using Block::kIsFp8, Block::kRows, Block::kRun, Block::op, Block::plan;
  using typename Block::Wide;
  using Run = typename Wide::Run;

  struct Grid {
    Index item, first_window;
    WindowAxis down, across;
  };

  // Where a token lies, inside the map or not. Padding of the span or of the tile does not exist.
  struct Spot {
    int y, x;
    bool exists;
  };

  JAXOPS_DEVICE Grid grid() const {
    const auto [item, first_window] = this->origin();
    return {item, first_window, op.axis(1, item), op.axis(0, item)};
  }

  JAXOPS_DEVICE Spot spot(const Grid& g, int index) const {
    Index window = g.first_window + (index >> plan.span_bits);
    const int i = this->in_window(index), row = this->row_in_window(i);
    const bool exists = window < plan.windows && i < op.tokens();
    const int column = static_cast<int>(plan.across.split(window));
    return {g.down.place(static_cast<int>(window), row),
            g.across.place(column, i - row * op.window), exists};
  }

  static JAXOPS_DEVICE bool is_inside(const Grid& g, const Spot& s) {
    return s.exists && g.down.has(s.y) && g.across.has(s.x);
  }

  // This lane's part of a group of a pixel's channels, or zeros. Only FP8 layers mix types.
  static JAXOPS_DEVICE Run read(Pointer map, Index pixel, int width, int group, bool wanted) {
    const int first = group * kGroup + Wide::column(), count = wanted ? width - first : 0;
    if constexpr (kIsFp8) return load_any<kRun>(map + (pixel * width + first), count);
    return Chunk<T, kRun>::load(typed<T>(map) + (pixel * width + first), count).floats();
  }

  static JAXOPS_DEVICE void write(Pointer map, Index pixel, int width, int group, const Run& x) {
    const int first = group * kGroup + Wide::column();
    if constexpr (kIsFp8) return store_any(map + (pixel * width + first), width - first, x);
    Chunk<T, kRun>::of(x).store(typed<T>(map) + (pixel * width + first), width - first);
  }

  // Makes the expanded map the shared factor. Each warp of a team does one corner of every cell.
  JAXOPS_DEVICE void expand(const Grid& g) {
    auto cells = [&](int group) {
      T* first = this->template slot_data<T>(0, 0, 0);
      return SharedLines<T>{first + group * kSide * kGroup, 0, kSide * kGroup};
    };
    JAXOPS_ROLLED
    for (int group = this->warp_; group * kGroup < op.low; group += threads() / kWarp) {
      Wide x;
      JAXOPS_EACH(r, kRows) {
        const Spot s = spot(g, this->token_of(Wide::row(r), 0));
        const Index pixel =
            Index{g.down.coarse_source(s.y)} * (op.columns / 2) + g.across.coarse_source(s.x);
        x.rows[r] = read(op.coarse[g.item], pixel, op.low, group, s.exists);
      }
      x.put(cells(group));
    }
    sync_block();
    const int quadrant = top() / kSide, groups = groups_in(op.channels);
    JAXOPS_ROLLED
    for (int group = this->team(); group < groups; group += this->teams()) {
      this->dense(op.expand, quadrant * groups + group, op.low, cells(0))
          .put(factor(group, 0), [&](int cell) { return this->token_of(cell, quadrant); });
    }
    sync_block();
  }

  JAXOPS_DEVICE void embed() {
    JAXOPS_ROLLED
    for (int layer = 0, inputs = op.features; inputs > 0; inputs = layer++ ? 0 : op.embedded) {
      const bool is_last = layer == 1 || !op.embedded;
      this->share_own(inputs);
      this->sync_teams();
      each_own(is_last ? op.channels : op.embedded, [&](Wide& x, int group) {
        x = this->dense(op.embed[layer], group, inputs);
        x.apply([&](float z) { return to_f16(layer ? z : relu(z)); });
      });
      this->sync_teams();
    }
  }

  // Returns which of this lane's rows are padding.
  JAXOPS_DEVICE int load_tokens(const Grid& g) {
    if (op.low) expand(g);
    const int width = op.features ? op.features : op.channels;
    int blank = 0;
    JAXOPS_EACH(r, kRows) {
      const Spot s = spot(g, token(r));
      const bool is_real = op.border() == Border::kReflected ? s.exists : is_inside(g, s);
      const Index pixel = Index{g.down.source(s.y)} * op.columns + g.across.source(s.x);
      blank |= !is_real << r;
      each_own(width, [&](Wide& x, int group) {
        x.rows[r] = read(op.x[g.item], pixel, width, group, is_real && op.x);
        if (!op.low) return;
        const Run added = Wide::read(factor(group, 0), token(r));
        JAXOPS_EACH(i, kRun) x.rows[r][i] = to_f16(x.rows[r][i] + added[i]);
      });
    }
    embed();
    return blank;
  }

  // The tokens of this warp's window that are no keys.
  JAXOPS_DEVICE uint64_t dropped_keys(const Grid& g) const {
    const bool masks = !kIsFp8 && op.border() == Border::kMasked;
    uint64_t dropped = 0;
    JAXOPS_ROLLED
    for (int first = 0; first < plan.span && (masks || op.tokens() % kSide); first += kWarp) {
      const int i = first + lane();
      const Spot s = spot(g, top() - this->in_window(top()) + i);
      const bool is_beyond = masks && !(g.down.has_padded(s.y) && g.across.has_padded(s.x));
      dropped |= ballot(i < op.table_side() && (i >= op.tokens() || is_beyond)) << first;
    }
    return dropped;
  }

  JAXOPS_DEVICE void store_tokens(const Grid& g) {
    const bool rounds = kIsFp8 && op.rounds_output && op.out.base.dtype != DType::kE4M3;
    const int halves = op.pools;
    JAXOPS_EACH(r, kRows) {
      const Spot s = spot(g, token(r));
      if (!is_inside(g, s) || ((s.y | s.x) & halves)) continue;
      const Index pixel = Index{s.y >> halves} * (op.columns >> halves) + (s.x >> halves);
      each_own(op.outputs, [&](const Wide& x, int group) {
        Run y = x.rows[r];
        if (rounds) y = Chunk<T, kRun>::of(y).floats();
        JAXOPS_EACH(i, kRun) y[i] = to_f16(y[i]);
        write(op.out[g.item], pixel, op.outputs, group, y);
      });
    }
  }

  JAXOPS_DEVICE void merge(const Grid& g) {
    this->share_own(op.outputs);
    sync_block();
    const int groups = groups_in(op.outputs);
    JAXOPS_ROLLED
    for (int group = this->warp_; group * kGroup < op.merged_width; group += threads() / kWarp) {
      Wide x{};
      JAXOPS_ROLLED
      for (int quadrant = 0; quadrant < 4; ++quadrant) {
        x.multiply_slabs(factor(0, 0), this->weights(op.merge, group, quadrant * groups), groups,
                         [&](int cell) { return this->token_of(cell, quadrant); });
      }
      x.add_to_rows(this->bias(op.merge, group));
      if constexpr (kIsFp8) x.apply([](float z) { return round_to_fp8(clip(z, kMergeBound)); });
      JAXOPS_EACH(r, kRows) {
        const Spot s = spot(g, this->token_of(Wide::row(r), 0));
        const Index pixel = Index{s.y / 2} * (op.columns / 2) + s.x / 2;
        if (is_inside(g, s)) write(op.merged[g.item], pixel, op.merged_width, group, x.rows[r]);
      }
    }
  }

  JAXOPS_DEVICE void run() {
    const Grid before = grid();
    const int blank = load_tokens(before);
    if (op.heads) this->run_block(blank, dropped_keys(before));
    const Grid after = grid();
    if (op.out) store_tokens(after);
    if (op.merged_width) merge(after);
  }
};

template <class T>
struct WindowKernel {
  static constexpr int kThreads = WindowTile<T>::kMostTeams * kTeamWarps * kWarp, kBlocks = 1;
  WindowPlan plan;

  JAXOPS_DEVICE void operator()(Index block) const { WindowStages<T>(plan, block).run(); }
};

template <class T>
void launch_window(const Context& context, const WindowLayer& op) {
  const int groups = groups_in(max(max(op.features, op.embedded), max(op.channels, op.outputs)));
  auto fits = [&](int teams) {
    return teams <= WindowTile<T>::kMostTeams &&
           WindowTile<T>::bytes_for(groups, teams) <= kSharedBytes;
  };
  int teams = ceil_div(groups, kOwnGroups);
  // The cells to expand wait in the first team's slots.
  if (op.tokens() > kTileTokens || !fits(teams) || op.low * kSide > 2 * kSlab) {
    throw std::invalid_argument(
        "on a GPU, a window is at most 8 by 8, and a map at most 256 channels wide (128 in f32)");
  }
  if (op.matrix_size > INT32_MAX)
    throw std::invalid_argument("the weights are too large for a GPU");
  const int span = power_of_two_from(max(op.tokens(), kSide), kTileTokens);
  const Index across = op.most_windows(0), windows = across * op.most_windows(1);
  const Index tiles = ceil_div(windows, kTileTokens / span), blocks = op.items * tiles;
  // With scales, or heads wider than a group, the number of teams would change the order of a sum.
  if (op.heads && op.head_width <= kGroup && !op.branch_scales && blocks <= context.processors()) {
    while (fits(teams + 1)) ++teams;
  }
  const bool is_softmax = op.weighting() == Weighting::kSoftmax;
  const float scale = is_softmax ? 1.0f / std::sqrt(static_cast<float>(op.head_width)) : 1.0f;
  const int reciprocal = ceil_div(1 << 16, op.window);
  launch(context,
         WindowKernel<T>{{op, span, __builtin_ctz(span), groups, teams, scale, windows, tiles,
                          across, reciprocal}},
         blocks, teams * kTeamWarps * context.warp_size(), WindowTile<T>::bytes_for(groups, teams));
}

}  // namespace

void run(const WindowLayer& op, Context& context) {
  if (op.rounds_to_fp8()) {
    if (op.matrices.base.dtype != (kIsNvidia ? DType::kF16 : DType::kE4M3))
      throw std::invalid_argument("`matrices` must be f16 on NVIDIA's chips, and else e4m3");
    return launch_window<Fp8>(context, op);
  }
  if (op.matrices.base.dtype == DType::kE4M3)
    throw std::invalid_argument("this kind takes no e4m3");
  require_one_dtype("the maps and `matrices`", op.matrices, {op.x, op.coarse, op.out, op.merged});
  with_factor(context, op.matrices,
              [&](auto element) { launch_window<decltype(element)>(context, op); });
}

}  // namespace jaxops::gpu
