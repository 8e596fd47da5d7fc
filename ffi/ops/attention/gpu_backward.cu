// The gradient of `attention`, GPU.
//
// What:   the weights P come again from the scores and the saved statistics. With g the cotangent,
//             dS = P * (g V^T - sum(g * out))     dV = P^T g     dK = dS^T Q     dQ = dS K
// Tiling: a block owns some queries or some keys of one head, a warp 16 of them, and the others
//         pass by in steps, through two buffers. So each gradient has one writer and no atomics, at
//         the price of seven products in place of five: S, dS and dQ for the queries, and S, dS, dV
//         and dK for the keys. P and dS never leave the registers.
// Pieces: a head that is too wide for that passes through one buffer in pieces, and each piece of
//         the gradients has blocks of its own.
#include <stdexcept>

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

// Queries and their cotangents, or keys and their values; and the gradients of those, if any.
struct Side {
  Tensor tokens[2], gradients[2], valid;
  Index count;
  Divisor tiles;
  Index blocks;
};

struct Problem {
  Side queries, keys;
  Tensor notes, d_bias;
  ScoreOperand bias, mask;
  Index heads, widths[2], bias_rows;
  float scale;
  bool is_causal;
};

template <class T, int kWidth, bool kInPieces>
struct GradientShape {
  static constexpr int kRowBytes = kWidth * sizeof(T), kWarps = kRowBytes <= 256 ? 4 : 2;
  static constexpr int kStep = !kIsNvidia || kRowBytes > 192 ? 16 : kRowBytes > 64 ? 32 : 64;
  using Own = Tile<T, kWidth, true>;
  using Other = FactorTile<T, kStep, kWidth, true>;
  using Following = FollowingTile<T, kWidth, kStep>;  // Another view of an `Other`.
  static_assert(Following::kBytes == Other::kBytes);

  // A buffer has two tiles of the other side, and their notes if those are queries.
  static constexpr int kBufferBytes = 2 * Other::kBytes + kStep * sizeof(Note);
  static constexpr int kPassingBytes = (kInPieces ? 1 : 2) * kBufferBytes;

  static constexpr int bytes_for(int warps) {
    const int tiles = kPassingBytes + 2 * warps * kSide * Own::kRowBytes;
    return tiles > warps * Strip<kWidth>::kBytes ? tiles : warps * Strip<kWidth>::kBytes;
  }
};

// The rows of its scores are the block's own tokens.
template <class T, int kWidth, bool kInPieces>
class GradientTask {
  using Shape = GradientShape<T, kWidth, kInPieces>;
  using Layout = typename Path<T>::Layout;
  static constexpr int kStep = Shape::kStep;
  using Middle = Sums<T>[1][kStep / kSide];
  using Results = Sums<T>[1][kWidth / kSide];

 public:
  static JAXOPS_DEVICE int block_rows() { return threads() / kWarp * kSide; }

  JAXOPS_DEVICE GradientTask(const Problem& problem, bool owns_keys, Index item, Index head,
                             Index start, Index channel)
      : p_(problem),
        own_(owns_keys ? p_.keys : p_.queries),
        other_(owns_keys ? p_.queries : p_.keys),
        owns_keys_(owns_keys),
        item_(item),
        head_(head),
        start_(start),
        channel_(channel),
        passing_{tokens_of(other_, 0), tokens_of(other_, 1)},
        notes_(item_of<float>(p_.notes, item) + 4 * head) {
    // A causal mask hides whole steps, but a gradient of the bias needs their zeros.
    const bool skips = p_.is_causal && !p_.d_bias;
    at_ = skips && owns_keys ? start : 0;
    end_ = skips && !owns_keys ? min(other_.count, start + block_rows()) : other_.count;

    const bool has_terms = p_.bias.tensor || p_.mask.tensor || other_.valid;
    first_unmasked_ = p_.is_causal && owns_keys ? start + block_rows() - 1 : 0;
    last_unmasked_ = (p_.is_causal && !owns_keys ? min(end_, start + 1) : end_) - kStep;
    if (has_terms || !passes_in_chunks(0) || !passes_in_chunks(1)) last_unmasked_ = -1;

    JAXOPS_EACH(r, Layout::kRows) {
      const bool has_note = !owns_keys && own_token(r) < own_.count;
      own_notes_[r] = has_note ? Note::at(note_of(own_token(r))) : Note{};
    }
  }

