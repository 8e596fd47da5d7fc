// Attention and window attention, GPU.
//
// What:   out = softmax(scale * q k^T + bias, over the keys that are not masked) v. A sequence is a
//         map of one row with one window, so both ops are one kernel. A window's tokens are read
//         from the packed map and written to theirs.
// Tiling: see chain.h; the scores are the middle. A block takes some queries of one head, and up to
//         128 channels of the values. The softmax is kept up to date step by step, in base 2.
// Splits: where the queries make too few blocks for a chip, each block takes only a run of the
//         keys. A second kernel joins the runs' results, in their order.
#include <stdexcept>

#include "ffi/gpu/chain.h"
#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/index.h"
#include "ffi/gpu/instances.h"
#include "ffi/gpu/launch.h"
#include "ffi/gpu/math.h"
#include "ffi/ops/attention/gpu.h"
#include "ffi/ops/attention/op.h"

namespace jaxops::gpu {
namespace {

constexpr Index kShortestSplit = 256;  // In keys. A shorter one would not repay its partial result.
constexpr float kHeadroom = 8.0f;      // A weight is at most 2^8, which f16 holds.

// A map's size in tokens, cut into windows.
struct Grid {
  Index rows, columns, window_rows, window_columns;
  Divisor whole_line, last_line;  // The columns of a window, and of one that the edge cuts.

  Grid(Index rows_, Index columns_, Index window_rows_, Index window_columns_)
      : rows(rows_),
        columns(columns_),
        window_rows(window_rows_),
        window_columns(window_columns_),
        whole_line(window_columns),
        last_line(columns % max(window_columns, 1)) {}

  Index most_tokens() const { return min(window_rows, rows) * min(window_columns, columns); }

  // Whether the tokens of a window follow one another.
  JAXOPS_DEVICE bool is_in_order() const { return window_rows == 1 || window_columns >= columns; }
};

// The part of one window that lies within its map.
struct Window {
  Index first, tokens;
  const Divisor* line;

  JAXOPS_DEVICE Window(const Grid& grid, Index down, Index across) {
    const Index top = down * grid.window_rows, left = across * grid.window_columns;
    const Index columns = min(grid.window_columns, grid.columns - left);
    first = top * grid.columns + left;
    tokens = min(grid.window_rows, grid.rows - top) * columns;
    line = columns == grid.window_columns ? &grid.whole_line : &grid.last_line;
  }

  // The number in the map of the window's `i`th token.
  JAXOPS_DEVICE Index token(const Grid& grid, Index i) const {
    if (grid.is_in_order()) return first + i;
    const Index x = line->split(i);
    return first + i * grid.columns + x;
  }
};

// Head `h` of token `t` starts at `offset + t * stride + h * width`.
struct Tokens {
  Tensor tensor;
  Index offset, stride;
};

struct Problem {
  Tokens q, k, v;
  Tensor pad, out, statistics, key_valid;
  ScoreOperand bias, mask;
  Grid queries, keys;
  Index items, heads, width, value_width;
  float scale;
  bool is_causal, pools;
};

// The runs that a window's keys are cut into. If there are several, each leaves a row of floats for
// each query and head: its peak, its total, two unused, and its sums of weighted values.
struct Splits {
  static constexpr int kHeader = 4;
  Divisor count;
  Index length;  // A multiple of every step.
  Tensor partials;
  Index row_floats;

  // Within an item's `partials`.
  JAXOPS_DEVICE Index offset(Index token_and_head, Index split) const {
    return (token_and_head * count.size() + split) * row_floats;
  }
};

// A query with no keys gives zeros.
JAXOPS_DEVICE float inverse_of(float total) {
  return total == 0.0f ? 0.0f : fast_reciprocal(total);
}

// Which of the work is a block's.
struct Share {
  Index item, down, across, head, split, start, channel;
};

template <class T, int kWidth, int kValues>
struct AttentionTask {
  using Shape = Chain<T, kWidth, kValues, true>;
  using Layout = typename Shape::Layout;

