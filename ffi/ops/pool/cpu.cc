// Adaptive average pooling, CPU.
//
// What:   each output is the mean of a rectangle, summed down its columns and then across.
// Tiling: a task makes part of one row of outputs. It first sums the input's rows as they lie, so
//         that both layouts are read in order, and only those sums are transposed.
#include "ffi/cpu/gemm.h"
#include "ffi/ops/pool/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kTaskFloats = 32768;  // Of the column sums, which so stay in L2.

// Sums `count` rows of `n`. Blocks of them are summed apart, to keep the error from growing.
void sum_lines(Rows lines, Index count, Index n, float* sum, Tile spares) {
  constexpr Index kBlock = 256;
  auto add = [&](const float* row, float* to) {
    for (Index i = 0; i < n; i += kLanes) store(to + i, load(to + i) + load(row + i));
  };
  for (Index first = 0; first < count; first += kBlock) {
    float* part = load_row(lines[first], n, first ? spares[0] : sum);
    for (Index line = first + 1; line < min(count, first + kBlock); ++line) {
      add(read_row(lines[line], n, spares[1]), part);
    }
    if (first) add(part, sum);
  }
}

}  // namespace

void run(const AdaptiveAvgPool& op, Context& context) {
  const InputMap& x = op.x;
  const Index c = x.channels, per_output = ceil_div(x.columns, op.columns) * c;
  const Index length = ceil_div(kTaskFloats, per_output), parts = ceil_div(op.columns, length);
  context.parallel_for(op.items * op.rows * parts, [&](Index task, Scratch& scratch) {
    const Index item = task / parts / op.rows, row = task / parts % op.rows;
    const Index first = task % parts * length, end = min(op.columns, first + length);
    const Bin down(row, x.rows, op.rows);
    const Index left = Bin(first, x.columns, op.columns).first;
    const Index width = Bin(end - 1, x.columns, op.columns).end - left;
    const Pointer corner = x.data[item] + x.offset(down.first, left, 0);
    const Tile spares = take_tile(2, x.planar ? max(width, c) : width * c, scratch);
    const Index stride = x.planar ? padded(c) : c;
    const Tile sums{scratch.take(padded(x.planar ? padded(width) * stride : width * c)), stride};
    if (!x.planar) sum_lines({corner, x.columns * c}, down.size(), width * c, sums.data, spares);
    const Tile planes = take_tile(x.planar * kLanes, width, scratch);
    for (Index channel = 0; x.planar && channel < c; channel += kLanes) {
      for (Index i = 0; i < kLanes; ++i) {
        const Pointer plane = corner + min(channel + i, c - 1) * x.channel_stride();
        sum_lines({plane, x.columns}, down.size(), width, planes[i], spares);
      }
      for (Index j = 0; j < width; j += kLanes) {
        transpose(planes.data + j, planes.stride, sums[j] + channel, stride);
      }
    }

    float* mean = scratch.take(padded(c));
    for (Index column = first; column < end; ++column) {
      const Bin across(column, x.columns, op.columns);
      sum_lines({pointer_to(sums[across.first - left]), stride}, across.size(), c, mean, spares);
      const float share = 1.0f / static_cast<float>(down.size() * across.size());
      for (Index i = 0; i < c; i += kLanes) store(mean + i, load(mean + i) * share);
      write_row(mean, c, op.out[item] + (row * op.columns + column) * c);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
