// The gradients of neighbourhood attention, CPU.
//
// What:   a query is a fine pixel, or a point's corner with its weight w. With e = <cotangent, v>,
//         m = sum of p e and delta = w p (e - m): d_q = scale delta k, d_k = scale delta^T q
//         and d_v = w p^T cotangent. d_bias sums delta, and d_uv follows from the corners' m.
// Tiling: a task is one head of a *slab*, the tiles at one place along the first axis, which it
//         takes in order. Slabs whose spans overlap run in different rounds, so the keys' f32 sums
//         have one writer and a fixed order. Each task has its own sums for the bias.
#include "ffi/ops/neighborhood/cpu_tile.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// What the tasks share. `sums` has, for each item, head and coarse pixel, d_k and then d_v.
struct Shared {
  const Neighborhood& op;
  TapTable table;
  SortedCorners sorted;
  Tile sums;
  float* means;    // By item, corner and head.
  Tile bias_sums;  // By item, slab and head.

  Index key_pixels() const { return Index{op.deep.coarse} * op.down.coarse * op.across.coarse; }
  Tile sums_of(Index item, Index head) const {
    return sums.from((item * op.heads + head) * key_pixels(), 0);
  }
  const NeighborAxis& first_axis() const {
    return op.rank == 3 ? op.deep : op.rank == 2 ? op.down : op.across;
  }
  float* bias_sums_of(Index item, Index slab, Index head) const {
    return bias_sums[(item * first_axis().tiles() + slab) * op.heads + head];
  }
};

class TileGradients {
 public:
  TileGradients(const Shared& shared, Index item, Index head, const Cuboid& cuboid,
                float* bias_sums, Scratch& scratch)
      : shared_(shared),
        op_(shared.op),
        item_(item),
        head_(head),
        cuboid_(cuboid),
        pixels_(op_, cuboid),
        bias_sums_(bias_sums),
        tile_(op_, shared.table, item, head, cuboid, scratch),
        split_(padded(op_.width)),
        rows_(take_tile(kQueries, split_ + op_.value_width, scratch)),
        sums_(take_tile(tile_.keys, split_ + op_.value_width, scratch)),
        d_q_(take_tile(kQueries + pixels_.count, op_.width, scratch)),
        delta_(take_tile(tile_.keys + padded(op_.value_width), kQueries, scratch)) {}

  // `corners` is null for all the tile's pixels.
  void run(const int* corners, int total) {
    const Tile d_pixels = d_q_.from(kQueries, 0);
    copy({}, tile_.keys * sums_.stride, pointer_to(sums_.data));
    copy({}, pixels_.count * d_pixels.stride, pointer_to(d_pixels.data));
    for (int first = 0; first < total; first += kQueries) {
      const Index count = min(kQueries, total - first);
      for (int j = 0; j < kQueries; ++j) locate(corners, min(first + j, total - 1), j);
      differentiate(corners ? corners + first : nullptr, count);
      for (Index j = 0; j < count && op_.d_q; ++j) {
        const Voxel at = queries_[j].at;
        const Index pixel =
            corners ? (at.y - cuboid_.ys.first) * cuboid_.xs.size() + at.x - cuboid_.xs.first
                    : first + j;
        add_row(d_q_[j], op_.width, d_pixels[pixel]);
      }
    }
    const Tile totals = shared_.sums_of(item_, head_);
    tile_.for_each_key([&](int key, Voxel, int pixel) {
      if (totals.data) add_row(sums_[key], split_ + op_.value_width, totals[pixel]);
    });
    for (int i = 0; i < pixels_.count && op_.d_q; ++i) {
      const Index row = Index{pixels_.all[i].pixel} * op_.heads + head_;
      write_row(d_pixels[i], op_.width, op_.d_q[item_] + row * op_.width);
    }
  }

 private:
  void locate(const int* corners, Index index, int j) {
    if (!corners) {
      queries_[j] = pixels_.all[index];
      sources_[j] = queries_[j].pixel;
      shares_[j] = 1.0f;
      return;
    }
    const int c = corners[index] % 4;
    const Corners point = read_point(op_, item_, sources_[j] = corners[index] / 4);
    queries_[j] = corner_of(op_, point, c);
    shares_[j] = point.weight(c);
  }

