// `roi_align` and its gradient, CPU.
//
// What:   a bin's samples form a grid, so a pixel's weight is that of its row times that of its
//         column. Samples that share a pixel are merged first.
// Tiling: the unit of work is a *line*, which is one row of a box's bins. Tasks take the lines in
//         the order of their place on the map, so that they find its rows in the cache. For the
//         gradient, the lines are the sources of scatter.h.
#include "ffi/cpu/scatter.h"
#include "ffi/ops/boxes/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

Region read_region(const RoiInput& op, Index item, Index box) {
  float values[4];
  copy(op.boxes[item] + 4 * box, 4, pointer_to(values));
  return op.region_of({values[0], values[1], values[2], values[3]});
}

// The distinct pixels of one bin along one axis, in rising order.
struct AxisWeights {
  int32_t* pixels;
  float* weights;
  Index count = 0;

  AxisWeights(Index size, Scratch& scratch)
      : pixels(reinterpret_cast<int32_t*>(scratch.take(size))), weights(scratch.take(size)) {}

  void set(const BinAxis& axis, int bin) {
    count = 0;
    axis.for_each_tap(bin, [&](int pixel, float weight) {
      if (count > 0 && pixel <= pixels[count - 1]) {
        weights[count - 1 - (pixel < pixels[count - 1] && count > 1)] += weight;
      } else {
        pixels[count] = pixel, weights[count++] = weight;
      }
    });
  }
};

class Line {
 public:
  Line(const RoiInput& op, Scratch& scratch)
      : op_(op), down_(op.rows, scratch), across_(op.columns, scratch) {}

  void move_to(Index item, Index line) {
    region_ = read_region(op_, item, line / op_.bins_down);
    down_.set(region_.down, static_cast<int>(line % op_.bins_down));
  }

  Reach reach() const {
    if (down_.count == 0) return {};
    return {down_.pixels[0] * op_.columns, (down_.pixels[down_.count - 1] + 1) * op_.columns};
  }

  // Calls `body(taps)` one or more times, on the taps of a bin that lie among `count` pixels from
  // `first` on. They count from there.
  template <class Body>
  void for_taps(int bin, Index first, Index count, const Body& body) {
    constexpr Index kMost = 256;
    int32_t pixels[kMost];
    float weights[kMost];
    Index listed = 0;
    across_.set(region_.across, bin);
    for (Index i = 0; i < down_.count; ++i) {
      for (Index j = 0; j < across_.count; ++j) {
        const Index pixel = Index{down_.pixels[i]} * op_.columns + across_.pixels[j] - first;
        if (pixel < 0 || pixel >= count) continue;
        if (listed == kMost) body(Taps{pixels, weights, listed, 1}), listed = 0;
        pixels[listed] = static_cast<int32_t>(pixel);
        weights[listed++] = down_.weights[i] * across_.weights[j];
      }
    }
    body(Taps{pixels, weights, listed, 1});
  }

 private:
  const RoiInput& op_;
  Region region_{};
  AxisWeights down_, across_;
};

Reach* find_reaches(const RoiInput& op, Context& context) {
  const Index lines = op.count * op.bins_down;
  Reach* reaches = shared_reaches(op.items * lines, context);
  context.parallel_ranges(op.items * lines, 64, [&](Index first, Index count, Scratch& scratch) {
    Line line(op, scratch);
    for (Index i = first; i < first + count; ++i) {
      line.move_to(i / lines, i % lines);
      reaches[i] = line.reach();
    }
  });
  return reaches;
}

// Each item's lines, by the first row that they read.
const Index* order_lines(const RoiInput& op, const Reach* reaches, Context& context) {
  const Index lines = op.count * op.bins_down;
  Index* order = reinterpret_cast<Index*>(context.shared(2 * op.items * lines));
  context.parallel_for(op.items, [&](Index item, Scratch& scratch) {
    Index* next = reinterpret_cast<Index*>(load_row({}, 2 * (op.rows + 2), scratch));
    auto row = [&](Index i) {
      return min(reaches[item * lines + i].first / max(op.columns, 1), op.rows);
    };
    for (Index i = 0; i < lines; ++i) ++next[row(i) + 1];
    for (Index y = 0; y < op.rows; ++y) next[y + 1] += next[y];
    for (Index i = 0; i < lines; ++i) order[item * lines + next[row(i)]++] = i;
  });
  return order;
}

}  // namespace

void run(const RoiAlign& op, Context& context) {
  const Index c = op.channels, lines = op.count * op.bins_down, width = op.bins_across * c;
  const Index* order = order_lines(op, find_reaches(op, context), context);
  const Index length = ceil_div(Context::kElementsPerTask, width), runs = ceil_div(lines, length);
  context.parallel_for(op.items * runs, [&](Index task, Scratch& scratch) {
    const Index item = task / runs, first = task % runs * length;
    const MapReader map(op.x[item], op.pixels(), c, scratch);
    float* spare = scratch.take(padded(c));
    Line line(op, scratch);
    for (Index i = first; i < min(first + length, lines); ++i) {
      const Index index = order[item * lines + i];
      line.move_to(item, index);
      for (int bin = 0; bin < op.bins_across; ++bin) {
        const Pointer out = op.out[item] + (index * width + bin * c);
        float* sums = row_for(out, c, spare);
        bool adds = false;
        line.for_taps(bin, 0, op.pixels(), [&](Taps taps) {
          map.mix(taps, c, sums, adds);
          adds = true;
        });
        write_row(sums, c, out);
      }
    }
  });
}

void run(const RoiAlignBackward& op, Context& context) {
  const Index c = op.channels, lines = op.count * op.bins_down;
  auto fill = [&](Index item, const Band& band, Scratch& scratch) {
    float* spare = scratch.take(padded(c));
    Line line(op, scratch);
    band.for_each_source([&](Index index) {
      line.move_to(item, index);
      for (int bin = 0; bin < op.bins_across; ++bin) {
        const Pointer terms = op.cotangent[item] + (index * op.bins_across + bin) * c;
        line.for_taps(bin, band.first, band.count, [&](Taps taps) {
          if (taps.count > 0) band.add(taps, 0, c, read_row(terms, c, spare));
        });
      }
    });
    write_row(band.finish(), band.count * c, op.d_x[item] + band.first * c);
  };
  for_each_band(context, find_reaches(op, context), op.items, lines, 0, op.pixels(), c, fill);
}

}  // namespace jaxops::JAXOPS_VARIANT
