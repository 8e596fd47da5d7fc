// The gradient of `attention`, GPU.
//
// What:   the weights P come again from the scores and the saved statistics. With g the cotangent,
//             dS = P * (g V^T - sum(g * out))     dV = P^T g     dK = dS^T Q     dQ = dS K
// Tiling: one launch for each gradient, so that each has one writer and no atomics. A block owns
//         some queries or keys of one head, a warp 16 of them, and the others pass by in steps. P
//         and dS never leave the registers.
#include "ffi/gpu/chain.h"
#include "ffi/gpu/instances.h"
#include "ffi/gpu/rows.h"
#include "ffi/ops/attention/gpu.h"
#include "ffi/ops/attention/op.h"

namespace jaxops::gpu {
namespace {

// A query's statistics and its sum(g * out), which one load fetches.
using Note = Chunk<float>;

struct NoteBody {
  static constexpr int kBlocks = 1;
  Tensor cotangent, statistics, notes;

  template <class T, int kHeld>
  JAXOPS_DEVICE void operator()(Index item, const Row<T, kHeld>& row) const {
    float sum = 0.0f;
    row.each([&](Index column, int count, const Floats<kPerChunk<T>>& x) {
      const auto g = Chunk<T>::load(item_of<T>(cotangent, item) + column, count).floats();
      JAXOPS_EACH(i, kPerChunk<T>) sum += x[i] * g[i];
    });
    sum = row.team.sum(sum);
    if (row.is_empty() || row.team.rank() != 0) return;
    const float* own = item_of<float>(statistics, item);
    Note::of({{own[0], own[1], sum, 0.0f}}).store(item_of<float>(notes, item), 4);
  }
};

// Queries with their cotangents, or keys with their values.
struct Side {
  Tensor tokens[2], valid;
  Index count;
};

struct Pass {
  Side own, other;
  Tensor notes, out, d_bias;
  ScoreOperand bias, mask;
  Index heads, widths[2], bias_rows;
  float scale;
  int gives;  // Which of its own side's tokens gets the gradient.
  bool owns_keys, is_causal;
};

template <class T, int kWidth>
struct GradientShape {
  static constexpr int kWarps = kWidth * sizeof(T) <= 256 ? 4 : 2;
  static constexpr int kStep = kIsNvidia && sizeof(T) == 2 ? 32 : 16;
  using Own = Tile<T, kWidth, true>;
  using Other = FactorTile<T, kStep, kWidth, true>;
  using Second = FactorTile<T, kWidth, kStep, false>;

  static constexpr int bytes_for(int warps) {
    return 2 * (Other::kBytes + warps * kSide * Own::kRowBytes) + Second::kBytes;
  }
};

template <class T, int kWidth>
struct GradientTask : GradientShape<T, kWidth> {
  using Shape = GradientShape<T, kWidth>;
  using Layout = typename Path<T>::Layout;
  using Shape::kStep;
  using Middle = Sums<T>[1][kStep / kSide];

  const Pass& p;
  const Index item, head, start, channel;
  float bias_sums[Layout::kRows];

  static JAXOPS_DEVICE int block_rows() { return threads() / kWarp * kSide; }
  JAXOPS_DEVICE Index own_token(int r) const { return start + warp() * kSide + Layout::row(r); }

  // Stages up to `kWidth` channels, from `column` on, of `rows` tokens from `first`.
  template <class Target>
  JAXOPS_DEVICE void stage_tokens(const Target& tile, int rows, const Side& side, int which,
                                  Index first, Index column) const {
    const Index width = p.widths[which];
    const T* data = typed<T>(side.tokens[which][item] + (head * width + column));
    const char* valid = side.valid[item].bytes;
    stage(tile, rows, remaining(side.count, first, rows), remaining(width, column, kWidth),
          [&](int i) {
            return valid && !valid[first + i] ? nullptr : data + (first + i) * p.heads * width;
          });
  }