  void differentiate(const int* corners, Index count) {
    const Index keys = tile_.keys, d = op_.width, e = op_.value_width;
    const Tile p = tile_.p, g = rows_.from(0, split_), columns = delta_.from(keys, 0);
    float inverses[kQueries], means[kQueries];
    tile_.weigh(queries_, count, inverses);
    for (Index j = 0; j < count; ++j) {
      load_row(tile_.query(queries_[j]), d, rows_[j]);
      load_row(op_.cotangent[item_] + (sources_[j] * op_.heads + head_) * e, e, g[j]);
    }
    gather_columns([&](Index j, float*) { return g[j]; }, count, e, columns, g);
    multiply<Form::kByRows>({tile_.v.data, tile_.v.stride, keys, e, columns, delta_}, count);
    for (Index j = 0; j < count; j += kLanes) {
      auto term = [&](Index key) { return load(p[key] + j) * load(delta_[key] + j); };
      const Vec mean = sum_rows(keys, term) * load(inverses + j);
      const Vec factor = load(inverses + j) * load(shares_ + j);
      store(means + j, mean);
      for (Index key = 0; key < keys; ++key) {
        const Vec weight = load(p[key] + j) * factor;
        store(p[key] + j, weight);
        store(delta_[key] + j, weight * (load(delta_[key] + j) - mean));
      }
    }
    for (Index j = 0; j < count && shared_.means; ++j) {
      shared_.means[(item_ * 4 * op_.points + corners[j]) * op_.heads + head_] = means[j];
    }
    for (Index j = 0; j < count && bias_sums_; ++j) {
      const Tile column = delta_.from(0, j);
      tile_.for_each_tap(queries_[j].at,
                         [&](Index key, Index entry) { bias_sums_[entry] += *column[key]; });
    }
    auto add_product = [&](Tile weights, Tile right, Tile sums, Index width) {
      multiply<Form::kByRows>(
          {weights.data, weights.stride, keys, count, right, sums, nullptr, sums}, width);
    };
    if (op_.d_q)
      multiply<Form::kByColumns>({delta_.data, delta_.stride, count, keys, tile_.k, d_q_}, d);
    scale_tile(d_q_, op_.d_q ? count : 0, d, op_.scale);
    scale_tile(rows_, count, d, op_.scale);
    if (op_.d_k) add_product(delta_, rows_, sums_, d);
    if (op_.d_v) add_product(p, g, sums_.from(0, split_), e);
  }

  const Shared& shared_;
  const Neighborhood& op_;
  const Index item_, head_;
  const Cuboid cuboid_;
  const TileQueries pixels_;
  float* const bias_sums_;
  const TileAttention tile_;
  const Index split_;
  const Tile rows_;   // Each query, and then its cotangent.
  const Tile sums_;   // Each key's gradient, and then its value's.
  const Tile d_q_;    // By query, and after those by pixel of the tile.
  const Tile delta_;  // By key, and after those the cotangents by channel.
  Query queries_[kQueries];
  Index sources_[kQueries];  // Rows of the cotangent.
  float shares_[kQueries];
};

void differentiate_tile(const Shared& shared, Index item, Index head, int tile, float* bias_sums,
                        Scratch& scratch) {
  const Neighborhood& op = shared.op;
  const Cuboid cuboid = op.queries_of(op.tile_at(tile));
  const int total = op.samples ? shared.sorted.count(item, tile) : cuboid.size();
  if (total > 0) {
    TileGradients(shared, item, head, cuboid, bias_sums, scratch)
        .run(op.samples ? shared.sorted.begin(item, tile) : nullptr, total);
    return scratch.rewind();
  }
  for_each_voxel(op, cuboid, op.down.fine, op.across.fine, [&](int, Voxel, int pixel) {
    if (op.d_q) copy({}, op.width, op.d_q[item] + (Index{pixel} * op.heads + head) * op.width);
  });
}

// How many slabs apart two spans no longer overlap.
int rounds_for(const NeighborAxis& axis) {
  auto span = [&](int tile) { return axis.span_of(axis.pixels_of(tile)); };
  int rounds = 1;
  for (int tile = 0; tile < axis.tiles(); ++tile) {
    while (tile + rounds < axis.tiles() && span(tile + rounds).first < span(tile).end) ++rounds;
  }
  return rounds;
}