  JAXOPS_DEVICE void run() {
    if (!kInPieces) {
      stage_own(channel_);
      if (at_ < end_) stage_other<false>(buffer_, at_, channel_);
      commit_copies();
      wait_copies<0>();
      JAXOPS_EACH(i, 2) round_own(own_tile(i), block_rows());
    }
    // Unmasked steps have a loop of their own, but on AMD's chips a second loop would spill.
    constexpr bool kHasUnmaskedLoop = kIsNvidia && !kInPieces && !std::is_same_v<Path<T>, FmaPath>;
    JAXOPS_ROLLED
    while (at_ < end_) {
      if (kHasUnmaskedLoop && is_unmasked()) {
        JAXOPS_ROLLED
        do step<kHasUnmaskedLoop>();
        while (at_ <= last_unmasked_);
      } else {
        step<false>();
      }
    }
    sync_block();
    write_bias_sums();
    write(results_[0], 0, p_.scale);
    write(results_[1], 1, 1.0f);
  }

 private:
  // Whether this step is whole and in chunks, and each of the block's tokens sees all of it.
  JAXOPS_DEVICE bool is_unmasked() const { return at_ >= first_unmasked_ && at_ <= last_unmasked_; }
  JAXOPS_DEVICE Index own_token(int r) const { return start_ + warp() * kSide + Layout::row(r); }
  JAXOPS_DEVICE Index stride(int which) const { return p_.heads * p_.widths[which]; }
  JAXOPS_DEVICE const float* note_of(Index query) const { return notes_ + 4 * query * p_.heads; }
  JAXOPS_DEVICE const T* tokens_of(const Side& side, int which) const {
    return typed<T>(side.tokens[which][item_] + head_ * p_.widths[which]);
  }
  JAXOPS_DEVICE bool passes_in_chunks(int which) const {
    return is_in_chunks(passing_[which], p_.widths[which], 0);
  }

  static JAXOPS_DEVICE typename Shape::Own own_tile(int which) {
    return {shared_memory() + Shape::kPassingBytes + which * block_rows() * Shape::Own::kRowBytes};
  }
  // A buffer is named by its offset.
  static JAXOPS_DEVICE typename Shape::Other other_tile(int buffer, int which) {
    return {{shared_memory() + buffer + which * Shape::Other::kBytes}};
  }
  static JAXOPS_DEVICE float* other_note(int buffer, int i) {
    return reinterpret_cast<float*>(other_tile(buffer, 2).bytes) + 4 * i;
  }

  // Stages up to `kWidth` channels, from `column` on, of `rows` tokens from `first`.
  template <class Target>
  JAXOPS_DEVICE void stage_tokens(const Target& tile, int rows, const Side& side, int which,
                                  Index first, Index column) const {
    const T* data = tokens_of(side, which) + (first * stride(which) + column);
    const char* valid = side.valid[item_].bytes;
    stage(tile, rows, remaining(side.count, first, rows),
          remaining(p_.widths[which], column, kWidth),
          [&](int i) { return valid && !valid[first + i] ? nullptr : data + i * stride(which); });
  }

  JAXOPS_DEVICE void stage_own(Index column) const {
    JAXOPS_ROLLED
    for (int i = 0; i < 2; ++i) stage_tokens(own_tile(i), block_rows(), own_, i, start_, column);
  }