  const Problem& p;
  const Index item, head, start, channel;
  const Window queries, keys;
  const T *const k, *const v;
  const char* const valid;
  // The tokens beyond the map's edge are all alike, so n of them act as one whose score is higher
  // by log(n). It comes last.
  const Index outside;
  const Index begin;
  Index end;
  uint64_t invalid = 0, next_invalid = 0;  // The keys of this step, and of the one found last.
  float peaks[Shape::kDown][Layout::kRows], totals[Shape::kDown][Layout::kRows];

  JAXOPS_DEVICE AttentionTask(const Problem& problem, const Share& share, Index split_length)
      : p(problem),
        item(share.item),
        head(share.head),
        start(share.start),
        channel(share.channel),
        queries(p.queries, share.down, share.across),
        keys(p.keys, share.down, share.across),
        k(typed<T>(p.k.tensor[item] + (p.k.offset + head * p.width))),
        v(typed<T>(p.v.tensor[item] + (p.v.offset + head * p.value_width + channel))),
        valid(p.key_valid[item].bytes),
        outside(p.keys.window_rows * p.keys.window_columns - keys.tokens),
        begin(share.split * split_length),
        end(min(keys.tokens + (outside > 0), begin + split_length)) {
    if (p.is_causal) end = min(end, min(start + Shape::block_rows(), queries.tokens));
    each_row([&](int m, int r) { peaks[m][r] = -__FLT_MAX__, totals[m][r] = 0.0f; });
  }

  template <class Body>
  static JAXOPS_DEVICE void each_row(const Body& body) {
    JAXOPS_EACH(m, Shape::kDown)
      JAXOPS_EACH(r, Layout::kRows) body(m, r);
  }

  // Every warp looks at the same flags, and so they agree.
  JAXOPS_DEVICE Index next(Index at) {
    JAXOPS_ROLLED
    for (; valid && at < end; at += Shape::kStep) {
      const int count = remaining(end, at, Shape::kStep);
      next_invalid = invalid_keys<Shape::kStep>(valid, at, count);
      if (count_bits(next_invalid) < count) break;
    }
    return at;
  }

  JAXOPS_DEVICE void stage_rows(const typename Shape::Rows& tile) const {
    const T* q = typed<T>(p.q.tensor[item] + (p.q.offset + head * p.width));
    const int width = static_cast<int>(p.width), count = remaining(queries.tokens, start, 1024);
    if (!p.pools) {
      return stage(tile, Shape::block_rows(), count, width,
                   [&](int i) { return q + queries.token(p.queries, start + i) * p.q.stride; });
    }
    for_own_rows(tile, Shape::block_rows(), [&](int i, int column) {
      Index y = start + i;
      const Index x = queries.line->split(y), down = p.keys.columns * p.q.stride;
      const T* cell = q + (keys.first + 2 * x) * p.q.stride + 2 * y * down;
      JAXOPS_ROLLED
      for (; column < kWidth; column += kRowThreads<typename Shape::Rows> * kPerChunk<T>) {
        pool_cell(cell + column, p.q.stride, down, i < count ? width - column : 0)
            .put(tile.row(i) + column);
      }
    });
  }

  // `part` is 1 for keys and 2 for values. The rows in the bits of `blank` become zeros.
  template <class Tile>
  JAXOPS_DEVICE void stage_tokens(const Tile& tile, Index at, int width, const T* data,
                                  Index stride, int part, Index first_channel,
                                  uint64_t blank) const {
    const int count = remaining(end, at, Shape::kStep);
    auto keeps = [&](int i) { return i < count && !(blank >> i & 1); };
    if (p.keys.is_in_order() && at + count <= keys.tokens && is_in_chunks(data, stride, width)) {
      const T* first = data + (keys.first + at) * stride;
      return stage_in_chunks(tile, Shape::kStep, width, first, stride, keeps);
    }
    stage(tile, Shape::kStep, count, width, [&](int i) -> const T* {
      if (!keeps(i)) return nullptr;
      if (at + i < keys.tokens) return data + keys.token(p.keys, at + i) * stride;
      return typed<T>(p.pad[item] + ((part * p.heads + head) * p.width + first_channel));
    });
  }

