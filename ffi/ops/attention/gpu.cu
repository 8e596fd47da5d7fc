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
#include "ffi/ops/attention/op.h"

namespace jaxops::gpu {
namespace {

constexpr int kMostValues = 128;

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
    if (grid.window_rows == 1 || grid.window_columns >= grid.columns) return first + i;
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
  Tensor pad, key_valid, out;
  ScoreOperand bias, mask;
  Grid queries, keys;
  Index items, heads, width, value_width;
  float scale;
  bool is_causal, pools;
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
        valid(p.key_valid[item].bytes),
        outside(p.keys.window_rows * p.keys.window_columns - keys.tokens),
        end(keys.tokens + (outside > 0)) {
    if (p.is_causal) end = min(end, min(start + Shape::block_rows(), queries.tokens));
    each_row([&](int m, int r) { peaks[m][r] = -kInfinity, totals[m][r] = 0.0f; });
  }

  template <class Body>
  static JAXOPS_DEVICE void each_row(const Body& body) {
    JAXOPS_EACH(m, Shape::kDown)
      JAXOPS_EACH(r, Layout::kRows) body(m, r);
  }

  // Every warp looks at the same flags, and so they agree.
  JAXOPS_DEVICE Index next(Index at) const {
    for (; valid && at < end; at += Shape::kStep) {
      float found = 0.0f;
      for (int i = lane(); i < remaining(end, at, Shape::kStep); i += kWarp)
        found += valid[at + i] != 0;
      for (int bit = 1; bit < kWarp; bit *= 2) found += shuffle(found, lane() ^ bit);
      if (found > 0.0f) break;
    }
    return at;
  }

  JAXOPS_DEVICE void stage_rows(const typename Shape::Rows& tile) const {
    const T* q = typed<T>(p.q.tensor[item] + (p.q.offset + head * p.width));
    const int width = static_cast<int>(p.width), count = remaining(queries.tokens, start, 1024);
    if (!p.pools) {
      return stage(tile, Shape::block_rows(), width, [&](int i) {
        return i < count ? q + queries.token(p.queries, start + i) * p.q.stride : nullptr;
      });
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
    stage(tile, Shape::kStep, width, [&](int i) -> const T* {
      if (i >= count || (valid && !valid[at + i])) return nullptr;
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

  // Calls `body(key, score)` for this lane's scores of one query, with keys counted from the
  // step's.
  template <class Body>
  static JAXOPS_DEVICE void each_key(typename Shape::Middle& scores, int m, int r,
                                     const Body& body) {
    JAXOPS_EACH(n, kSteps) {
      JAXOPS_EACH(c, Layout::kColumns) body(n * kSide + Layout::column(c), scores[m][n].v[r][c]);
    }
  }

  JAXOPS_DEVICE Index query_of(int m, int r) const {
    return start + Shape::top() + m * kSide + Layout::row(r);
  }

  // Calls `body(row, i, score)`, where `row[i]` is the operand's element for that score. Scores
  // past the last query or key get the last one's.
  template <class Body>
  JAXOPS_DEVICE void each_term(const ScoreOperand& operand, typename Shape::Middle& scores,
                               Index at, const Body& body) const {
    if (!operand.tensor) return;
    const Pointer first =
        operand.tensor[item] + (head * operand.head_stride + at * operand.key_stride);
    const int last = operand.key_stride ? remaining(end, at, Shape::kStep) - 1 : 0;
    each_row([&](int m, int r) {
      const Pointer row = first + min(query_of(m, r), queries.tokens - 1) * operand.query_stride;
      each_key(scores, m, r, [&](int j, float& score) { body(row, j < last ? j : last, score); });
    });
  }

  // Where a key is masked, even a NaN score becomes -inf.
  JAXOPS_DEVICE void mask(typename Shape::Middle& scores, Index at) const {
    each_term(p.bias, scores, at, [](Pointer row, int j, float& score) {
      const float term = load_one(row, j);
      // A finite bias must stay finite in base 2.
      score = term == -kInfinity ? term : score + larger(term, -0x1p127f) * kLog2E;
    });
    each_term(p.mask, scores, at,
              [](Pointer row, int j, float& score) { score = row.bytes[j] ? score : -kInfinity; });
    const int count = remaining(end, at, Shape::kStep);
    if (valid) {
      each_row([&](int m, int r) {
        each_key(scores, m, r, [&](int j, float& score) {
          if (j < count && !valid[at + j]) score = -kInfinity;
        });
      });
    }
    const bool meets_diagonal = p.is_causal && at + Shape::kStep > start;
    if (at + Shape::kStep <= keys.tokens && count == Shape::kStep && !meets_diagonal) return;
    const int filler = remaining(keys.tokens, at, Shape::kStep);
    const float copies = fast_log2(static_cast<float>(outside));
    each_row([&](int m, int r) {
      const int seen = p.is_causal ? remaining(query_of(m, r) + 1, at, count) : count;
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
    mask(scores, at);
    each_row([&](int m, int r) {
      float peak = peaks[m][r];
      each_key(scores, m, r, [&](int, float& x) { peak = fmaxf(peak, x); });
      peak = Layout::across_row(peak, [](float a, float b) { return fmaxf(a, b); });
      const float shift = peak == -kInfinity ? 0.0f : peak;
      const float decay = fast_exp2(peaks[m][r] - shift);
      peaks[m][r] = peak;
      totals[m][r] *= decay;
      each_key(scores, m, r, [&](int, float& x) { totals[m][r] += x = fast_exp2(x - shift); });
      rescale(results, m, r, decay);
    });
  }

  JAXOPS_DEVICE void finish(typename Shape::Results& results) const {
    each_row([&](int m, int r) {
      const float total = Layout::across_row(totals[m][r], [](float a, float b) { return a + b; });
      rescale(results, m, r, total == 0.0f ? 1.0f : fast_reciprocal(total));
    });
    const Index first = start + Shape::top();
    T* out = typed<T>(p.out[item]) + head * p.value_width + channel;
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
                   op.key_valid,
                   op.out,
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
  require_one_dtype("`qkv`, `pad` and `out`", op.out, {op.qkv, op.pad});
  const Index channels = op.heads * op.width, pool = op.pool;
  const Tensor none = absent(op.out);
  attend(context,
         {{op.qkv, 0, 3 * channels},
          {op.qkv, channels, 3 * channels},
          {op.qkv, 2 * channels, 3 * channels},
          op.pad,
          none,
          op.out,
          ScoreOperand(none),
          ScoreOperand(none),
          {op.rows / pool, op.columns / pool, op.window_rows / pool, op.window_columns / pool},
          {op.rows, op.columns, op.window_rows, op.window_columns},
          op.items,
          op.heads,
          op.width,
          op.width,
          op.scale,
          false,
          pool == 2});
}

}  // namespace jaxops::gpu