  template <bool kIsUnmasked>
  JAXOPS_DEVICE void stage_other(int buffer, Index at, Index column) const {
    const int count = remaining(other_.count, at, kStep);
    if constexpr (kIsUnmasked) {
      JAXOPS_EACH(i, 2) {
        stage_in_chunks(other_tile(buffer, i), kStep, static_cast<int>(p_.widths[i]),
                        passing_[i] + at * stride(i), stride(i),
                        [&](int row) { return row < count; });
      }
    } else {
      JAXOPS_ROLLED
      for (int i = 0; i < 2; ++i) stage_tokens(other_tile(buffer, i), kStep, other_, i, at, column);
    }
    JAXOPS_ROLLED
    for (int i = thread(); owns_keys_ && i < kStep; i += threads()) {
      copy_async(other_note(buffer, i), note_of(at + i), i < count);
    }
  }

  // Adds to the scores and to g V^T, as far as the head reaches past `column`.
  JAXOPS_DEVICE void multiply_sides(Middle (&middle)[2], Index column) const {
    JAXOPS_EACH(i, 2) {
      if (kInPieces && column >= p_.widths[i]) continue;
      multiply<T, kWidth>(middle[i], own_tile(i), warp() * kSide, other_tile(buffer_, i), 0);
    }
  }

  // The block's own piece comes last, and so stays in the buffer.
  JAXOPS_DEVICE void multiply_in_pieces(Middle (&middle)[2]) {
    const Index widest = max(p_.widths[0], p_.widths[1]);
    Index column = channel_;
    JAXOPS_ROLLED
    do {
      column = column + kWidth < widest ? column + kWidth : 0;
      const bool stages_own = is_first_step_ || widest > kWidth;
      sync_block();
      if (stages_own) stage_own(column);
      stage_other<false>(buffer_, at_, column);
      commit_copies();
      wait_copies<0>();
      JAXOPS_EACH(i, 2) {
        if (stages_own) round_own(own_tile(i), block_rows());
        round_own(other_tile(buffer_, i));
      }
      sync_block();
      multiply_sides(middle, column);
    } while (column != channel_);
    is_first_step_ = false;
  }

  template <bool kIsUnmasked>
  JAXOPS_DEVICE void step() {
    Middle middle[2] = {};
    const int spare = kInPieces ? 0 : Shape::kBufferBytes - buffer_;
    if constexpr (kInPieces) {
      multiply_in_pieces(middle);
    } else {
      wait_copies<0>();
      JAXOPS_EACH(i, 2) round_own(other_tile(buffer_, i));
      sync_block();
      if (at_ + kStep < end_) stage_other<kIsUnmasked>(spare, at_ + kStep, 0);
      commit_copies();
      multiply_sides(middle, 0);
    }

    const float scale = p_.scale * kLog2E;
    JAXOPS_EACH(r, Layout::kRows) each_column(middle[0][0], r, [&](int, float& x) { x *= scale; });
    if (!kIsUnmasked && !is_unmasked()) mask(middle[0]);
    if (owns_keys_) {
      const float* first = other_note(buffer_, Layout::first_column());
      weigh<kIsUnmasked>(middle, [&](int, int j) { return Note::at(first + 4 * j); });
    } else {
      weigh<kIsUnmasked>(middle, [&](int r, int) { return own_notes_[r]; });
    }
    if (!kIsUnmasked && owns_keys_ && p_.d_bias && channel_ == 0) take_bias_gradient(middle[1]);

    // The product under a condition comes first, or Clang would hold the other's factors across it.
    if (owns_keys_) add_gradient(1, middle[0]);
    add_gradient(0, middle[1]);
    at_ += kStep;
    buffer_ = spare;
  }

  JAXOPS_DEVICE void add_gradient(int which, const Middle& left) {
    if (kInPieces && channel_ >= p_.widths[which]) return;
    multiply<T>(results_[which], left,
                typename Shape::Following{{other_tile(buffer_, which).bytes}});
  }

  JAXOPS_DEVICE bool is_own_valid(Index token) const {
    return token < own_.count && (!own_.valid || own_.valid[item_].bytes[token]);
  }

