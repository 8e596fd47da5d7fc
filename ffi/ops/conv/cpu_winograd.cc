// 3x3 convolution by Winograd's F(4x4, 3x3), CPU.
//
// What:   6 x 6 inputs and the kernel are both evaluated at 36 points, multiplied there, and
//         interpolated to 4 x 4 outputs. That takes a quarter of the multiply-adds.
// Tiling: lanes run along the channels. A task takes enough squares to pay for reading the weights,
//         and few enough that their transforms stay in L2.
#include "ffi/ops/conv/cpu_input.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

// The points are 0, +-kA, +-kB and infinity. These round less than the usual 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr int kPoints = 36;
constexpr Index kSquares = 4 * kTileRows;
// With more weights than this in a tap for each output pixel, their transform costs what it saves.
constexpr Index kWeightsPerPixel = 128;

struct InputTransform {
  static constexpr int kIn = 6, kOut = 6;
  static JAXOPS_INLINE void apply(const Vec (&x)[6], Vec (&y)[6]) {
    const Vec even_a = x[4] - kB2 * x[2], odd_a = x[3] - kB2 * x[1];
    const Vec even_b = x[4] - kA2 * x[2], odd_b = x[3] - kA2 * x[1];
    y[0] = even_a - kA2 * (x[2] - kB2 * x[0]);
    y[1] = even_a + kA * odd_a;
    y[2] = even_a - kA * odd_a;
    y[3] = even_b + kB * odd_b;
    y[4] = even_b - kB * odd_b;
    y[5] = x[5] - kB2 * x[3] - kA2 * odd_a;
  }
};

struct KernelTransform {
  static constexpr int kIn = 3, kOut = 6;
  static JAXOPS_INLINE void apply(const Vec (&x)[3], Vec (&y)[6]) {
    constexpr float kAtA = 2 * kA2 * (kA2 - kB2), kAtB = 2 * kB2 * (kB2 - kA2);
    y[0] = x[0] / (kA2 * kB2);
    y[1] = (x[0] + kA2 * x[2] + kA * x[1]) / kAtA;
    y[2] = (x[0] + kA2 * x[2] - kA * x[1]) / kAtA;
    y[3] = (x[0] + kB2 * x[2] + kB * x[1]) / kAtB;
    y[4] = (x[0] + kB2 * x[2] - kB * x[1]) / kAtB;
    y[5] = x[2];
  }
};

struct OutputTransform {
  static constexpr int kIn = 6, kOut = 4;
  static JAXOPS_INLINE void apply(const Vec (&x)[6], Vec (&y)[4]) {
    const Vec even_a = x[1] + x[2], odd_a = x[1] - x[2], even_b = x[3] + x[4], odd_b = x[3] - x[4];
    y[0] = x[0] + even_a + even_b;
    y[1] = kA * odd_a + kB * odd_b;
    y[2] = kA2 * even_a + kB2 * even_b;
    y[3] = x[5] + kA * kA2 * odd_a + kB * kB2 * odd_b;
  }
};

// Transforms a square of vectors, which `read(i, j)` gives, down and then across.
template <class Transform, class Read, class Write>
JAXOPS_INLINE void transform_square(const Read& read, const Write& write) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Vec middle[kOut][kIn], x[kIn], y[kOut];
  JAXOPS_EACH(j, kIn) {
    JAXOPS_EACH(i, kIn) x[i] = read(i, j);
    Transform::apply(x, y);
    JAXOPS_EACH(i, kOut) middle[i][j] = y[i];
  }
  JAXOPS_EACH(i, kOut) {
    Transform::apply(middle[i], y);
    JAXOPS_EACH(j, kOut) write(i, j, y[j]);
  }
}

// By panel of outputs, point and input: the order in which a task reads them.
void transform_kernel(const Convolution& op, Pointer kernel, float* weights, Context& context) {
  const Index c = op.inputs, panels = ceil_div(op.outputs, kTileColumns);
  context.parallel_ranges(panels * c, kPoints * kTileColumns, [&](Index first, Index n, Scratch&) {
    for (Index index = first; index < first + n; ++index) {
      const Index column = index / c * kTileColumns, width = min(kTileColumns, op.outputs - column);
      float taps[9][kTileColumns];
      for (int tap = 0; tap < 9; ++tap) {
        load_row(kernel + ((tap * c + index % c) * op.outputs + column), width, taps[tap]);
      }
      float* to = weights + (index / c * kPoints * c + index % c) * kTileColumns;
      for (Index v = 0; v < width; v += kLanes) {
        transform_square<KernelTransform>(
            [&](int i, int j) { return load(taps[3 * i + j] + v); },
            [&](int i, int j, Vec y) { store(to + (6 * i + j) * c * kTileColumns + v, y); });
      }
    }
  });
}