  // An invalid key may hold NaN. Its score is replaced, but its value meets a weight of zero.
  JAXOPS_DEVICE void stage_first(const typename Shape::First& tile, Index at) const {
    stage_tokens(tile, at, static_cast<int>(p.width), k, p.k.stride, 1, 0, 0);
  }
  JAXOPS_DEVICE int values() const { return remaining(p.value_width, channel, kValues); }
  JAXOPS_DEVICE void stage_second(const typename Shape::Second& tile, Index at) {
    invalid = next_invalid;
    stage_tokens(tile, at, values(), v, p.v.stride, 2, channel, invalid);
  }

  // Where a key is masked, even a NaN score becomes -inf.
  JAXOPS_DEVICE void mask(typename Shape::Middle& scores, Index at) const {
    const Index query = start + Shape::top(), key = at + Layout::first_column();
    const int rows = remaining(queries.tokens, query, Shape::kWarpRows);
    const int count = remaining(end, key, Shape::kStep);
    ScorePlace{item, head, query, key, rows, count, false}.add_terms(scores, p.bias, p.mask);
    const int filler = static_cast<int>(min(keys.tokens - key, Shape::kStep));
    const float copies = fast_log2(static_cast<float>(outside));
    const uint64_t hidden = invalid >> Layout::first_column();
    each_row([&](int m, int r) {
      const int seen =
          p.is_causal ? remaining(query + m * kSide + Layout::row(r) + 1, key, count) : count;
      each_column(scores[m], r, [&](int j, float& score) {
        score = j >= seen || hidden >> j & 1 ? -kInfinity : j == filler ? score + copies : score;
      });
    });
  }

  static JAXOPS_DEVICE void rescale(typename Shape::Results& results, int m, int r, float factor) {
    JAXOPS_EACH(n, Shape::kOutputs / kSide) {
      JAXOPS_EACH(c, Layout::kColumns) results[m][n].v[r][c] *= factor;
    }
  }

  JAXOPS_DEVICE void transform(typename Shape::Middle& scores, typename Shape::Results& results,
                               Index at) {
    const float scale = p.scale * kLog2E;
    each_row([&](int m, int r) { each_column(scores[m], r, [&](int, float& x) { x *= scale; }); });
    const Index unmasked = p.is_causal ? min(keys.tokens, start + 1) : keys.tokens;
    if (p.bias.tensor || p.mask.tensor || invalid || at + Shape::kStep > unmasked) mask(scores, at);

    // A row's weights are relative to an earlier peak of its scores, until one is far above that.
    // So most steps neither compare across lanes nor rescale the results.
    float highest[Shape::kDown][Layout::kRows];
    bool is_outgrown = false;
    each_row([&](int m, int r) {
      highest[m][r] = -kInfinity;
      each_column(scores[m], r, [&](int, float& x) { highest[m][r] = fmaxf(highest[m][r], x); });
      is_outgrown |= highest[m][r] - peaks[m][r] > kHeadroom;
    });
    if (ballot(is_outgrown)) {
      each_row([&](int m, int r) {
        float peak =
            Layout::across_row(highest[m][r], [](float a, float b) { return fmaxf(a, b); });
        peak = peak - peaks[m][r] > kHeadroom ? peak : peaks[m][r];
        const float decay = fast_exp2(peaks[m][r] - peak);
        peaks[m][r] = peak;
        totals[m][r] *= decay;
        rescale(results, m, r, decay);
      });
    }
    each_row([&](int m, int r) {
      each_column(scores[m], r,
                  [&](int, float& x) { totals[m][r] += x = fast_exp2(x - peaks[m][r]); });
    });
  }