  // Makes the scores that are hidden, or do not exist, -inf.
  JAXOPS_DEVICE void mask(Middle& scores) const {
    const Index row = start_ + warp() * kSide, column = at_ + Layout::first_column();
    const int rows = remaining(own_.count, row, kSide);
    const int count = remaining(other_.count, column, kStep);
    ScorePlace{item_, head_, row, column, rows, count, owns_keys_}.add_terms(scores, p_.bias,
                                                                             p_.mask);
    uint64_t hidden = 0;
    if (const char* valid = other_.valid[item_].bytes) {
      hidden = invalid_keys<kStep>(valid, at_, remaining(other_.count, at_, kStep));
      hidden >>= Layout::first_column();
    }
    JAXOPS_EACH(r, Layout::kRows) {
      int first = 0, end = is_own_valid(own_token(r)) ? count : 0;
      if (p_.is_causal && owns_keys_) first = remaining(own_token(r), column, kStep);
      if (p_.is_causal && !owns_keys_) end = remaining(own_token(r) + 1, column, end);
      each_column(scores[0], r, [&](int j, float& score) {
        score = j < first || j >= end || hidden >> j & 1 ? -kInfinity : score;
      });
    }
  }

  // Leaves P in place of the scores, and dS in place of g V^T. A score's query has `note(r, j)`.
  template <bool kIsUnmasked, class NoteOf>
  static JAXOPS_DEVICE void weigh(Middle (&middle)[2], const NoteOf& note_of) {
    JAXOPS_EACH(n, kStep / kSide) {
      JAXOPS_EACH(c, Layout::kColumns) {
        JAXOPS_EACH(r, Layout::kRows) {
          const auto note = note_of(r, n * kSide + Layout::offset(c)).floats();
          float &x = middle[0][0][n].v[r][c], &slope = middle[1][0][n].v[r][c];
          const bool is_hidden = !kIsUnmasked && x == -kInfinity;
          x = is_hidden ? 0.0f : fast_exp2(x - note[0]) * note[1];
          slope = is_hidden ? 0.0f : x * (slope - note[2]);
        }
        if (c % 4 == 3) fence_schedule();
      }
    }
  }

  // Writes dS, or adds it up over the queries if they share the bias.
  JAXOPS_DEVICE void take_bias_gradient(Middle& slopes) {
    const Index query = at_ + Layout::first_column();
    const int count = remaining(other_.count, query, kStep);
    JAXOPS_EACH(r, Layout::kRows) {
      each_column(slopes[0], r, [&](int, float x) { bias_sums_[r] += x; });
      if (p_.bias_rows == 1 || own_token(r) >= own_.count) continue;
      const Pointer first =
          p_.d_bias[item_] + ((head_ * other_.count + query) * own_.count + own_token(r));
      const int across = static_cast<int>(own_.count);
      each_column(slopes[0], r,
                  [&](int j, float x) { store_one(first, j * across, j < count, x); });
      fence_schedule();
    }
  }

  JAXOPS_DEVICE void write_bias_sums() const {
    if (!owns_keys_ || !p_.d_bias || p_.bias_rows != 1 || channel_ != 0) return;
    JAXOPS_EACH(r, Layout::kRows) {
      const float sum = Layout::across_row(bias_sums_[r], [](float a, float b) { return a + b; });
      const Pointer to = p_.d_bias[item_] + (head_ * own_.count + own_token(r));
      store_one(to, 0, Layout::mate() == 0 && own_token(r) < own_.count, sum);
    }
  }

  // An unmasked step does not ask whether its own keys are valid.
  JAXOPS_DEVICE void write(const Results& results, int which, float scale) const {
    if (!own_.gradients[which]) return;
    const Index width = p_.widths[which], first = start_ + warp() * kSide;
    const int rows = remaining(own_.count, first, kSide);
    const int columns = remaining(width, channel_, kWidth);
    T* out = item_of<T>(own_.gradients[which], item_) + head_ * width + channel_;
    write_out<T>(results, rows, columns, [&](int i, int j, auto x) {
      const bool is_valid = is_own_valid(first + i);
      JAXOPS_EACH(k, kPerChunk<T>) x[k] = is_valid ? x[k] * scale : 0.0f;
      Chunk<T>::of(x).store(out + (first + i) * stride(which) + j, columns - j);
    });
  }

