// Attention to a memory of maps, CPU.
//
// What:   out = softmax(scale * q k^T) v, for the keys k = R (source W + bias). R rotates the first
//         half of a key's channels by its column x, and the second half by its row y.
// Method: no key is ever made. R and W move to the query's side, where each half gives a vector
//         of the source's width: A[x] for every column, and B[y] for every row. Then
//             score = (A[x] + B[y]) . source,
//         and the tokens of all maps at one pixel share that sum. The bias is one more row of W,
//         for a channel of `source` that is 1. Tokens after the maps take an extra column and an
//         extra row, whose angles are 0.
// Tiling: the valid tokens are copied once a call, pixel by pixel, in strips of kStripColumns
//         columns so that those columns' A stay in L2. A task is kQueryBlock queries, with lanes
//         along them as in flash.h.
#include "ffi/cpu/micro_kernel.h"
#include "ffi/ops/attention/flash.h"
#include "ffi/ops/attention/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kStripColumns = 8;
constexpr Index kQueryBlock = 64;  // At SAM 2's sizes, their A and B take 2 MB.
static_assert(kQueryBlock % kTileColumns == 0);

// A token, and which of a query's vectors its score takes. The columns' come before the rows'.
struct Place {
  Index token, by_column, by_row;
};

// What all the queries of one item share.
struct Memory {
  const MemoryAttention& op;
  Index vectors, count = 0;
  Place* places;
  Tile sources, values;
  Tile weight;  // Times the scale. Its last row is the bias.
  Tile turns;   // For each vector, the cosine and sine of each pair of channels.

  Memory(const MemoryAttention& op_, Context& context)
      : op(op_),
        vectors(op.columns + op.rows + 2),
        places(reinterpret_cast<Place*>(context.shared(op.keys * (sizeof(Place) / sizeof(float))))),
        sources(shared_tile(op.keys, padded(op.source_width) + op.value_width, context)),
        values(sources.from(0, op.keys ? padded(op.source_width) : 0)),
        weight(shared_tile(op.source_width + 1, op.width, context)),
        turns(shared_tile(vectors, op.width / 2, context)) {}

  static Tile shared_tile(Index rows, Index columns, Context& context) {
    const Index stride = tile_stride(columns);
    float* data = context.shared(rows * stride);
    prefer_huge_pages(data, rows * stride * sizeof(float));
    return {data, stride};
  }

  void load(Index item, Context& context) {
    list_tokens(op.key_valid[item].bytes);
    const Index m = op.source_width, e = op.value_width;
    context.parallel_ranges(count, m + e, [&](Index first, Index length, Scratch&) {
      for (Index j = first; j < first + length; ++j) {
        load_row(op.source[item] + places[j].token * m, m, sources[j]);
        load_row(op.v[item] + places[j].token * e, e, values[j]);
      }
    });
    for (Index i = 0; i <= m; ++i) {
      load_row(i < m ? op.weight[item] + i * op.width : op.bias[item], op.width, weight[i]);
      for (Index j = 0; j < op.width; ++j) weight[i][j] *= op.scale;
    }
    load_turns(op.column_angles[item], op.columns, turns);
    load_turns(op.row_angles[item], op.rows, turns.from(op.columns + 1, 0));
  }

  void list_tokens(const char* valid) {
    count = 0;
    auto add = [&](Index token, Index y, Index x) {
      if (!valid || valid[token]) places[count++] = {token, x, op.columns + 1 + y};
    };
    const Index pixels = op.maps ? op.rows * op.columns : 0;
    for (Index left = 0; pixels && left < op.columns; left += kStripColumns) {
      for (Index y = 0; y < op.rows; ++y) {
        for (Index x = left; x < min(left + kStripColumns, op.columns); ++x) {
          for (Index map = 0; map < op.maps; ++map) add(map * pixels + y * op.columns + x, y, x);
        }
      }
    }
    for (Index token = op.maps * pixels; token < op.keys; ++token) add(token, op.rows, op.columns);
  }

  // For `positions` rows of angles, and then for one of zeros.
  void load_turns(Pointer angles, Index positions, Tile to) const {
    const Index pairs = op.width / 4;
    for (Index i = 0; i <= positions; ++i) {
      copy(i < positions ? angles + i * pairs : Pointer{}, pairs, pointer_to(to[i]));
      for (Index j = pairs - 1; j >= 0; --j) {
        const float angle = to[i][j];
        to[i][2 * j] = __builtin_cosf(angle);
        to[i][2 * j + 1] = __builtin_sinf(angle);
      }
    }
  }
};