  JAXOPS_DEVICE void finish(typename Shape::Results& results, const Splits& splits,
                            Index split) const {
    const Index first = start + Shape::top();
    const int rows = remaining(queries.tokens, first, Shape::kWarpRows);
    auto row_of = [&](int i) { return queries.token(p.queries, first + i) * p.heads + head; };
    float* partials = typed<float>(splits.partials[item]);
    float* statistics = partials ? partials : typed<float>(p.statistics[item]);
    each_row([&](int m, int r) {
      float total = Layout::across_row(totals[m][r], [](float a, float b) { return a + b; });
      if (!partials) rescale(results, m, r, total = inverse_of(total));
      const int i = m * kSide + Layout::row(r);
      if (!statistics || channel != 0 || Layout::mate() != 0 || i >= rows) return;
      float* own = statistics + (partials ? splits.offset(row_of(i), split) : 2 * row_of(i));
      own[0] = peaks[m][r];
      own[1] = total;
    });
    T* out = item_of<T>(p.out, item) + channel;
    write_out<T>(results, rows, values(), [&](int i, int j, const auto& x) {
      const Index row = row_of(i);
      if (!partials) return Chunk<T>::of(x).store(out + row * p.value_width + j, values() - j);
      float* sums = partials + splits.offset(row, split) + Splits::kHeader + channel;
      Chunk<float, kPerChunk<T>>::of(x).put(sums + j);
    });
  }
};

template <class T, int kWidth, int kValues>
struct AttentionKernel {
  using Task = AttentionTask<T, kWidth, kValues>;
  using Shape = typename Task::Shape;
  static constexpr int kThreads = Shape::kWarps * kWarp, kBlocks = 2;
  Problem problem;
  Splits splits;
  Divisor value_tiles, query_tiles, heads, across, down;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index channel = value_tiles.split(block) * kValues;
    // Last queries first: under a causal mask they have the most keys.
    const Index start = (query_tiles.size() - 1 - query_tiles.split(block)) * Shape::block_rows();
    const Index split = splits.count.split(block), head = heads.split(block);
    const Index x = across.split(block), y = down.split(block);
    Task task(problem, {block, y, x, head, split, start, channel}, splits.length);
    if (start >= task.queries.tokens) return;
    typename Shape::Results results = {};
    Shape::run(task, results);
    task.finish(results, splits, split);
  }
};

struct JoinSplitsBody : Streaming {
  Splits splits;
  Tensor out, statistics;
  Index value_width;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    const float* row = item_of<float>(splits.partials, p.item) + splits.offset(p.x, 0);
    const int count = static_cast<int>(splits.count.size());
    float peak = -__FLT_MAX__, total = 0.0f;
    for (int i = 0; i < count; ++i) peak = fmaxf(peak, row[i * splits.row_floats]);
    Floats<kPerChunk<T>> sums{};
    JAXOPS_UNROLL(2)
    for (int i = 0; i < count; ++i, row += splits.row_floats) {
      const auto header = Chunk<float, 2>::at(row).floats();
      const auto x = Chunk<float, kPerChunk<T>>::at(row + Splits::kHeader + p.channel).floats();
      const float decay = fast_exp2(header[0] - peak);
      total += decay * header[1];
      JAXOPS_EACH(c, kPerChunk<T>) sums[c] += decay * x[c];
    }
    JAXOPS_EACH(c, kPerChunk<T>) sums[c] *= inverse_of(total);
    Chunk<T>::of(sums).store(item_of<T>(out, p.item) + p.x * value_width + p.channel, p.count);
    if (!statistics || p.channel != 0) return;
    float* own = item_of<float>(statistics, p.item) + 2 * p.x;
    own[0] = peak;
    own[1] = inverse_of(total);
  }
};

// `blocks` is how many there would be with no splits, and `rows` the results of an item.
Splits split_keys(Context& context, const Problem& p, Index blocks, Index rows) {
  // The tokens beyond the map's edge add one key, at most.
  const Index keys = p.keys.most_tokens() + 1;
  const Index row_floats = Splits::kHeader + round_up(p.value_width, 8);
  const Index wanted = min(ceil_div(kEnoughBlocks, blocks), keys / kShortestSplit);
  const Index count = wanted > 1 ? context.room_for(wanted, p.items * rows * row_floats) : 1;
  if (count <= 1) return {1, keys, absent(p.out), 0};
  return {count, round_up(ceil_div(keys, count), 64),
          context.take_rows(p.out, rows * count * row_floats, DType::kF32), row_floats};
}