void write_key_gradients(const Shared& shared, Context& context) {
  const Neighborhood& op = shared.op;
  const Index pixels = shared.key_pixels(), d = op.width, e = op.value_width;
  context.parallel_ranges(op.items * op.heads * pixels, d + e, [&](Index first, Index n, Scratch&) {
    for (Index i = first; i < first + n; ++i) {
      const Index item = i / pixels / op.heads, row = i % pixels * op.heads + i / pixels % op.heads;
      if (op.d_k) write_row(shared.sums[i], d, op.d_k[item] + row * d);
      if (op.d_v) write_row(shared.sums[i] + padded(d), e, op.d_v[item] + row * e);
    }
  });
}

void write_point_gradients(const Shared& shared, Context& context) {
  const Neighborhood& op = shared.op;
  context.parallel_ranges(op.items * op.points, 16 * op.heads, [&](Index first, Index n, Scratch&) {
    for (Index i = first; i < first + n; ++i) {
      const Corners point = read_point(op, i / op.points, i % op.points);
      float slopes[2] = {};
      for (int c = 0; c < 4 && !point.is_nan; ++c) {
        float mean = 0.0f;
        for (Index h = 0; h < op.heads; ++h) mean += shared.means[(4 * i + c) * op.heads + h];
        slopes[0] += point.by_u(c) * mean;
        slopes[1] += point.by_v(c) * mean;
      }
      write_row(slopes, 2, op.d_uv[i / op.points] + i % op.points * 2);
    }
  });
}

void add_bias_gradients(const Shared& shared, Context& context) {
  const Neighborhood& op = shared.op;
  const Index size = op.bias_size(), slabs = shared.first_axis().tiles();
  context.parallel_ranges(op.heads * size, op.items * slabs, [&](Index first, Index n, Scratch&) {
    for (Index item = 0; item < op.items; ++item) {
      for (Index i = first; i < first + n; ++i) {
        double sum = 0;
        for (Index slab = 0; slab < slabs; ++slab)
          sum += shared.bias_sums_of(item, slab, i / size)[i % size];
        floats(op.d_bias[item])[i] += static_cast<float>(sum);
      }
    }
  });
}

void differentiate(const Neighborhood& op, Context& context) {
  Shared shared{op, {op, context}, {op, 4, context}, {}, nullptr, {}};
  if (op.d_uv) shared.means = context.shared(op.items * 4 * op.points * op.heads);
  if (op.d_k || op.d_v) {
    const Index stride = padded(op.width) + padded(op.value_width);
    const Index size = op.items * op.heads * shared.key_pixels() * stride;
    shared.sums = {context.shared(size), stride};
    context.parallel_ranges(size, 1, [&](Index first, Index n, Scratch&) {
      copy({}, n, pointer_to(shared.sums.data + first));
    });
  }
  const int slabs = shared.first_axis().tiles(), per_slab = op.tiles() / slabs;
  if (op.d_bias)
    shared.bias_sums = shared_tile(op.items * slabs * op.heads, op.bias_size(), context);
  const int rounds = shared.sums.data ? rounds_for(shared.first_axis()) : 1;
  for (int round = 0; round < rounds; ++round) {
    const Index count = ceil_div(slabs - round, rounds);
    context.parallel_for(op.items * count * op.heads, [&](Index task, Scratch& scratch) {
      const Index item = task / op.heads / count, head = task % op.heads;
      const int slab = round + static_cast<int>(task / op.heads % count) * rounds;
      float* bias_sums = shared.bias_sums_of(item, slab, head);
      if (bias_sums) load_row({}, op.bias_size(), bias_sums);
      for (int tile = slab * per_slab; tile < (slab + 1) * per_slab; ++tile) {
        differentiate_tile(shared, item, head, tile, bias_sums, scratch);
      }
    });
  }
  if (op.d_bias) add_bias_gradients(shared, context);
  if (shared.sums.data) write_key_gradients(shared, context);
  if (op.d_uv) write_point_gradients(shared, context);
}

}  // namespace

void run(const NeighborhoodAttentionBackward& op, Context& context) { differentiate(op, context); }
void run(const NeighborhoodUpsampleBackward& op, Context& context) { differentiate(op, context); }
void run(const NeighborhoodSampleBackward& op, Context& context) { differentiate(op, context); }

}  // namespace jaxops::JAXOPS_VARIANT
