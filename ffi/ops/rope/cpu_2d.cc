// Axial rotary position embedding of a map, CPU.
//
// What:   a head's two halves (a, b) become (a cos - b sin, b cos + a sin). The first half of the
//         angles follow from the pixel's row, and the second from its column.
// Tiling: each row's and column's angles are worked out once. Lanes run along the channels, and a
//         planar input is transposed on its way in, a few vectors of pixels at a time.
#include "ffi/cpu/gemm.h"
#include "ffi/ops/rope/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kPixels = 16 * kLanes;  // Of a planar input, at a time.

// A row for each of the map's rows and then its columns: the cosines of a head's pairs, and then
// the sines. Those of the other axis are zeros, so a pixel's are the sum of two rows.
void fill_angles(const Rope2d& op, Index item, Tile angles, Context& context) {
  const Index h = op.x.rows, f = op.quarter;
  context.parallel_ranges(h + op.x.columns, 32 * f, [&](Index first, Index n, Scratch& scratch) {
    const float* periods = load_row(op.periods[item], f, scratch);
    for (Index line = first; line < first + n; ++line) {
      const Index size = line < h ? h : op.x.columns, i = line < h ? line : line - h;
      const float centre = static_cast<float>(2 * i + 1 - size) / static_cast<float>(size);
      copy({}, angles.stride, pointer_to(angles[line]));
      float* own = angles[line] + (line < h ? 0 : f);
      for (Index j = 0; j < f; ++j) {
        const Rotation by = rotation_by(centre / periods[j]);
        own[j] = by.cos;
        own[angles.stride / 2 + j] = by.sin;
      }
    }
  });
}

// Unless half a head is whole vectors, both rows need a vector's room after them. Each vector that
// runs over is then written again by the next half.
void rotate(const Rope2d& op, const float* x, const float* down, const float* across, float* out) {
  const Index half = 2 * op.quarter, sines = padded(half);
  for (Index start = 0, side = 1; start < op.x.channels; start += half, side = -side) {
    for (Index i = 0; i < half; i += kLanes) {
      const Vec cos = load(down + i) + load(across + i);
      const Vec sin =
          (load(down + sines + i) + load(across + sines + i)) * static_cast<float>(side);
      store(out + start + i, load(x + start + i) * cos - load(x + start + side * half + i) * sin);
    }
  }
}

void rotate_pixels(const Rope2d& op, Index item, Index first, Index count, Tile angles,
                   Scratch& scratch) {
  const InputMap& x = op.x;
  const Index c = x.channels;
  const bool in_place = 2 * op.quarter % kLanes == 0;
  const Tile rows = take_tile(x.planar ? kPixels : 1, c + kLanes, scratch);
  const Tile planes = take_tile(x.planar * kLanes, kPixels, scratch);
  float* spare = scratch.take(padded(c) + kLanes);
  for (Index channel = 0; x.planar && channel < c; channel += kLanes) {
    for (Index i = 0; i < kLanes; ++i) {
      load_row(x.data[item] + x.offset(0, first, min(channel + i, c - 1)), count, planes[i]);
    }
    for (Index j = 0; j < count; j += kLanes) {
      transpose(planes.data + j, planes.stride, rows[j] + channel, rows.stride);
    }
  }
  for (Index pixel = first; pixel < first + count; ++pixel) {
    const Pointer from = x.data[item] + pixel * c, to = op.out[item] + pixel * c;
    const float* values = x.planar   ? rows[pixel - first]
                          : in_place ? read_row(from, c, rows.data)
                                     : load_row(from, c, rows.data);
    float* out = in_place ? row_for(to, c, spare) : spare;
    rotate(op, values, angles[pixel / x.columns], angles[x.rows + pixel % x.columns], out);
    write_row(out, c, to);
  }
}

}  // namespace

void run(const Rope2d& op, Context& context) {
  const Index pixels = op.x.rows * op.x.columns, tasks = ceil_div(pixels, kPixels);
  const Index stride = 2 * padded(2 * op.quarter), run = op.periods.shared_run();
  const Tile angles{context.shared((op.x.rows + op.x.columns) * stride), stride};
  for (Index item = 0; item < op.items; item += run) {
    fill_angles(op, item, angles, context);
    context.parallel_for(run * tasks, [&](Index task, Scratch& scratch) {
      const Index first = task % tasks * kPixels;
      rotate_pixels(op, item + task / tasks, first, min(kPixels, pixels - first), angles, scratch);
    });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
