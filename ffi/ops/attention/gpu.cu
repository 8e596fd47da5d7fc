// Attention and window attention, GPU.
//
// What:   out = softmax(scale * q k^T + bias, over the keys that are not masked) v. A sequence is a
//         map of one row with one window, so both ops are one kernel. A window's tokens are read
//         from the packed map and written to theirs.
// Tiling: see chain.h; the scores are the middle. A block takes some queries of one head, and up to
//         128 channels of the values. The softmax is kept up to date step by step, in base 2.
#include <stdexcept>

#include "ffi/gpu/chain.h"
#include "ffi/gpu/index.h"
#include "ffi/gpu/instances.h"
#include "ffi/gpu/launch.h"
#include "ffi/gpu/math.h"
#include "ffi/ops/attention/gpu.h"
#include "ffi/ops/attention/op.h"

namespace jaxops::gpu {
namespace {

constexpr int kMostValues = 128;
constexpr float kHeadroom = 8.0f;  // A weight is at most 2^8, which f16 holds.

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
  Tensor pad, out, statistics;
  ScoreOperand bias, masks[2];  // The second is `key_valid`.
  Grid queries, keys;
  Index items, heads, width, value_width;
  float scale;
  bool has_terms, is_causal, pools;
};

template <class T, int kWidth>
struct AttentionTask {
  using Shape = Chain<T, kWidth, (kWidth < kMostValues ? kWidth : kMostValues), true>;
  using Layout = typename Shape::Layout;
  static constexpr int kSteps = Shape::kStep / kSide;

  const Problem& p;
  const Index item, head, start, channel;
  const Window queries, keys;
  const T *const k, *const v;
  const char* const valid;
  // The tokens beyond the map's edge are all alike, so n of them act as one whose score is higher
  // by log(n). It comes last.
  const Index outside;
  Index end;
  float peaks[Shape::kDown][Layout::kRows], totals[Shape::kDown][Layout::kRows];

  JAXOPS_DEVICE AttentionTask(const Problem& problem, Index item_, Index head_, Index down,
                              Index across, Index start_, Index channel_)
      : p(problem),
        item(item_),
        head(head_),
        start(start_),
        channel(channel_),
        queries(p.queries, down, across),
        keys(p.keys, down, across),
        k(typed<T>(p.k.tensor[item] + (p.k.offset + head * p.width))),
        v(typed<T>(p.v.tensor[item] + (p.v.offset + head * p.value_width + channel))),
        valid(p.masks[1].tensor[item].bytes),
        outside(p.keys.window_rows * p.keys.window_columns - keys.tokens),
        end(keys.tokens + (outside > 0)) {
    if (p.is_causal) end = min(end, min(start + Shape::block_rows(), queries.tokens));
    each_row([&](int m, int r) { peaks[m][r] = -__FLT_MAX__, totals[m][r] = 0.0f; });
  }

  template <class Body>
  static JAXOPS_DEVICE void each_row(const Body& body) {
    JAXOPS_EACH(m, Shape::kDown)
      JAXOPS_EACH(r, Layout::kRows) body(m, r);
  }

