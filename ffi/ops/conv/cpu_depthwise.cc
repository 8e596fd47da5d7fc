// Depthwise convolution, CPU.
//
// What:   as cpu.cc, with no sum over channels, so lanes run along them.
// Tiling: a task stages the inputs of kSide by kSide output pixels of kChannels channels. The sums
//         of kPixels neighbours stay in registers, and at stride 1 one load serves several of them.
#include "ffi/ops/conv/cpu_input.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kSide = 16, kChannels = 4 * kLanes;
constexpr int kPixels = 8;

// Adds a row's taps from `tap` on, kTaps at a time, and returns the first that is left.
template <int kTaps>
JAXOPS_INLINE Index slide(Vec (&sums)[kPixels], Tile line, Tile weights, Index tap, Index taps) {
  for (; tap + kTaps <= taps; tap += kTaps) {
    Vec weight[kTaps];
    JAXOPS_EACH(j, kTaps) weight[j] = load(weights[tap + j]);
    JAXOPS_EACH(p, kPixels + kTaps - 1) {
      const Vec x = load(line[tap + p]);
      JAXOPS_EACH(j, kTaps) {
        if (p >= j && p - j < kPixels) sums[p - j] += x * weight[j];
      }
    }
  }
  return tap;
}

// One vector of channels of `count` pixels. The staged rows are `columns` pixels long.
void sum_pixels(const Convolution& op, Tile corner, Index columns, Tile weights, Index count,
                Tile out) {
  const Index taps = op.across.taps, stride = op.across.stride;
  Vec sums[kPixels] = {};
  for (Index i = 0; i < op.down.taps; ++i) {
    const Tile line = corner.from(i * columns, 0), row = weights.from(i * taps, 0);
    Index tap = 0;
    if (stride == 1 && count == kPixels) {
      tap = slide<3>(sums, line, row, slide<7>(sums, line, row, 0, taps), taps);
    }
    for (; tap < taps; ++tap) {
      const Vec weight = load(row[tap]);
      JAXOPS_EACH(p, kPixels) sums[p] += load(line[min(p, count - 1) * stride + tap]) * weight;
    }
  }
  JAXOPS_EACH(p, kPixels) store(out[p], sums[p]);
}

}  // namespace

void convolve_depthwise(const Convolution& op, const ConvInput& input, Context& context) {
  const ConvAxis &down = op.down, &across = op.across;
  // With a stride, fewer outputs keep the staged inputs about as many.
  const Index height = ceil_div(kSide, down.stride), width = ceil_div(kSide, across.stride);
  const Index slices = ceil_div(op.outputs, kChannels), wide = ceil_div(across.outputs, width);
  const Index per_item = ceil_div(down.outputs, height) * wide * slices;
  context.parallel_for(op.items * per_item, [&](Index task, Scratch& scratch) {
    const Index item = task / per_item, tile = task % per_item / slices;
    const Index channel = task % slices * kChannels, n = min(kChannels, op.outputs - channel);
    const Index y0 = tile / wide * height, y1 = min(y0 + height, down.outputs);
    const Index x0 = tile % wide * width, count = min(width, across.outputs - x0);
    const Index top = y0 * down.stride - down.before, left = x0 * across.stride - across.before;
    const Index columns = (count - 1) * across.stride + across.taps;

    const Tile weights = take_tile(down.taps * across.taps, n, scratch);
    for (Index tap = 0; tap < down.taps * across.taps; ++tap) {
      load_row(op.kernel[item] + (tap * op.outputs + channel), n, weights[tap]);
    }
    const float* bias = load_row(op.bias[item] + channel, n, scratch);
    const Tile staged = take_tile(((y1 - y0 - 1) * down.stride + down.taps) * columns, n, scratch);
    const Tile sums = take_tile(kSide + 1, n, scratch);

    for (Index y = y0, ready = 0; y < y1; ++y) {
      const Index first = (y - y0) * down.stride;
      for (ready = max(ready, first); ready < first + down.taps; ++ready) {
        for (Index x = 0; x < columns; ++x) {
          input.read(item, top + ready, left + x, channel, n, staged[ready * columns + x]);
        }
      }
      const Index offset = (y * across.outputs + x0) * op.outputs + channel;
      const Rows out{op.out[item] + offset, op.outputs};
      for (Index x = 0; x < count; ++x) prefetch(out[x], n);
      for (Index x = 0; x < columns; ++x) input.foresee(item, top + ready, left + x, channel, n);
      for (Index c = 0; c < n; c += kLanes) {
        for (Index x = 0; x < count; x += kPixels) {
          sum_pixels(op, staged.from(first * columns + x * across.stride, c), columns,
                     weights.from(0, c), min(kPixels, count - x), sums.from(x, c));
        }
      }
      finish_rows(sums, count, n, bias, op.activation, {op.position[item] + offset, op.outputs},
                  out, sums[kSide]);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
