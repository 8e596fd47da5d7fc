// `grid_sample` and its gradients, CPU.
//
// What:   out[n,:] = the sum over a point's taps of weight * pixel. With e = <cotangent, pixel>,
// the
//         grid's gradient is the sum of slope * e, and each pixel gains weight * cotangent.
// Tiling: a task is a run of points, a vector of them at a time. The map's gradient takes a second
//         pass, by bands (see scatter.h), whose sources are runs of kSourcePoints points.
#include "ffi/ops/sampling/cpu.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kSourcePoints = 64;

struct Method {
  decltype(&locate<Interpolation::kLinear, 2>) find_taps;
  decltype(&differentiate<Interpolation::kLinear, 2>) find_gradients;
};

template <int... I>
Method method_of(const SampledMap& map, std::integer_sequence<int, I...>) {
  static constexpr Method kMethods[] = {
      {locate<static_cast<Interpolation>(I / 2), 2 + I % 2>,
       differentiate<static_cast<Interpolation>(I / 2), 2 + I % 2>}...};
  return kMethods[2 * static_cast<int>(map.mode) + map.rank - 2];
}

// Up to kLanes consecutive points of one item.
class Points {
 public:
  TapBlock block;
  Index count = 0;

  Points(const GridInput& op, Index item)
      : op_(op),
        grid_(op.grid[item]),
        method_(method_of(op.map, std::make_integer_sequence<int, 6>{})) {}

  // Lanes beyond the last point are NaN, and so have no taps.
  void move_to(Index first) {
    const int rank = op_.map.rank;
    count = min(kLanes, op_.points - first);
    const float* from = floats(grid_ + first * rank);
    if (count < kLanes || grid_.dtype != DType::kF32) {
      JAXOPS_EACH(i, 3) store(joined_ + i * kLanes, splat(__builtin_nanf("")));
      copy(grid_ + first * rank, count * rank, pointer_to(joined_));
      from = joined_;
    }
    if (rank == 2) split_pairs(from, coordinates_[0], coordinates_[1], Lanes{});
    for (int i = 0; rank == 3 && i < 3 * kLanes; ++i) coordinates_[i % 3][i / 3] = from[i];
    method_.find_taps(op_.map, coordinates_, block);
  }

  void write_gradients(const Vec* dots, Pointer to) {
    Vec gradients[3];
    method_.find_gradients(op_.map, coordinates_, dots, gradients);
    if (op_.map.rank == 2) join_pairs(gradients[0], gradients[1], joined_, Lanes{});
    for (int i = 0; op_.map.rank == 3 && i < 3 * kLanes; ++i) joined_[i] = gradients[i % 3][i / 3];
    write_row(joined_, count * op_.map.rank, to);
  }

 private:
  const GridInput& op_;
  const Pointer grid_;
  const Method method_;
  Vec coordinates_[3];
  float joined_[3 * kLanes];
};

// Calls `body(item, first point, end, scratch)` on runs of whole sources.
template <class Body>
void for_each_run(const GridInput& op, Context& context, const Body& body) {
  const Index cost = (op.map.channels + 8) * taps_of(op.map.mode) / 2;
  const Index length = round_up(ceil_div(2 * Context::kElementsPerTask, cost), kSourcePoints);
  const Index runs = ceil_div(op.points, length);
  context.parallel_for(op.items * runs, [&](Index task, Scratch& scratch) {
    const Index first = task % runs * length;
    body(task / runs, first, min(first + length, op.points), scratch);
  });
}

// Room for the rows of kLanes points, with no gaps between them, and a vector after the last.
Tile take_rows(Index channels, Scratch& scratch) {
  return {load_row({}, kLanes * (channels + 1), scratch), channels};
}

// Whether such rows can be read or written where they lie, up to point `end`.
bool is_in_place(Pointer rows, Index channels, Index first, Index end) {
  return rows.dtype == DType::kF32 &&
         (end - first - kLanes) * channels >= padded(channels) - channels;
}

Tile cotangents_of(const GridSampleBackward& op, Index item, Index first, Tile spare) {
  const Index c = op.map.channels;
  const Pointer rows = op.cotangent[item] + first * c;
  if (is_in_place(rows, c, first, op.points)) return {floats(rows), c};
  copy(rows, min(kLanes, op.points - first) * c, pointer_to(spare.data));
  return spare;
}

}  // namespace

void run(const GridSample& op, Context& context) {
  const Index c = op.map.channels;
  for_each_run(op, context, [&](Index item, Index first, Index end, Scratch& scratch) {
    const MapReader map(op.map.data[item], op.map.pixels, c, scratch);
    const Tile spare = take_rows(c, scratch);
    for (Points points(op, item); first < end; first += kLanes) {
      const Pointer out = op.out[item] + first * c;
      const Tile rows = is_in_place(out, c, first, end) ? Tile{floats(out), c} : spare;
      points.move_to(first);
      map.sample(points.block, points.count, 0, c, rows);
      write_row(rows.data, points.count * c, out);
    }
  });
}

void run(const GridSampleBackward& op, Context& context) {
  const Index c = op.map.channels, sources = ceil_div(op.points, kSourcePoints);
  Reach* reaches = shared_reaches(op.items * sources, context);
  for_each_run(op, context, [&](Index item, Index first, Index end, Scratch& scratch) {
    const MapReader map(op.map.data[item], op.map.pixels, c, scratch);
    const Tile spare = take_rows(c, scratch);
    for (Points points(op, item); first < end; first += kLanes) {
      points.move_to(first);
      Reach& reach = reaches[item * sources + first / kSourcePoints];
      if (first % kSourcePoints == 0) reach = {};
      if (op.d_x) reach.include(points.block);
      if (!op.d_grid) continue;
      Vec dots[TapBlock::kMost];
      for (int k = 0; k < points.block.count; ++k) dots[k] = Vec{};
      map.add_dots(points.block, 0, c, cotangents_of(op, item, first, spare), dots);
      points.write_gradients(dots, op.d_grid[item] + first * op.map.rank);
    }
  });
  auto fill = [&](Index item, const Band& band, Scratch& scratch) {
    const Tile spare = take_rows(c, scratch);
    Points points(op, item);
    band.for_each_source([&](Index source) {
      const Index end = min((source + 1) * kSourcePoints, op.points);
      for (Index first = source * kSourcePoints; first < end; first += kLanes) {
        points.move_to(first);
        if (!band.localize(points.block)) continue;
        band.add(points.block, points.count, 0, c, cotangents_of(op, item, first, spare));
      }
    });
    write_row(band.finish(), band.count * c, op.d_x[item] + band.first * c);
  };
  if (op.d_x) for_each_band(context, reaches, op.items, sources, 0, op.map.pixels, c, fill);
}

}  // namespace jaxops::JAXOPS_VARIANT