  // Every warp looks at the same flags, and so they agree.
  JAXOPS_DEVICE Index next(Index at) const {
    for (; valid && at < end; at += Shape::kStep) {
      bool found = false;
      JAXOPS_ROLLED
      for (int i = lane(); i < remaining(end, at, Shape::kStep); i += kWarp)
        found |= valid[at + i] != 0;
      if (ballot(found)) break;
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

  // `part` is 1 for keys and 2 for values.
  template <class Tile>
  JAXOPS_DEVICE void stage_tokens(const Tile& tile, Index at, int width, const T* data,
                                  Index stride, int part, Index first_channel) const {
    const int count = remaining(end, at, Shape::kStep);
    if (p.keys.is_in_order() && !valid && at + count <= keys.tokens &&
        stage_evenly(tile, Shape::kStep, count, width, data + (keys.first + at) * stride, stride)) {
      return;
    }
    stage(tile, Shape::kStep, count, width, [&](int i) -> const T* {
      if (valid && !valid[at + i]) return nullptr;
      if (at + i < keys.tokens) return data + keys.token(p.keys, at + i) * stride;
      return typed<T>(p.pad[item] + ((part * p.heads + head) * p.width + first_channel));
    });
  }

  JAXOPS_DEVICE void stage_first(const typename Shape::First& tile, Index at) const {
    stage_tokens(tile, at, static_cast<int>(p.width), k, p.k.stride, 1, 0);
  }
  JAXOPS_DEVICE int values() const { return remaining(p.value_width, channel, Shape::kOutputs); }
  JAXOPS_DEVICE void stage_second(const typename Shape::Second& tile, Index at) const {
    stage_tokens(tile, at, values(), v, p.v.stride, 2, channel);
  }

  // Calls `body(j, score)` for this lane's scores of one query. The key is `j` after its first.
  template <class Body>
  static JAXOPS_DEVICE void each_key(typename Shape::Middle& scores, int m, int r,
                                     const Body& body) {
    JAXOPS_EACH(n, kSteps) {
      JAXOPS_EACH(c, Layout::kColumns) body(n * kSide + Layout::offset(c), scores[m][n].v[r][c]);
    }
  }

  // Calls `body(row, i, exists, score)`, where `row[i]` is the operand's element for that score if
  // its key is among the `count` from `key` on. Rows past the last query get the last one's.
  template <class Body>
  JAXOPS_DEVICE void each_term(const ScoreOperand& operand, typename Shape::Middle& scores,
                               Index key, int count, const Body& body) const {
    if (!operand.tensor) return;
    const Index query = start + Shape::top();
    const Pointer first =
        operand.tensor[item] +
        (head * operand.head_stride + query * operand.query_stride + key * operand.key_stride);
    const int last = remaining(queries.tokens, query, Shape::kWarpRows) - 1;
    if (last < 0) return;
    const int step = static_cast<int>(operand.key_stride);
    each_row([&](int m, int r) {
      const Pointer row = first + min(m * kSide + Layout::row(r), last) * operand.query_stride;
      each_key(scores, m, r, [&](int j, float& score) { body(row, j * step, j < count, score); });
      fence_schedule();
    });
  }

  // Where a key is masked, even a NaN score becomes -inf.
  JAXOPS_DEVICE void mask(typename Shape::Middle& scores, Index at) const {
    const Index key = at + Layout::first_column();
    const int count = remaining(end, key, Shape::kStep);
    each_term(p.bias, scores, key, count, [](Pointer row, int i, bool exists, float& score) {
      score = with_bias(score, load_one(row, i, exists));
    });
    JAXOPS_ROLLED
    for (int i = 0; i < 2; ++i) {
      each_term(p.masks[i], scores, key, count, [](Pointer row, int j, bool exists, float& score) {
        score = (exists ? row.bytes[j] : 0) ? score : -kInfinity;
      });
    }
    const Index query = start + Shape::top();
    const int filler = static_cast<int>(min(keys.tokens - key, Shape::kStep));
    const float copies = fast_log2(static_cast<float>(outside));
    each_row([&](int m, int r) {
      const int seen =
          p.is_causal ? remaining(query + m * kSide + Layout::row(r) + 1, key, count) : count;
      each_key(scores, m, r, [&](int j, float& score) {
        score = j >= seen ? -kInfinity : j == filler ? score + copies : score;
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
    each_row([&](int m, int r) { each_key(scores, m, r, [&](int, float& x) { x *= scale; }); });
    const Index unmasked = p.is_causal ? min(keys.tokens, start + 1) : keys.tokens;
    if (p.has_terms || at + Shape::kStep > unmasked) mask(scores, at);

    // A row's weights are relative to an earlier peak of its scores, until one is far above that.
    // So most steps neither compare across lanes nor rescale the results.
    float highest[Shape::kDown][Layout::kRows];
    bool is_outgrown = false;
    each_row([&](int m, int r) {
      highest[m][r] = -kInfinity;
      each_key(scores, m, r, [&](int, float& x) { highest[m][r] = fmaxf(highest[m][r], x); });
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
      each_key(scores, m, r,
               [&](int, float& x) { totals[m][r] += x = fast_exp2(x - peaks[m][r]); });
    });
  }

  JAXOPS_DEVICE void finish(typename Shape::Results& results) const {
    const Index first = start + Shape::top();
    float* statistics = channel == 0 ? typed<float>(p.statistics[item]) : nullptr;
    each_row([&](int m, int r) {
      const float total = Layout::across_row(totals[m][r], [](float a, float b) { return a + b; });
      rescale(results, m, r, total == 0.0f ? 1.0f : fast_reciprocal(total));
      const Index query = first + m * kSide + Layout::row(r);
      if (!statistics || Layout::mate() != 0 || query >= queries.tokens) return;
      float* own = statistics + (query * p.heads + head) * 2;
      own[0] = peaks[m][r];
      own[1] = total == 0.0f ? 0.0f : fast_reciprocal(total);
    });
    T* out = item_of<T>(p.out, item) + head * p.value_width + channel;
    const int rows = remaining(queries.tokens, first, Shape::kWarpRows);
    write_out<T>(results, rows, values(), [&](int i, int j, const auto& x) {
      const Index token = queries.token(p.queries, first + i);
      Chunk<T>::of(x).store(out + token * p.heads * p.value_width + j, values() - j);
    });
  }
};

template <class T, int kWidth>
struct AttentionKernel {
  using Task = AttentionTask<T, kWidth>;
  using Shape = typename Task::Shape;
  static constexpr int kThreads = Shape::kWarps * kWarp, kBlocks = 2;
  Problem problem;
  Divisor value_tiles, query_tiles, heads, across, down;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index channel = value_tiles.split(block) * Shape::kOutputs;
    // Last queries first: under a causal mask they have the most keys.
    const Index start = (query_tiles.size() - 1 - query_tiles.split(block)) * Shape::block_rows();
    const Index head = heads.split(block), x = across.split(block), y = down.split(block);
    Task task(problem, block, head, y, x, start, channel);
    if (start >= task.queries.tokens) return;
    typename Shape::Results results = {};
    Shape::run(task, results);
    task.finish(results);
  }
};

template <class T, int kWidth>
void launch_attention(const Context& context, const Problem& p) {
  using Kernel = AttentionKernel<T, kWidth>;
  using Shape = typename Kernel::Shape;
  static_assert(Shape::bytes_for(Shape::kWarps) <= kSharedBytes);
  const Grid& map = p.queries;
  const Index queries = min(map.window_rows, map.rows) * min(map.window_columns, map.columns);
  const int warps = Shape::warps_for(queries);
  const Index values = ceil_div(p.value_width, Shape::kOutputs);
  const Index tiles = ceil_div(queries, warps * Shape::kWarpRows);
  const Index across = ceil_div(map.columns, map.window_columns);
  const Index down = ceil_div(map.rows, map.window_rows);
  launch(context, Kernel{p, values, tiles, p.heads, across, down},
         p.items * down * across * p.heads * tiles * values, warps * context.warp_size(),
         Shape::bytes_for(warps));
}

void attend(const Context& context, const Problem& p) {
  const Index widest = max(p.width, min(p.value_width, kMostValues));
  const bool fits = with_width(HeadWidths{}, widest, [&](auto width) {
    with_factor(context, p.out, [&](auto element) {
      launch_attention<decltype(element), decltype(width)::value>(context, p);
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
                   op.bias,
                   {op.mask, ScoreOperand(op.key_valid, 1)},
                   {1, op.queries, 1, op.queries},
                   {1, op.keys, 1, op.keys},
                   op.items,
                   op.heads,
                   op.width,
                   op.value_width,
                   op.scale,
                   op.bias.tensor || op.mask.tensor || op.key_valid,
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
  attend(context, {part(0),
                   part(1),
                   part(2),
                   op.pad,
                   op.out,
                   absent(op.out),
                   none,
                   {none, none},
                   queries,
                   keys,
                   op.items,
                   op.heads,
                   op.width,
                   op.width,
                   op.scale,
                   /*has_terms=*/false,
                   /*is_causal=*/false,
                   /*pools=*/pool == 2});
}

}  // namespace jaxops::gpu
