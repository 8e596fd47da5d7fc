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
//         columns so that those columns' A stay in L2. A task is up to kQueryBlock queries, with
//         lanes along them as in flash.h.
// int8:   each channel of `source` is standardized first, and W and the bias make up for that.
//         cpu_int8.h has the arithmetic.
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
  Tile weight;              // Times the scale. Its last row is the bias.
  Tile turns;               // For each vector, the cosine and sine of each pair of channels.
  Tile moments;             // In int8: each channel's mean and standard deviation.
  Tile codes, value_codes;  // In int8: a row for each token, and one for each tile of values.

  Memory(const MemoryAttention& op_, Context& context)
      : op(op_),
        vectors(op.columns + op.rows + 2),
        places(reinterpret_cast<Place*>(context.shared(op.keys * (sizeof(Place) / sizeof(float))))),
        sources(shared_tile(op.keys, padded(op.source_width) + op.value_width, context)),
        values(sources.from(0, op.keys ? padded(op.source_width) : 0)),
        weight(shared_tile(op.source_width + 1, op.width, context)),
        turns(shared_tile(vectors, op.width / 2, context)),
        moments(shared_tile(2, op.source_width, context)),
        codes(shared_tile(op.is_int8 * op.keys, rounded_floats(op.source_width), context)),
        value_codes(shared_tile(op.is_int8 * ceil_div(op.keys, kKeyTile),
                                Int8Values::floats(op.value_width), context)) {}

  Int8Values int8_values(Index key) const { return {op.value_width, value_codes[key / kKeyTile]}; }

  void read(Index item, Context& context) {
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
    if (op.is_int8 && count > 0) round_tokens(context);
  }

  void round_tokens(Context& context) const {
    const Index m = op.source_width;
    context.parallel_for(ceil_div(m, kLanes), [&](Index i, Scratch&) { measure(i * kLanes); });
    for (Index i = 0; i < m; ++i) {
      for (Index j = 0; j < op.width; ++j) {
        weight[m][j] += moments[0][i] * weight[i][j];
        weight[i][j] *= moments[1][i];
      }
    }
    context.parallel_for(ceil_div(count, kKeyTile), [&](Index tile, Scratch&) {
      const Index key = tile * kKeyTile, end = min(key + kKeyTile, count);
      int8_values(key).set(values.from(key, 0), end - key);
      for (Index j = key; j < end; ++j) {
        for (Index i = 0; i < m; i += kLanes) {
          const Vec centred = load(sources[j] + i) - load(moments[0] + i);
          store(sources[j] + i, centred / load(moments[1] + i));
        }
        round_row(sources[j], m, codes[j]);
      }
    });
  }

  // Notes the mean and the standard deviation of a vector of channels. Any would do for the exact
  // result, so a channel that is constant takes 1.
  void measure(Index channel) const {
    Vec sum{}, mean{}, variance{};
    auto at = [&](Index j) { return load(sources[j] + channel) - mean; };
    for (Index j = 0; j < count; ++j) sum += at(j);
    mean = sum / static_cast<float>(count);
    for (Index j = 0; j < count; ++j) variance += at(j) * at(j);
    store(moments[0] + channel, mean);
    for (int lane = 0; lane < kLanes; ++lane) {
      const float deviation = __builtin_sqrtf(variance[lane] / static_cast<float>(count));
      moments[1][channel + lane] = deviation > 0.0f ? deviation : 1.0f;
    }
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

// Calls `score(token, rows, place)` on strips of the tokens [first, end) that share their place.
template <class Score>
JAXOPS_INLINE void in_strips(const Memory& memory, Index first, Index end, const Score& score) {
  for (Index j = first, after = first; j < end;) {
    const Place place = memory.places[j];
    while (after < end && memory.places[after].by_column == place.by_column &&
           memory.places[after].by_row == place.by_row) {
      ++after;
    }
    // Strips are of even height, since one of a row or two would wait on its own multiply-adds.
    const Index rows = after - j <= kTileRows ? after - j : min(kTileRows, (after - j + 1) / 2);
    score(j, rows, place);
    j += rows;
  }
}

void attend(const Memory& memory, Index item, Index start, Index queries, Scratch& scratch) {
  const MemoryAttention& op = memory.op;
  const Index depth = op.source_width, height = memory.vectors * (depth + 1);
  const Index panels = ceil_div(queries, kTileColumns);
  auto take_panel = [&](Index rows) {
    return Tile{scratch.take(rows * kTileColumns), kTileColumns};
  };
  const Tile panel = take_panel(padded(op.width)), turned = take_panel(op.width / 2);
  const Tile all = take_panel(height * (op.is_int8 ? 1 : panels));
  auto projected = [&](Index index) { return all.from(op.is_int8 ? 0 : index * height, 0); };
  const Tile room =
      take_tile(op.is_int8 * panels, Int8Vectors::floats(memory.vectors, depth), scratch);
  Int8Vectors rounded[kQueryBlock / kTileColumns];
  float* spare = scratch.take(kLanes * padded(op.width));
  for (Index index = 0; index < panels; ++index) {
    auto query = [&](Index j) {
      j += index * kTileColumns;
      return j < queries ? op.q[item] + (start + j) * op.width : Pointer{};
    };
    pack_transposed(query, kTileColumns, op.width, panel.data, spare);
    project_queries(memory, panel, turned, projected(index));
    if (op.is_int8) rounded[index] = {all, memory.vectors, op.columns + 1, depth, room[index]};
  }

  OnlineSoftmax softmax(queries, memory.count, op.value_width, rounding_for(op.q), scratch);
  for (Index key = 0; key < memory.count; key += kKeyTile) {
    const Index end = min(key + kKeyTile, memory.count), stride = memory.sources.stride;
    Upcoming next{pointer_to(memory.sources[end]), 4 * stride,
                  min(kKeyTile, memory.count - end) / 4, 4 * stride};
    for (Index index = 0; index < panels; ++index) {
      auto scores = [&](Index token) { return softmax.scores().from(token - key, 0); };
      if (op.is_int8) {
        in_strips(memory, key, end, [&](Index j, Index rows, Place place) {
          rounded[index].score(memory.codes.from(j, 0), rows, place.by_column, place.by_row,
                               scores(j));
        });
        softmax.add(index * kTileColumns, end - key, memory.int8_values(key));
      } else {
        const Tile own = projected(index);
        in_strips(memory, key, end, [&](Index j, Index rows, Place place) {
          score_strip(memory.sources.from(j, 0), rows, depth, own[place.by_column * (depth + 1)],
                      own[place.by_row * (depth + 1)], scores(j));
        });
        softmax.add(index * kTileColumns, end - key, memory.values.from(key, 0), next);
      }
    }
  }
  softmax.finish([&](Index i) { return op.out[item] + (start + i) * op.value_width; });
}

}  // namespace

void run(const MemoryAttention& op, Context& context) {
  Memory memory(op, context);
  const Index share = round_up(ceil_div(op.queries, context.threads()), kTileColumns);
  const Index block = min(kQueryBlock, share);
  for (Index item = 0; item < op.items; ++item) {
    memory.read(item, context);
    context.parallel_for(ceil_div(op.queries, block), [&](Index task, Scratch& scratch) {
      attend(memory, item, task * block, min(block, op.queries - task * block), scratch);
    });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