template <class T, int kWidth, int kValues>
void launch_attention(Context& context, const Problem& p) {
  using Kernel = AttentionKernel<T, kWidth, kValues>;
  using Shape = typename Kernel::Shape;
  static_assert(Shape::bytes_for(Shape::kWarps) <= kSharedBytes && 64 % Shape::kStep == 0);
  const Grid& map = p.queries;
  const int warps = Shape::warps_for(map.most_tokens());
  const Index values = ceil_div(p.value_width, kValues);
  const Index tiles = ceil_div(map.most_tokens(), warps * Shape::kWarpRows);
  const Index across = ceil_div(map.columns, map.window_columns);
  const Index down = ceil_div(map.rows, map.window_rows);
  const Index blocks = p.items * down * across * p.heads * tiles * values;
  if (blocks == 0) return;
  const Index rows = map.rows * map.columns * p.heads;
  const Splits splits = split_keys(context, p, blocks, rows);
  launch(context, Kernel{p, splits, values, tiles, p.heads, across, down},
         blocks * splits.count.size(), warps * context.warp_size(), Shape::bytes_for(warps));
  if (!splits.partials) return;
  for_each_chunk(context, p.out, {p.items, 1, rows, p.value_width},
                 JoinSplitsBody{{}, splits, p.out, p.statistics, p.value_width});
}

void attend(Context& context, const Problem& p) {
  const Index widest = max(p.width, min(p.value_width, kWideValues));
  const bool fits = with_width(HeadWidths{}, widest, [&](auto width) {
    with_factor(context, p.out, [&](auto element) {
      using T = decltype(element);
      constexpr int kWidth = decltype(width)::value;
      if constexpr (kWidth < kWideValues) {
        launch_attention<T, kWidth, kWidth>(context, p);
      } else if (p.value_width <= kNarrowValues) {
        launch_attention<T, kWidth, kNarrowValues>(context, p);
      } else {
        launch_attention<T, kWidth, kWideValues>(context, p);
      }
    });
  });
  if (!fits) throw std::invalid_argument("on a GPU, queries and keys may be at most 256 wide");
}

}  // namespace

void run(const Attention& op, Context& context) {
  require_one_dtype("`q`, `k`, `v` and `out`", op.out, {op.q, op.k, op.v});
  const Index stride = op.heads * op.width;
  attend(context, {{op.q, 0, stride},
                   {op.k, 0, stride},
                   {op.v, 0, op.heads * op.value_width},
                   absent(op.out),
                   op.out,
                   op.statistics,
                   op.key_valid,
                   op.bias,
                   op.mask,
                   {1, op.queries, 1, op.queries},
                   {1, op.keys, 1, op.keys},
                   op.items,
                   op.heads,
                   op.width,
                   op.value_width,
                   op.scale,
                   op.is_causal,
                   false});
}

void run(const WindowAttention& op, Context& context) {
  refuse_int8(op.is_int8);
  require_one_dtype("`qkv`, `pad` and `out`", op.out, {op.qkv, op.pad});
  const Index channels = op.heads * op.width, pool = op.pool;
  const ScoreOperand none(absent(op.out), 0);
  const Grid queries(op.rows / pool, op.columns / pool, op.window_rows / pool,
                     op.window_columns / pool);
  const Grid keys(op.rows, op.columns, op.window_rows, op.window_columns);
  auto part = [&](int i) { return Tokens{op.qkv, i * channels, 3 * channels}; };
  attend(context, {part(0), part(1), part(2), op.pad, op.out, absent(op.out), absent(op.out), none,
                   none, queries, keys, op.items, op.heads, op.width, op.width, op.scale,
                   /*is_causal=*/false,
                   /*pools=*/pool == 2});
}

}  // namespace jaxops::gpu
