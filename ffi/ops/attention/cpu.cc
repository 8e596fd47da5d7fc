// Attention and window attention, CPU.
//
// What:   out = softmax(scale * q k^T + bias, over the keys that are not masked) v.
// Tiling: a task is a block of one head's queries; flash.h does the arithmetic. A window's tokens
//         are read from the packed map and written to theirs, so nothing is partitioned.
#include "ffi/ops/attention/flash.h"
#include "ffi/ops/attention/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// Adds `term` to a vector of scores. Where it is -inf, even a NaN score becomes -inf.
JAXOPS_INLINE void add_term(float* scores, Vec term) {
  store(scores, term == -kInfinity ? term : load(scores) + term);
}

Pointer row_of(const ScoreOperand& operand, Index item, Index head, Index query, Index key) {
  return operand.tensor[item] +
         (head * operand.head_stride + query * operand.query_stride + key * operand.key_stride);
}

// Writes what bias, mask and causality add to one query's scores for `count` keys from `key`.
void score_terms(const Attention& op, Index item, Index head, Index query, Index key, Index count,
                 float* terms) {
  const bool repeats = op.bias.tensor && op.bias.key_stride == 0;
  load_row(row_of(op.bias, item, head, query, key), repeats ? 1 : count, terms);
  for (Index j = 1; repeats && j < count; ++j) terms[j] = terms[0];
  if (const char* keep = row_of(op.mask, item, head, query, key).bytes) {
    if (op.mask.key_stride != 0) {
      for (Index j = 0; j < count; ++j) terms[j] = keep[j] ? terms[j] : -kInfinity;
    } else if (!keep[0]) {
      for (Index j = 0; j < count; ++j) terms[j] = -kInfinity;
    }
  }
  for (Index j = max(query + 1 - key, 0); op.is_causal && j < count; ++j) terms[j] = -kInfinity;
}

}  // namespace

void run(const Attention& op, Context& context) {
  // A causal block decides which masked values are multiplied by 0. That shows if one is not
  // finite, so its size must not follow the thread count.
  const Index groups = op.items * op.heads;
  const Index block = op.is_causal ? 128 : query_block(context, groups, op.queries);
  const Index blocks = ceil_div(op.queries, block);
  context.parallel_for(groups * blocks, [&](Index task, Scratch& scratch) {
    const Index item = task / blocks / op.heads, head = task / blocks % op.heads;
    // Last blocks first: under a causal mask they are the longest.
    const Index start = (blocks - 1 - task % blocks) * block;
    const Index queries = min(block, op.queries - start);
    auto token = [&](Pointer tokens, Index index, Index width) {
      return tokens + (index * op.heads + head) * width;
    };
    const Pointer q = op.q[item], k = op.k[item], v = op.v[item], out = op.out[item];
    const char* valid = op.key_valid[item].bytes;
    Flash flash(
        queries, op.keys, op.width, op.value_width, op.scale,
        [&](Index i, float*) { return token(q, start + i, op.width); }, scratch);
    const Tile terms = take_tile(kLanes, kKeyTile, scratch);

    const Index end = op.is_causal ? min(op.keys, start + queries) : op.keys;
    for (Index tile = 0; tile < end; tile += kKeyTile) {
      Index key = tile, count = min(kKeyTile, end - tile);
      for (; valid && count > 0 && !valid[key]; ++key) --count;
      while (valid && count > 0 && !valid[key + count - 1]) --count;
      if (count == 0) continue;
      for (Index j = 0; j < count; ++j) {
        if (valid && !valid[key + j]) {
          flash.set_key(j, {}, {});
        } else {
          flash.set_key(j, token(k, key + j, op.width), token(v, key + j, op.value_width));
        }
      }
      const Index next = min(tile + kKeyTile, end), ahead = min(kKeyTile, end - next);
      auto upcoming = [&](Pointer tokens, Index width) {
        return Upcoming{token(tokens, next, width), op.heads * width, ahead, width};
      };
      flash.attend(
          count, upcoming(k, op.width), upcoming(v, op.value_width),
          [&](Index first, Index columns, Tile scores) {
            for (Index i = 0; i < columns; i += kLanes) {
              const Index query = start + first + i;
              if (op.bias.tensor || op.mask.tensor || (op.is_causal && key + count - 1 > query)) {
                for (Index lane = 0; lane < kLanes; ++lane) {
                  score_terms(op, item, head, min(query + lane, op.queries - 1), key, count,
                              terms[lane]);
                }
                for (Index j = 0; j < count; j += kLanes) {
                  float square[kLanes][kLanes];
                  transpose(terms[0] + j, terms.stride, square[0], kLanes);
                  for (Index n = 0; n < min(kLanes, count - j); ++n) {
                    add_term(scores[j + n] + i, load(square[n]));
                  }
                }
              }
              for (Index j = 0; valid && j < count; ++j) {
                if (!valid[key + j]) store(scores[j] + i, splat(-kInfinity));
              }
            }
          });
    }
    flash.finish([&](Index i) { return token(out, start + i, op.value_width); });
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
