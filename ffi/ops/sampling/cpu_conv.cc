// Deformable convolution and its gradients, CPU.
//
// What:   a pixel's *patch* is, for each tap, mask * the bilinear sample at that tap's moved place.
//         The rest is a dense layer for each group of channels.
// Tiling: a task samples the patches of a range of pixels straight into the left operand of its
//         products. The gradient takes a chunk of an image's pixels at a time: their patches and
//         the patches' gradients wait in shared scratch for the weight's sums and for scatter.h.
#include "ffi/cpu/layer.h"
#include "ffi/cpu/sums.h"
#include "ffi/ops/sampling/cpu.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Interpolation kMode = Interpolation::kLinear;

// Each group's part of a row of patches has a vector's room after it.
struct PatchLayout {
  Index inputs, outputs, depth, spacing, width;  // The first four are those of a group.

  explicit PatchLayout(const DeformConvInput& op)
      : inputs(op.map.channels / op.groups),
        outputs(op.outputs / op.groups),
        depth(op.taps() * inputs),
        spacing(padded(depth) + kLanes),
        width(op.groups * spacing) {}
};

// One tap and one group of offsets, for up to kLanes consecutive pixels.
class Points {
 public:
  TapBlock block;  // Its weights include the mask.
  Index count = 0;

  Points(const DeformConvInput& op, Index item, Scratch& scratch)
      : op_(op),
        layout_(op),
        item_(item),
        per_pixel_(op.point(1, 0, 0)),
        pairs_(scratch.take(3 * kLanes * per_pixel_)),
        factors_(pairs_ + 2 * kLanes * per_pixel_) {}

  // Calls `body()` for each tap and group of the pixels from `first` on, with `block` set.
  template <class Body>
  void visit(Index first, Index end, const Body& body) {
    first_ = first, count = min(kLanes, end - first);
    copy(op_.offsets[item_] + 2 * first * per_pixel_, 2 * count * per_pixel_, pointer_to(pairs_));
    if (op_.mask)
      copy(op_.mask[item_] + first * per_pixel_, count * per_pixel_, pointer_to(factors_));
    Index ys[kLanes], xs[kLanes];
    for (Index i = 0; i < count; ++i) {
      ys[i] = (first + i) / op_.across.outputs, xs[i] = (first + i) % op_.across.outputs;
    }
    for (tap_ = 0; tap_ < op_.taps(); ++tap_) {
      const Index row = tap_ / op_.across.taps, column = tap_ % op_.across.taps;
      for (group_ = 0; group_ < op_.offset_groups; ++group_) {
        coordinates_[0] = coordinates_[1] = splat(__builtin_nanf(""));
        mask_ = splat(1.0f);
        for (Index i = 0; i < count; ++i) {
          const Index point = op_.point(i, group_, tap_);
          coordinates_[0][i] = op_.across.place(xs[i], column) + pairs_[2 * point];
          coordinates_[1][i] = op_.down.place(ys[i], row) + pairs_[2 * point + 1];
          if (op_.mask) mask_[i] = factors_[point];
        }
        locate<kMode, 2>(op_.map, coordinates_, block);
        JAXOPS_EACH(k, 4) {
          shares_[k] = load(block.weights[k]);
          store(block.weights[k], load<Mask>(block.pixels[k]) >= 0 ? shares_[k] * mask_ : Vec{});
        }
        body();
      }
    }
  }

  // Calls `body(channel, n, column of the patch)` for the channels that these points move.
  template <class Body>
  void for_channels(const Body& body) const {
    const Index width = op_.map.channels / op_.offset_groups, end = (group_ + 1) * width;
    for (Index channel = group_ * width, n; channel < end; channel += n) {
      const Index group = channel / layout_.inputs, within = channel % layout_.inputs;
      n = min(end - channel, layout_.inputs - within);
      body(channel, n, group * layout_.spacing + tap_ * layout_.inputs + within);
    }
  }

  void sample(const MapReader& map, Tile patches) const {
    for_channels([&](Index channel, Index n, Index column) {
      map.sample(block, count, channel, n, patches.from(0, column));
    });
  }

