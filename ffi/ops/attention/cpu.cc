// Attention and window attention, CPU.
//
// What:   out = softmax(scale * q k^T + bias, over the keys that are not masked) v.
// Tiling: a task is a block of one head's queries; flash.h does the arithmetic. A window's tokens
//         are read from the packed map and written to theirs, so nothing is partitioned.
//         Where there are few queries, tasks also share out the keys, in slices that follow from
//         the shapes alone.
#include "ffi/ops/attention/cpu_terms.h"
#include "ffi/ops/attention/flash.h"

namespace jaxops::JAXOPS_VARIANT {

namespace {

constexpr Index kLeastSlice = 2 * kKeyTile, kEnoughTasks = 32;

// Takes `queries` queries from `start` over the keys [begin, end).
Flash attend(const Attention& op, const Head& head, Index start, Index queries, Index begin,
             Index end, Scratch& scratch) {
  const Index d = op.width, e = op.value_width;
  Flash flash(
      queries, op.keys, d, e, op.scale, rounding_for(op.q),
      [&](Index i, float*) { return head.token(op.q, start + i, d); }, scratch);
  const bool has_few = queries <= kTileColumns;
  const bool in_place = has_few && !op.key_valid && d > 0 && e > 0 &&
                        op.k.base.dtype == DType::kF32 && op.v.base.dtype == DType::kF32;
  for (Index tile = begin; tile < end; tile += kKeyTile) {
    Index key = tile, count = min(kKeyTile, end - tile);
    head.trim(key, count);
    if (count == 0) continue;
    if (in_place) {
      flash.set_tile({floats(head.token(op.k, key, d)), op.heads * d},
                     {floats(head.token(op.v, key, e)), op.heads * e});
    }
    for (Index j = 0; !in_place && j < count; ++j) {
      // The products of so few queries are too short to fetch the next tile behind.
      if (has_few && key + j + 16 < end) {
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
  return flash;
}

// Joins one query's results over `slices` slices into the first. Each has its statistics after it.
void join_slices(Tile results, Index slices, Index width) {
  auto statistics = [&](Index slice) { return results[slice] + padded(width); };
  auto has_keys = [&](Index slice) { return statistics(slice)[1] != 0.0f; };
  float peak = -kInfinity, total = 0.0f;
  for (Index slice = 0; slice < slices; ++slice) {
    if (has_keys(slice) && statistics(slice)[0] > peak) peak = statistics(slice)[0];
  }
  for (Index slice = 0; slice < slices; ++slice) {
    const float* own = statistics(slice);
    const float weight = has_keys(slice) ? exp_negative(splat(own[0] - peak))[0] / own[1] : 0.0f;
    scale_tile(results.from(slice, 0), 1, width, weight);
    if (slice > 0) add_row(results[slice], width, results[0]);
    total += weight;
  }
  statistics(0)[0] = peak == -kInfinity ? 0.0f : peak;
  statistics(0)[1] = total == 0.0f ? 0.0f : 1.0f / total;
  scale_tile(results, 1, width, statistics(0)[1]);
}

}  // namespace

void run(const Attention& op, Context& context) {
  // A causal block decides which masked values are multiplied by 0. That shows if one is not
  // finite, so its size must not follow the thread count.
  const Index groups = op.items * op.heads, e = op.value_width;
  const Index block = op.is_causal ? 128 : query_block(context, groups, op.queries);
  const Index blocks = ceil_div(op.queries, block);
  const Index wanted = ceil_div(kEnoughTasks, groups * ceil_div(op.queries, kFewestQueries));
  const Index slices = op.is_causal ? 1 : max(min(op.keys / kLeastSlice, wanted), 1);
  const Index length = ceil_div(op.keys, slices), rows = slices > 1 ? groups * op.queries : 0;
  const Tile results = shared_tile(rows * slices, padded(e) + 2, context);

  context.parallel_for(slices * groups * blocks, [&](Index task, Scratch& scratch) {
    const Index group = task / blocks % groups, slice = task / blocks / groups;
    const Head head(op, group / op.heads, group % op.heads, kKeyTile, scratch);
    // Last blocks first: under a causal mask they are the longest.
    const Index start = (blocks - 1 - task % blocks) * block;
    const Index queries = min(block, op.queries - start);
    const Index end = min(op.keys, op.is_causal ? start + queries : (slice + 1) * length);
    Flash flash = attend(op, head, start, queries, slice * length, end, scratch);
    auto own = [&](Index i) { return results[(group * op.queries + start + i) * slices + slice]; };
    flash.finish(
        [&](Index i) { return rows ? pointer_to(own(i)) : head.token(op.out, start + i, e); });
    for (Index i = 0; (rows || op.statistics) && i < queries; ++i) {
      flash.summarize(i,
                      rows ? own(i) + padded(e) : floats(head.token(op.statistics, start + i, 2)));
    }
  });
  context.parallel_ranges(rows, slices * e, [&](Index first, Index count, Scratch&) {
    for (Index row = first; row < first + count; ++row) {
      const Index group = row / op.queries, item = group / op.heads;
      const Index at = row % op.queries * op.heads + group % op.heads;
      const float* joined = results[row * slices];
      join_slices(results.from(row * slices, 0), slices, e);
      write_row(joined, e, op.out[item] + at * e);
      if (op.statistics) write_row(joined + padded(e), 2, op.statistics[item] + at * 2);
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
    const Rounding rounding = op.is_int8 ? Rounding::kNone : rounding_for(op.qkv);
    Flash flash(queries, keys, d, d, op.scale, rounding, query, scratch);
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