  // The scores (0), and g V^T (1) unless it gives dV. A head that fits is staged in one go.
  JAXOPS_DEVICE void multiply_sides(Middle (&middle)[2], Index at, bool is_first,
                                    const typename Shape::Second& second) const {
    const int products = 2 - p.gives, own_bytes = block_rows() * Shape::Own::kRowBytes;
    const Index widest = max(p.widths[0], p.widths[1]);
    auto other = [&](int i) {
      return
          typename Shape::Other{{second.bytes + Shape::Second::kBytes + i * Shape::Other::kBytes}};
    };
    auto own = [&](int i) { return typename Shape::Own{other(2).bytes + i * own_bytes}; };
    JAXOPS_ROLLED
    for (Index column = 0; column < widest; column += kWidth) {
      sync_block();
      JAXOPS_ROLLED
      for (int i = 0; i < products; ++i) {
        if (is_first || widest > kWidth)
          stage_tokens(own(i), block_rows(), p.own, i, start, column);
        stage_tokens(other(i), kStep, p.other, i, at, column);
      }
      if (column == 0) stage_tokens(second, kStep, p.other, p.gives, at, channel);
      commit_copies();
      wait_copies<0>();
      sync_block();
      multiply<T, kWidth>(middle[0], own(0), warp() * kSide, other(0), 0);
      if (products == 2) multiply<T, kWidth>(middle[1], own(1), warp() * kSide, other(1), 0);
    }
  }

  // Leaves P or dS in place of the scores.
  JAXOPS_DEVICE void weigh(Middle (&middle)[2], Index at) {
    const float* notes = item_of<float>(p.notes, item) + head * 4;
    const char* valid = (p.owns_keys ? p.own : p.other).valid[item].bytes;
    const Pointer bias = p.bias.tensor[item] + head * p.bias.head_stride;
    const char* mask = (p.mask.tensor[item] + head * p.mask.head_stride).bytes;
    const Pointer d_bias = channel == 0 && p.bias_rows > 1 ? p.d_bias[item] : Pointer{};
    JAXOPS_EACH(r, Layout::kRows) {
      JAXOPS_EACH(n, kStep / kSide) {
        JAXOPS_EACH(c, Layout::kColumns) {
          const Index i = own_token(r), j = at + n * kSide + Layout::column(c);
          const Index query = p.owns_keys ? j : i, key = p.owns_keys ? i : j;
          float& score = middle[0][0][n].v[r][c];
          if (i >= p.own.count || j >= p.other.count) {
            score = 0.0f;
            continue;
          }
          score *= p.scale * kLog2E;
          if (bias) {
            const Index offset = query * p.bias.query_stride + key * p.bias.key_stride;
            score = with_bias(score, load_one(bias + offset, 0, true));
          }
          const bool is_seen =
              !(p.is_causal && key > query) && (!valid || valid[key]) &&
              (!mask || mask[query * p.mask.query_stride + key * p.mask.key_stride]);
          const auto note = Note::at(notes + query * p.heads * 4).floats();
          score = is_seen ? fast_exp2(score - note[0]) * note[1] : 0.0f;
          if (p.gives == 0) score *= middle[1][0][n].v[r][c] - note[2];
          bias_sums[r] += score;
          if (d_bias)
            store<2>(d_bias + ((head * p.other.count + query) * p.own.count + key), 1,
                     {{score, 0.0f}});
        }
        fence_schedule();
      }
    }
  }

