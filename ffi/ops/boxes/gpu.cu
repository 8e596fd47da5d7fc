// `roi_align` and its gradient, GPU.
//
// What:   a bin's samples form a grid, so a pixel's weight is that of its row times that of its
//         column.
// Tiling: a thread makes 16 bytes of a bin's channels. For the gradient, a warp owns a pixel. Its
//         lanes test as many boxes at a time, and it adds those that reach the pixel in order. A
//         box may have any number of samples, so they could not be listed and sorted as points are.
#include "ffi/gpu/elementwise.h"
#include "ffi/ops/boxes/op.h"

namespace jaxops::gpu {
namespace {

JAXOPS_DEVICE Region read_region(const RoiInput& op, Index item, Index box) {
  const Floats<4> values = load<4>(op.boxes[item] + 4 * box, 4);
  return op.region_of({values[0], values[1], values[2], values[3]});
}

// A place's `y` is a box, and its `x` a bin.
struct AlignBody {
  static constexpr int kBlocks = 3;
  RoiAlign op;
  Divisor bins;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    const Region region = read_region(op, p.item, p.y);
    const T* map = item_of<T>(op.x, p.item) + p.channel;
    Index row = p.x;
    const int column = static_cast<int>(bins.split(row));
    Floats<kPerChunk<T>> sum{};
    region.down.for_each_tap(static_cast<int>(row), [&](int y, float share) {
      region.across.for_each_tap(column, [&](int x, float weight) {
        const auto values =
            Chunk<T>::load(map + (y * op.columns + x) * op.channels, p.count).floats();
        JAXOPS_EACH(c, kPerChunk<T>) sum[c] += share * weight * values[c];
      });
    });
    const Index bin = p.y * op.bins_down * op.bins_across + p.x;
    Chunk<T>::of(sum).store(item_of<T>(op.out, p.item) + bin * op.channels + p.channel, p.count);
  }
};

// Whether a sample in the bins [first, end) may have this pixel as a tap.
JAXOPS_DEVICE bool is_near(const BinAxis& axis, int first, int end, float pixel) {
  return axis.samples > 0 && axis.edge(first) <= pixel + 2.0f && axis.edge(end) >= pixel - 2.0f;
}

// Calls `body(bin, weight)` for each bin that has this pixel as a tap.
template <class Body>
JAXOPS_DEVICE void for_each_bin(const BinAxis& axis, int bins, int pixel, const Body& body) {
  const float place = static_cast<float>(pixel);
  JAXOPS_ROLLED
  for (int bin = 0; bin < bins; ++bin) {
    if (!is_near(axis, bin, bin + 1, place)) continue;
    float sum = 0.0f;
    bool is_tap = false;
    axis.for_each_tap(bin, place - 1.0f, place + 1.0f, [&](int tap, float weight) {
      if (tap == pixel) is_tap = true, sum += weight;
    });
    if (is_tap) body(bin, sum);
  }
}

template <class T>
struct AlignGradientKernel {
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp, kBlocks = 4, N = kPerChunk<T>;
  RoiAlignBackward op;
  Divisor tiles, columns, rows;
  Index total;

  JAXOPS_DEVICE void operator()(Index block) const {
    Index item = block * kWarps + warp();
    if (item >= total) return;
    const Index channel = (tiles.split(item) * kWarp + lane()) * N;
    const int x = static_cast<int>(columns.split(item)), y = static_cast<int>(rows.split(item));
    const int count = remaining(op.channels, channel, N);
    const T* terms = item_of<T>(op.cotangent, item) + channel;
    Floats<N> sum{};
    JAXOPS_ROLLED
    for (Index first = 0; first < op.count; first += kWarp) {
      const Region own =
          first + lane() < op.count ? read_region(op, item, first + lane()) : Region{};
      uint64_t near = ballot(is_near(own.down, 0, op.bins_down, static_cast<float>(y)) &&
                             is_near(own.across, 0, op.bins_across, static_cast<float>(x)));
      JAXOPS_ROLLED
      for (; near && count > 0; near &= near - 1) {
        const Index box = first + count_bits(~near & (near - 1));
        const Region region = read_region(op, item, box);
        for_each_bin(region.down, op.bins_down, y, [&](int row, float share) {
          for_each_bin(region.across, op.bins_across, x, [&](int column, float weight) {
            const Index bin = (box * op.bins_down + row) * op.bins_across + column;
            const auto values = Chunk<T>::load(terms + bin * op.channels, count).floats();
            JAXOPS_EACH(c, N) sum[c] += share * weight * values[c];
          });
        });
      }
    }
    Chunk<T>::of(sum).store(item_of<T>(op.d_x, item) + (y * op.columns + x) * op.channels + channel,
                            count);
  }
};

}  // namespace

void run(const RoiAlign& op, Context& context) {
  require_one_dtype("`x` and `out`", op.out, {op.x});
  for_each_chunk(context, op.out,
                 {op.items, op.count, Index{op.bins_down} * op.bins_across, op.channels},
                 AlignBody{op, op.bins_across});
}

void run(const RoiAlignBackward& op, Context& context) {
  require_one_dtype("the gradient of `x` and `cotangent`", op.d_x, {op.cotangent});
  with_element(op.d_x, [&](auto element) {
    using Kernel = AlignGradientKernel<decltype(element)>;
    const Index tiles = ceil_div(op.channels, Kernel::N * context.warp_size());
    const Index total = op.items * op.pixels() * tiles;
    launch(context, Kernel{op, tiles, op.columns, op.rows, total}, ceil_div(total, Kernel::kWarps),
           Kernel::kWarps * context.warp_size());
  });
}

}  // namespace jaxops::gpu