  const Problem& p_;
  const Side &own_, &other_;
  const bool owns_keys_;
  const Index item_, head_, start_, channel_;
  const T* const passing_[2];
  const float* const notes_;
  Index at_, end_, first_unmasked_, last_unmasked_;
  int buffer_ = 0;
  bool is_first_step_ = true;
  Note own_notes_[Layout::kRows];
  float bias_sums_[Layout::kRows] = {};
  Results results_[2] = {};
};

template <class T, int kWidth, bool kInPieces>
struct AttentionGradientKernel {
  using Task = GradientTask<T, kWidth, kInPieces>;
  static constexpr int kThreads = GradientShape<T, kWidth, kInPieces>::kWarps * kWarp, kBlocks = 2;
  Problem problem;
  Divisor pieces, heads;

  // The side with fewer tokens has the longer blocks, and so starts.
  JAXOPS_DEVICE void operator()(Index block) const {
    const bool keys_start = problem.keys.count <= problem.queries.count;
    const Index early = (keys_start ? problem.keys : problem.queries).blocks;
    const bool owns_keys = keys_start == (block < early);
    if (block >= early) block -= early;
    const Index channel = kInPieces ? pieces.split(block) * kWidth : 0;
    if (channel > 0 && !owns_keys && channel >= problem.widths[0]) return;
    const Index tile = (owns_keys ? problem.keys : problem.queries).tiles.split(block);
    const Index head = heads.split(block);
    Task(problem, owns_keys, block, head, tile * Task::block_rows(), channel).run();
  }
};

template <class T, int kWidth, bool kInPieces>
void launch_gradient(const Context& context, Problem p, Index items) {
  using Shape = GradientShape<T, kWidth, kInPieces>;
  static_assert(Shape::bytes_for(Shape::kWarps) <= kSharedBytes);
  const Index most_tokens = max(p.queries.count, p.keys.count);
  const int warps = static_cast<int>(min(Shape::kWarps, ceil_div(most_tokens, kSide)));
  const Index pieces = ceil_div(max(p.widths[0], p.widths[1]), kWidth);
  auto cut = [&](Side& side, bool is_wanted) {
    const Index tiles = is_wanted ? ceil_div(side.count, warps * kSide) : 0;
    side.tiles = tiles;
    side.blocks = items * p.heads * tiles * pieces;
  };
  cut(p.queries, static_cast<bool>(p.queries.gradients[0]));
  cut(p.keys, p.keys.gradients[0] || p.keys.gradients[1] || p.d_bias);
  launch(context, AttentionGradientKernel<T, kWidth, kInPieces>{p, pieces, p.heads},
         p.queries.blocks + p.keys.blocks, warps * context.warp_size(), Shape::bytes_for(warps));
}

}  // namespace

void run(const AttentionBackward& op, Context& context) {
  require_one_dtype("`q`, `k`, `v`, `out` and their gradients", op.cotangent,
                    {op.q, op.k, op.v, op.out, op.d_q, op.d_k, op.d_v});
  // The terms of a step must lie within an `int` of one another.
  if (max(op.bias.query_stride, op.mask.query_stride) > 1 << 24) {
    throw std::invalid_argument("on a GPU, a bias or a mask for each query has at most 2^24 keys");
  }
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

  const Problem p{{{op.q, op.cotangent}, {op.d_q, none}, none, op.queries, {}, 0},
                  {{op.k, op.v}, {op.d_k, op.d_v}, op.key_valid, op.keys, {}, 0},
                  notes,
                  d_bias,
                  op.bias,
                  op.mask,
                  op.heads,
                  {op.width, e},
                  op.bias_rows,
                  op.scale,
                  op.is_causal};
  if (op.queries == 0 && op.keys == 0) return;
  with_factor(context, op.cotangent, [&](auto element) {
    using T = decltype(element);
    const bool fits = with_width(GradientWidths<T>{}, max(op.width, e), [&](auto width) {
      launch_gradient<T, decltype(width)::value, false>(context, p, op.items);
    });
    if (!fits) launch_gradient<T, kPieceWidth, true>(context, p, op.items);
  });
}

}  // namespace jaxops::gpu