  JAXOPS_DEVICE void run() {
    // A causal mask hides whole steps, but a gradient of the bias needs their zeros.
    const bool skips = p.is_causal && !p.d_bias;
    const Index begin = skips && p.owns_keys ? start : 0;
    const Index end =
        skips && !p.owns_keys ? min(p.other.count, start + block_rows()) : p.other.count;
    const typename Shape::Second second{{shared_memory()}};
    Sums<T> results[1][kWidth / kSide] = {};
    JAXOPS_ROLLED
    for (Index at = begin; at < end; at += kStep) {
      Middle middle[2] = {};
      multiply_sides(middle, at, at == begin, second);
      weigh(middle, at);
      multiply<T>(results, middle[0], second);
    }
    sync_block();

    JAXOPS_EACH(r, Layout::kRows) {
      const float sum = Layout::across_row(bias_sums[r], [](float a, float b) { return a + b; });
      if (p.d_bias && p.bias_rows == 1 && channel == 0 && Layout::mate() == 0 &&
          own_token(r) < p.own.count) {
        store<2>(p.d_bias[item] + (head * p.own.count + own_token(r)), 1, {{sum, 0.0f}});
      }
    }
    if (!p.out) return;
    const Index width = p.widths[p.gives], first = start + warp() * kSide;
    const int columns = remaining(width, channel, kWidth);
    T* out = item_of<T>(p.out, item) + head * width + channel;
    write_out<T>(results, remaining(p.own.count, first, kSide), columns, [&](int i, int j, auto x) {
      JAXOPS_EACH(k, kPerChunk<T>) x[k] *= p.gives == 0 ? p.scale : 1.0f;
      Chunk<T>::of(x).store(out + (first + i) * p.heads * width + j, columns - j);
    });
  }
};

template <class T, int kWidth>
struct AttentionGradientKernel {
  using Task = GradientTask<T, kWidth>;
  static constexpr int kThreads = Task::kWarps * kWarp, kBlocks = 2;
  Pass pass;
  Divisor channel_tiles, own_tiles, heads;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index channel = channel_tiles.split(block) * kWidth;
    const Index start = own_tiles.split(block) * Task::block_rows(), head = heads.split(block);
    Task{{}, pass, block, head, start, channel, {}}.run();
  }
};

template <class T, int kWidth>
void launch_pass(const Context& context, const Pass& p, Index items) {
  using Shape = GradientShape<T, kWidth>;
  static_assert(Shape::bytes_for(Shape::kWarps) <= kSharedBytes);
  const int warps = static_cast<int>(min(Shape::kWarps, ceil_div(p.own.count, kSide)));
  const Index tiles = ceil_div(p.own.count, warps * kSide);
  const Index channels = p.out ? ceil_div(p.widths[p.gives], kWidth) : 1;
  const int bytes = static_cast<int>(max(Shape::bytes_for(warps), warps * Strip<kWidth>::kBytes));
  launch(context, AttentionGradientKernel<T, kWidth>{p, channels, tiles, p.heads},
         items * p.heads * tiles * channels, warps * context.warp_size(), bytes);
}

}  // namespace

void run(const AttentionBackward& op, Context& context) {
  require_one_dtype("`q`, `k`, `v`, `out` and their gradients", op.cotangent,
                    {op.q, op.k, op.v, op.out, op.d_q, op.d_k, op.d_v});
  const Tensor none = absent(op.q);
  const Index rows = op.queries * op.heads, e = op.value_width;
  const Tensor notes = context.take_rows(op.q, 4 * rows, DType::kF32);
  if (rows > 0) {
    for_each_row(
        context, with_inner_axis(op.out, rows, e), op.items * rows, e,
        NoteBody{with_inner_axis(op.cotangent, rows, e), with_inner_axis(op.statistics, rows, 2),
                 with_inner_axis(notes, rows, 4)});
  }
  // A bias that is the same for all keys changes no weight.
  const Tensor d_bias = op.bias_columns > 1 ? op.d_bias : none;
  if (op.d_bias && !d_bias) {
    context.zero({op.d_bias.base.bytes,
                  op.items * op.heads * op.bias_rows * byte_width(op.d_bias.base.dtype)});
  }

  const Side queries{{op.q, op.cotangent}, none, op.queries},
      keys{{op.k, op.v}, op.key_valid, op.keys};
  auto pass = [&](bool owns_keys, int gives, const Tensor& out, const Tensor& bias_gradient) {
    if (!out && !bias_gradient) return;
    const Pass p{owns_keys ? keys : queries,
                 owns_keys ? queries : keys,
                 notes,
                 out,
                 bias_gradient,
                 op.bias,
                 op.mask,
                 op.heads,
                 {op.width, e},
                 op.bias_rows,
                 op.scale,
                 gives,
                 owns_keys,
                 op.is_causal};
    with_width(GradientWidths{}, min(max(op.width, e), 128), [&](auto width) {
      with_factor(context, op.cotangent, [&](auto element) {
        launch_pass<decltype(element), decltype(width)::value>(context, p, op.items);
      });
    });
  };
  pass(false, 0, op.d_q, none);
  pass(true, 0, op.d_k, d_bias);
  pass(true, 1, op.d_v, none);
}

}  // namespace jaxops::gpu
