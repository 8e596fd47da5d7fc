// `grid_sample` and its gradients, GPU. The gradients of a deformable convolution use them too.
//
// What:   out[n,:] = the sum over a point's taps of weight * pixel. With e = <cotangent, pixel>,
// the
//         grid's gradient is the sum of slope * e, and scatter.h makes the map's.
// Tiling: a thread takes 16 bytes of a point's channels, so neighbours read a pixel as one run.
#include <stdexcept>

#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/rows.h"
#include "ffi/ops/sampling/gpu.h"

namespace jaxops::gpu {
namespace {

// A place's `y` is a point, and its `x` a list.
struct GridBody {
  static constexpr int kBlocks = 3;
  PointLists points;
  Tensor out;

  template <class T>
  JAXOPS_DEVICE void at(const Place& place) const {
    const GridPoint p = points.read(place.item, place.x, place.y);
    const Index channel = place.x * points.width + place.channel;
    Floats<kPerChunk<T>> sum{};
    auto add_tap = [&](const auto& values, int i, int j, int k) {
      const float weight =
          points.weight(p, 2, k) * points.weight(p, 1, j) * points.weight(p, 0, i) * p.factor;
      JAXOPS_EACH(c, kPerChunk<T>) sum[c] += weight * values[c];
    };
    points.for_each_tap(p, item_of<T>(points.map.data, place.item) + channel, place.count, add_tap);
    Chunk<T>::of(sum).store(item_of<T>(out, place.item) + place.y * points.map.channels + channel,
                            place.count);
  }
};

// A team of threads takes a point.
template <class T>
struct SlopeKernel {
  static constexpr int kThreads = 256, kBlocks = 2, N = kPerChunk<T>;
  PointLists points;
  Tensor terms, d_coordinates, d_factors;
  Team team;
  Divisor lists, count;
  Index total;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index own = block * (kThreads / team.size) + thread() / team.size;
    Index item = min(own, total - 1);
    const Index list = lists.split(item), point = count.split(item);
    const GridPoint p = points.read(item, list, point);
    float sums[4] = {};  // For each coordinate, and for the factor.
    JAXOPS_ROLLED
    for (Index i = team.rank() * N; i < points.width && own < total; i += team.size * N) {
      const Index channel = list * points.width + i;
      const int n = remaining(points.width, i, N);
      const Floats<N> g = load<N>(terms[item] + (point * points.map.channels + channel), n);
      auto add_tap = [&](const auto& values, int x, int y, int z) {
        float e = 0.0f;
        JAXOPS_EACH(c, N) e += g[c] * values[c];
        const float w[] = {points.weight(p, 0, x), points.weight(p, 1, y), points.weight(p, 2, z)};
        sums[0] += points.slope(p, 0, x) * w[1] * w[2] * e;
        sums[1] += w[0] * points.slope(p, 1, y) * w[2] * e;
        sums[2] += w[0] * w[1] * points.slope(p, 2, z) * e;
        sums[3] += w[0] * w[1] * w[2] * e;
      };
      points.for_each_tap(p, item_of<T>(points.map.data, item) + channel, n, add_tap);
    }
    const bool writes = team.rank() == 0 && own < total;
    const bool moves = points.map.mode != Interpolation::kNearest;
    const Index number = points.number(list, point);
    const Pointer to = d_coordinates[item] + number * points.map.rank;
    JAXOPS_EACH(axis, 3) {
      const float sum = team.sum(sums[axis]) * p.factor;
      store_one(to, axis, writes && to && axis < points.map.rank, moves ? sum : 0.0f);
    }
    const float d_factor = team.sum(sums[3]);
    store_one(d_factors[item] + number, 0, writes && d_factors, d_factor);
  }
};

PointLists points_of(const GridInput& op) {
  return {op.map, op.grid, absent(op.grid), op.points, 1, op.map.channels};
}

}  // namespace

void sample_points(const Context& context, const PointLists& points, Index items,
                   const Tensor& out) {
  require_one_dtype("`x` and its samples", out, {points.map.data});
  for_each_chunk(context, out, {items, points.count, points.lists, points.width},
                 GridBody{points, out});
}

void differentiate_points(const Context& context, const PointLists& points, Index items,
                          const Tensor& terms, const Tensor& d_coordinates,
                          const Tensor& d_factors) {
  if (!(d_coordinates || d_factors)) return;
  with_element(points.map.data, [&](auto element) {
    using Kernel = SlopeKernel<decltype(element)>;
    const Team team{power_of_two_from(ceil_div(points.width, Kernel::N), context.warp_size())};
    const Index total = items * points.count * points.lists;
    launch(context,
           Kernel{points, terms, d_coordinates, d_factors, team, points.lists, points.count, total},
           ceil_div(total, Kernel::kThreads / team.size), Kernel::kThreads);
  });
}

SortedLists room_to_sort(Context& context, const PointLists& points, Index items) {
  if (points.count > kMostEntries) {
    throw std::invalid_argument("on a GPU, the gradient of `x` takes at most 2^30 points");
  }
  return {context,
          points.coordinates,
          items,
          points.lists,
          static_cast<int>(points.count),
          static_cast<int>(points.map.pixels),
          1};
}

void scatter_points(const Context& context, const PointLists& points, Index items,
                    const SortedLists& sorted, const Tensor& terms, const Tensor& before,
                    const Tensor& out) {
  const SampledAxis* axes = points.map.axes;
  sorted.sort(context, points);
  scatter(context,
          {sorted,
           terms,
           before,
           out,
           items,
           points.lists,
           points.width,
           {axes[0].size, axes[1].size, axes[2].size},
           0,
           points.map.mode},
          points, points.count);
}

void run(const GridSample& op, Context& context) {
  sample_points(context, points_of(op), op.items, op.out);
}

void run(const GridSampleBackward& op, Context& context) {
  const PointLists points = points_of(op);
  const Tensor none = absent(op.grid);
  differentiate_points(context, points, op.items, op.cotangent, op.d_grid, none);
  if (!op.d_x) return;
  scatter_points(context, points, op.items, room_to_sort(context, points, op.items), op.cotangent,
                 none, op.d_x);
}

}  // namespace jaxops::gpu