// Writes every A[x] and B[y] of a panel of queries, each as a panel of `source_width + 1` rows.
void project_queries(const Memory& memory, Tile queries, Tile turned, Tile out) {
  const Index half = memory.op.width / 2, height = memory.op.source_width + 1;
  for (Index vector = 0; vector < memory.vectors; ++vector) {
    const Index first = vector <= memory.op.columns ? 0 : half;
    for (Index j = 0; j < half; j += 2) {
      const float cosine = memory.turns[vector][j], sine = memory.turns[vector][j + 1];
      JAXOPS_EACH(v, kTileVectors) {
        const Vec even = load(queries[first + j] + v * kLanes);
        const Vec odd = load(queries[first + j + 1] + v * kLanes);
        store(turned[j] + v * kLanes, even * cosine + odd * sine);
        store(turned[j + 1] + v * kLanes, odd * cosine - even * sine);
      }
    }
    multiply_tiles(memory.weight.from(0, first), turned, height, kTileColumns, half,
                   out.from(vector * height, 0));
  }
}

// The scores of `rows` tokens that share the panels `a` and `b`. There are at most kRows.
template <int kRows = kTileRows>
void score_strip(Tile sources, Index rows, Index depth, const float* a, const float* b, Tile out) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return score_strip<kRows - 1>(sources, rows, depth, a, b, out);
  }
  auto sum = [&](Index k, int v) {
    return load(a + k * kTileColumns + v * kLanes) + load(b + k * kTileColumns + v * kLanes);
  };
  Vec sums[kRows][kTileVectors];
  JAXOPS_EACH(r, kRows) {
    JAXOPS_EACH(v, kTileVectors) sums[r][v] = sum(depth, v);
  }
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) {
    float right[kTileColumns];
    JAXOPS_EACH(v, kTileVectors) store(right + v * kLanes, sum(k, v));
    add_products<false>(sums, sources.data + k, sources.stride, right, 0, 1);
  }
  JAXOPS_EACH(r, kRows) {
    JAXOPS_EACH(v, kTileVectors) store(out[r] + v * kLanes, sums[r][v]);
  }
}

// The scores of one panel of queries, for the tokens [first, end).
void score_tile(const Memory& memory, Index first, Index end, Tile projected, Tile scores) {
  const Index depth = memory.op.source_width;
  for (Index j = first, after = first; j < end;) {
    const Place place = memory.places[j];
    while (after < end && memory.places[after].by_column == place.by_column &&
           memory.places[after].by_row == place.by_row) {
      ++after;
    }
    // Strips are of even height, since one of a row or two would wait on its own multiply-adds.
    const Index rows = after - j <= kTileRows ? after - j : min(kTileRows, (after - j + 1) / 2);
    score_strip(memory.sources.from(j, 0), rows, depth, projected[place.by_column * (depth + 1)],
                projected[place.by_row * (depth + 1)], scores.from(j - first, 0));
    j += rows;
  }
}

void attend(const Memory& memory, Index item, Index start, Scratch& scratch) {
  const MemoryAttention& op = memory.op;
  const Index queries = min(kQueryBlock, op.queries - start);
  const Index height = memory.vectors * (op.source_width + 1);
  auto take_panel = [&](Index rows) {
    return Tile{scratch.take(rows * kTileColumns), kTileColumns};
  };
  const Tile panel = take_panel(padded(op.width)), turned = take_panel(op.width / 2);
  const Tile all = take_panel(height * ceil_div(queries, kTileColumns));
  auto projected = [&](Index first) { return all.from(first / kTileColumns * height, 0); };
  float* spare = scratch.take(kLanes * padded(op.width));
  for (Index first = 0; first < queries; first += kTileColumns) {
    auto query = [&](Index j) {
      return first + j < queries ? op.q[item] + (start + first + j) * op.width : Pointer{};
    };
    pack_transposed(query, kTileColumns, op.width, panel.data, spare);
    project_queries(memory, panel, turned, projected(first));
  }

  OnlineSoftmax softmax(queries, memory.count, op.value_width, scratch);
  for (Index key = 0; key < memory.count; key += kKeyTile) {
    const Index end = min(key + kKeyTile, memory.count), stride = memory.sources.stride;
    Upcoming next{pointer_to(memory.sources[end]), 4 * stride,
                  min(kKeyTile, memory.count - end) / 4, 4 * stride};
    for (Index first = 0; first < queries; first += kTileColumns) {
      score_tile(memory, key, end, projected(first), softmax.scores());
      softmax.add(first, end - key, memory.values.from(key, 0), next);
    }
  }
  softmax.finish([&](Index i) { return op.out[item] + (start + i) * op.value_width; });
}

}  // namespace

void run(const MemoryAttention& op, Context& context) {
  Memory memory(op, context);
  for (Index item = 0; item < op.items; ++item) {
    memory.load(item, context);
    context.parallel_for(ceil_div(op.queries, kQueryBlock), [&](Index task, Scratch& scratch) {
      attend(memory, item, task * kQueryBlock, scratch);
    });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