  // Puts the gradients of the offsets and the mask in the places of their values.
  void differentiate(const MapReader& map, Tile d_patches) {
    Vec dots[4] = {}, slopes[2], d_mask{};
    for_channels([&](Index channel, Index n, Index column) {
      map.add_dots(block, channel, n, d_patches.from(0, column), dots);
    });
    JAXOPS_VARIANT::differentiate<kMode, 2>(op_.map, coordinates_, dots, slopes);
    JAXOPS_EACH(k, 4) d_mask += shares_[k] * dots[k];
    for (Index i = 0; i < count; ++i) {
      const Index point = op_.point(i, group_, tap_);
      JAXOPS_EACH(axis, 2) pairs_[2 * point + axis] = slopes[axis][i] * mask_[i];
      factors_[point] = d_mask[i];
    }
  }

  void write_gradients(const DeformConv2dBackward& op) const {
    const Index start = first_ * per_pixel_, n = count * per_pixel_;
    if (op.d_offsets) write_row(pairs_, 2 * n, op.d_offsets[item_] + 2 * start);
    if (op.d_mask) write_row(factors_, n, op.d_mask[item_] + start);
  }

 private:
  const DeformConvInput& op_;
  const PatchLayout layout_;
  const Index item_, per_pixel_;
  float *const pairs_, *const factors_;
  Index first_ = 0, tap_ = 0, group_ = 0;
  Vec coordinates_[2], mask_, shares_[4];
};

// The rows of a chunk, from pixel `first` on. A source of the scatter is kLanes of them.
struct Chunk {
  Index item, first, count;
  Tile g, patches, d_patches;
  Reach* reaches;
};

void differentiate_rows(const DeformConv2dBackward& op, const Chunk& c, Index start, Index end,
                        Scratch& scratch) {
  const PatchLayout layout(op);
  const bool for_points = op.d_offsets || op.d_mask;
  Gemm gemm(scratch);
  for (Index group = 0; group < op.groups; ++group) {
    const Tile g = c.g.from(0, group * padded(layout.outputs));
    for (Index r = start; r < end; ++r) {
      load_row(op.cotangent[c.item] + ((c.first + r) * op.outputs + group * layout.outputs),
               layout.outputs, g[r]);
    }
    if (!(op.d_x || for_points)) continue;
    gemm.multiply({g.from(start, 0), rounding_for(op.map.data)},
                  {op.kernel[c.item] + group * layout.outputs, op.outputs, true}, end - start,
                  layout.depth, layout.outputs, c.d_patches.from(start, group * layout.spacing));
  }
  const MapReader map(op.map.data[c.item], op.map.pixels, op.map.channels, scratch);
  Points points(op, c.item, scratch);
  for (Index r = start; r < end; r += kLanes) {
    Reach& reach = c.reaches[r / kLanes] = {};
    points.visit(c.first + r, c.first + end, [&] {
      reach.include(points.block);
      if (op.d_kernel) points.sample(map, c.patches.from(r, 0));
      if (for_points) points.differentiate(map, c.d_patches.from(r, 0));
    });
    points.write_gradients(op);
  }
}

void add_to_weights(const DeformConv2dBackward& op, const Chunk& c, Context& context) {
  const PatchLayout layout(op);
  for (Index group = 0; group < op.groups; ++group) {
    const Tile g = c.g.from(0, group * padded(layout.outputs));
    ChunkSums sums(c.count, rounding_for(op.map.data));
    sums.add_products(c.patches.from(0, group * layout.spacing), g, layout.depth, layout.outputs,
                      op.d_kernel[c.item] + group * layout.outputs, op.outputs);
    sums.add_rows(g, {}, layout.outputs, op.d_bias[c.item] + group * layout.outputs);
    sums.run(context);
  }
}

