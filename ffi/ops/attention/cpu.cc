// Attention and window attention, CPU.
//
// What:   out = softmax(scale * q k^T + bias, over the keys that are not masked) v.
// Tiling: a task is a block of one head's queries; flash.h does the arithmetic. A window's tokens
//         are read from the packed map and written to theirs, so nothing is partitioned.
#include "ffi/ops/attention/cpu_terms.h"
#include "ffi/ops/attention/flash.h"

namespace jaxops::JAXOPS_VARIANT {

void run(const Attention& op, Context& context) {
  // A causal block decides which masked values are multiplied by 0. That shows if one is not
  // finite, so its size must not follow the thread count.
  const Index groups = op.items * op.heads;
  const Index block = op.is_causal ? 128 : query_block(context, groups, op.queries);
  const Index blocks = ceil_div(op.queries, block);
  context.parallel_for(groups * blocks, [&](Index task, Scratch& scratch) {
    const Head head(op, task / blocks / op.heads, task / blocks % op.heads, kKeyTile, scratch);
    // Last blocks first: under a causal mask they are the longest.
    const Index start = (blocks - 1 - task % blocks) * block;
    const Index queries = min(block, op.queries - start), d = op.width, e = op.value_width;
    Flash flash(
        queries, op.keys, d, e, op.scale,
        [&](Index i, float*) { return head.token(op.q, start + i, d); }, scratch);

    const Index end = op.is_causal ? min(op.keys, start + queries) : op.keys;
    for (Index tile = 0; tile < end; tile += kKeyTile) {
      Index key = tile, count = min(kKeyTile, end - tile);
      head.trim(key, count);
      if (count == 0) continue;
      for (Index j = 0; j < count; ++j) {
        // The products of so few queries are too short to fetch the next tile behind.
        if (queries <= kTileColumns && key + j + 16 < end) {
          prefetch(head.token(op.k, key + j + 16, d), d);
          prefetch(head.token(op.v, key + j + 16, e), e);
        }
        flash.set_key(j, head.valid_token(op.k, key + j, d), head.valid_token(op.v, key + j, e));
      }
      const Index next = min(tile + kKeyTile, end), ahead = min(kKeyTile, end - next);
      auto upcoming = [&](const Tensor& tokens, Index width) {
        return Upcoming{head.token(tokens, next, width), op.heads * width, ahead, width};
      };
      flash.attend(count, upcoming(op.k, d), upcoming(op.v, e),
                   [&](Index first, Index columns, Tile scores) {
                     head.adjust(start + first, columns, key, count, scores);
                   });
    }
    flash.finish([&](Index i) { return head.token(op.out, start + i, e); });
    for (Index i = 0; op.statistics && i < queries; ++i) {
      flash.summarize(i, floats(head.token(op.statistics, start + i, 2)));
    }
  });
}

void run(const WindowAttention& op, Context& context) {
  const Index d = op.width, channels = op.heads * d, pool = op.pool;
  const Index across = ceil_div(op.columns, op.window_columns);
  const Index windows = ceil_div(op.rows, op.window_rows) * across;
  const Index most =
      min(op.window_rows, op.rows) * min(op.window_columns, op.columns) / pool / pool;
  const Index groups = op.items * windows * op.heads, block = query_block(context, groups, most);
  const Index blocks = ceil_div(most, block);
  context.parallel_for(groups * blocks, [&](Index task, Scratch& scratch) {
    const Index group = task / blocks, head = group % op.heads;
    const Index window = group / op.heads % windows, item = group / op.heads / windows;
    const Index top = window / across * op.window_rows, left = window % across * op.window_columns;
    const Index rows = min(op.window_rows, op.rows - top);
    const Index columns = min(op.window_columns, op.columns - left), line = columns / pool;
    const Index start = task % blocks * block, queries = min(block, rows / pool * line - start);
    if (queries <= 0) return;

    const Pointer map = op.qkv[item] + head * d;
    auto token = [&](Index y, Index x) {
      return map + ((top + y) * op.columns + left + x) * 3 * channels;
    };
    for (Index y = 0; y < rows && rows * columns <= kKeyTile; ++y) {
      for (Index x = 0; x < columns; ++x) {
        for (Index part = 0; part < 3; ++part) prefetch(token(y, x) + part * channels, d);
      }
    }
    float* spare = scratch.take(padded(d));
    auto query = [&](Index i, float* pooled) {
      const Index y = (start + i) / line * pool, x = (start + i) % line * pool;
      if (pool == 1) return token(y, x);
      pool_cell(token(y, x), 3 * channels, op.columns * 3 * channels, d, pooled, spare);
      return pointer_to(pooled);
    };

    // The tokens beyond the map's edge are all alike, so n of them act as one whose score is
    // higher by log(n). It comes last.
    const Index inside = rows * columns, outside = op.window_rows * op.window_columns - inside;
    const Index keys = inside + (outside > 0);
    Flash flash(queries, keys, d, d, op.scale, query, scratch);
    if (op.is_int8) flash.use_int8(scratch);
    for (Index key = 0, y = 0, x = 0; key < keys; key += kKeyTile) {
      const Index count = min(kKeyTile, keys - key);
      for (Index j = 0; j < count; ++j) {
        const Pointer q = key + j < inside ? token(y, x) : op.pad[item] + head * d;
        flash.set_key(j, q + channels, q + 2 * channels);
        if (++x == columns) x = 0, ++y;
      }
      // The next tile's keys, where they lie evenly: in a window as wide as the map.
      const Index ahead = columns == op.columns ? min(kKeyTile, inside - key - count) : 0;
      auto upcoming = [&](Index part) {
        return Upcoming{token(y, x) + part * channels, 3 * channels, ahead, d};
      };
      flash.attend(count, upcoming(1), upcoming(2), [&](Index, Index width, Tile scores) {
        for (Index i = 0; i < width && key + count > inside; i += kLanes) {
          add_term(scores[count - 1] + i, splat(__builtin_logf(static_cast<float>(outside))));
        }
      });
    }
    const Pointer out = op.out[item] + head * d;
    flash.finish([&](Index i) {
      const Index y = top / pool + (start + i) / line, x = left / pool + (start + i) % line;
      return out + (y * (op.columns / pool) + x) * channels;
    });
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