struct Square {
  Index item, y, x;
};

// Leaves square s's values at point p in row `s`, from column `p * padded(inputs)`, of `to`.
void transform_inputs(const Convolution& op, const ConvInput& input, const Square* squares,
                      Index count, Tile to, Scratch& scratch) {
  const Index c = op.inputs, spacing = padded(c);
  const Tile pixels = take_tile(kPoints, c, scratch);
  for (Index s = 0; s < count; ++s) {
    const Square& at = squares[s];
    // Column x is kept in slot x % 6, so the two that the last square shares are still there.
    const float* columns[6];
    for (int j = 0; j < 6; ++j) {
      const Tile column = pixels.from((at.x + j) % 6 * 6, 0);
      columns[j] = column.data;
      for (int i = 0; i < 6 && (j >= 2 || s == 0 || at.x == 0); ++i) {
        input.read(at.item, at.y + i - op.down.before, at.x + j - op.across.before, 0, c,
                   column[i]);
      }
    }
    for (Index v = 0; v < c; v += kLanes) {
      transform_square<InputTransform>(
          [&](int i, int j) { return load(columns[j] + i * pixels.stride + v); },
          [&](int i, int j, Vec y) { store(to[s] + (6 * i + j) * spacing + v, y); });
    }
  }
}

void convolve_squares(const Convolution& op, const ConvInput& input, float* weights,
                      const Square* squares, Index count, Scratch& scratch) {
  const Index c = op.inputs, columns = op.across.outputs;
  const Tile values = take_tile(count, kPoints * padded(c), scratch);
  const Tile products = take_tile(count, kPoints * kTileColumns, scratch);
  const Tile results = take_tile(16, kTileColumns, scratch);
  const float* bias = load_row(op.bias[squares[0].item], op.outputs, scratch);
  transform_inputs(op, input, squares, count, values, scratch);
  for (Index column = 0; column < op.outputs; column += kTileColumns) {
    const Index width = min(kTileColumns, op.outputs - column);
    for (int point = 0; point < kPoints; ++point, weights += c * kTileColumns) {
      multiply_tiles(values.from(0, point * padded(c)), {weights, kTileColumns}, count, width, c,
                     products.from(0, point * kTileColumns));
    }
    for (Index s = 0; s < count; ++s) {
      const Square& at = squares[s];
      for (Index v = 0; v < width; v += kLanes) {
        transform_square<OutputTransform>(
            [&](int i, int j) { return load(products[s] + (6 * i + j) * kTileColumns + v); },
            [&](int i, int j, Vec y) { store(results[4 * i + j] + v, y); });
      }
      for (Index i = 0; i < min(4, op.down.outputs - at.y); ++i) {
        const Pointer out = op.out[at.item] + (((at.y + i) * columns + at.x) * op.outputs + column);
        finish_rows(results.from(4 * i, 0), min(4, columns - at.x), width, bias + column,
                    op.activation, {}, {out, op.outputs}, nullptr);
      }
    }
  }
}

}  // namespace

// It looks at one image alone, so that a batch has the bits of its items.
bool suits_winograd(const Convolution& op) {
  auto suits = [](const ConvAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.outputs >= 16;
  };
  return suits(op.down) && suits(op.across) && op.groups == 1 && min(op.inputs, op.outputs) >= 16 &&
         max(op.inputs, op.outputs) <= 512 &&
         op.inputs * op.outputs / kWeightsPerPixel / op.down.outputs <= op.across.outputs;
}

void convolve_by_winograd(const Convolution& op, const ConvInput& input, Context& context) {
  const Index across = ceil_div(op.across.outputs, 4), each = ceil_div(op.down.outputs, 4) * across;
  const Index run = shared_run(op.kernel, op.bias), total = run * each;
  float* weights = context.shared(kPoints * op.inputs * round_up(op.outputs, kTileColumns));
  for (Index item = 0; item < op.items; item += run) {
    transform_kernel(op, op.kernel[item], weights, context);
    context.parallel_for(ceil_div(total, kSquares), [&](Index task, Scratch& scratch) {
      const Index count = min(kSquares, total - task * kSquares);
      Square squares[kSquares] = {};
      for (Index s = 0, i = task * kSquares; s < count; ++s, ++i) {
        squares[s] = {item + i / each, i % each / across * 4, i % across * 4};
      }
      convolve_squares(op, input, weights, squares, count, scratch);
    });
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