void add_to_map(const DeformConv2dBackward& op, const Chunk& c, float* total, Context& context) {
  const Index sources = ceil_div(c.count, kLanes), channels = op.map.channels;
  Reach all;
  for (Index i = 0; i < sources; ++i) all.include(c.reaches[i]);
  auto fill = [&](Index, const Band& band, Scratch& scratch) {
    Points points(op, c.item, scratch);
    band.for_each_source([&](Index source) {
      points.visit(c.first + source * kLanes, c.first + c.count, [&] {
        const bool has_taps = band.localize(points.block);
        points.for_channels([&](Index channel, Index n, Index column) {
          const Tile terms = c.d_patches.from(source * kLanes, column);
          if (has_taps) band.add(points.block, points.count, channel, n, terms);
        });
      });
    });
    const float* sums = band.finish();
    for (Index i = 0; i < band.count * channels; ++i) total[band.first * channels + i] += sums[i];
  };
  for_each_band(context, c.reaches, 1, sources, all.first, all.end, channels, fill);
}

}  // namespace

void run(const DeformConv2d& op, Context& context) {
  const PatchLayout layout(op);
  const Partition parts(context, op.items * op.pixels(), op.pixels(), 2 * layout.width, op.outputs,
                        layout.depth * op.outputs, false);
  context.parallel_for(parts.tasks(), [&](Index task, Scratch& scratch) {
    const Part part = parts[task];
    const Index item = part.first / op.pixels(), first = part.first % op.pixels();
    const MapReader map(op.map.data[item], op.map.pixels, op.map.channels, scratch);
    const Tile patches = take_tile(part.count, layout.width, scratch);
    Points points(op, item, scratch);
    for (Index r = 0; r < part.count; r += kLanes) {
      points.visit(first + r, first + part.count, [&] { points.sample(map, patches.from(r, 0)); });
    }
    Gemm gemm(scratch);
    const Tile sums = take_tile(part.count, layout.outputs, scratch);
    float* bias = scratch.take(padded(layout.outputs));
    for (Index group = 0; group < op.groups; ++group) {
      const Index column = group * layout.outputs;
      const Rows out{op.out[item] + (first * op.outputs + column), op.outputs};
      load_row(op.bias[item] + column, layout.outputs, bias);
      gemm.expect_epilogue(out, {});
      gemm.multiply({patches.from(0, group * layout.spacing), rounding_for(op.map.data)},
                    {op.kernel[item] + column, op.outputs}, part.count, layout.outputs,
                    layout.depth, sums, false, [&](const Strip& strip) {
                      finish_strip(strip, bias, Activation::kNone, {}, out, nullptr);
                    });
    }
  });
}

void run(const DeformConv2dBackward& op, Context& context) {
  const PatchLayout layout(op);
  const Index g_width = op.groups * padded(layout.outputs), size = op.map.pixels * op.map.channels;
  const Index most = min(op.pixels(), ChunkSums::chunk_rows(4 * layout.width + g_width));
  Chunk c{0,
          0,
          0,
          shared_tile(most, g_width, context),
          shared_tile(most, layout.width, context),
          shared_tile(padded(most), layout.width, context),
          shared_reaches(most, context)};
  const bool is_f32 = op.d_x.base.dtype == DType::kF32;
  float* wide = context.shared(op.d_x && !is_f32 ? size : 0);
  auto copy_map = [&](Pointer from, Pointer to) {
    context.parallel_ranges(op.d_x ? size : 0, 1,
                            [&](Index at, Index n, Scratch&) { copy(from + at, n, to + at); });
  };
  for (; c.item < op.items; ++c.item) {
    float* total = is_f32 ? floats(op.d_x[c.item]) : wide;
    copy_map({}, pointer_to(total));
    for (c.first = 0; c.first < op.pixels(); c.first += c.count) {
      const Index left = op.pixels() - c.first;
      c.count = ceil_div(left, ceil_div(left, most));
      const Index parts = round_up(ceil_div(c.count, 2 * Partition::kFewRows), context.threads());
      const Index height = padded(ceil_div(c.count, parts));
      context.parallel_for(ceil_div(c.count, height), [&](Index task, Scratch& scratch) {
        differentiate_rows(op, c, task * height, min((task + 1) * height, c.count), scratch);
      });
      add_to_weights(op, c, context);
      if (op.d_x) add_to_map(op, c, total, context);
    }
    if (!is_f32) copy_map(pointer_to(total), op.d_x[c.item]);
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
