// Layer norm and softmax, CPU.
//
// Tiling: a task is a range of rows. Lanes run along the row, which is read from memory once; later
//         passes find it in cache. Narrow rows are transposed instead, kLanes at a time, which
//         fills every lane and needs no sum across them.
#include "ffi/cpu/math.h"
#include "ffi/cpu/rows.h"
#include "ffi/ops/norm/op.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kNarrow = 64;

bool are_narrow(const Tensor& x, Index first, Index count, Index n) {
  return n <= kNarrow && x.strides[0] == n && x.is_evenly_spaced(first, count);
}

// Calls `body(columns)`, which changes in place the `n` columns of kLanes adjacent rows.
template <class Body>
void for_narrow_rows(Pointer x, Index rows, Index n, Pointer out, const Body& body) {
  Vec columns[kNarrow];
  float* square = reinterpret_cast<float*>(columns);
  float spare[kLanes * (kNarrow + 1)] = {};
  for (Index first = 0; first < rows * n; first += kLanes * n) {
    // A row's last vector reaches into what follows it, so the last rows go through `spare`.
    const Index count = min(kLanes * n, rows * n - first);
    const bool has_room = first + count + kLanes <= rows * n;
    const float* from = has_room && x.dtype == DType::kF32 ? floats(x + first) : spare;
    float* to = has_room && out.dtype == DType::kF32 ? floats(out + first) : spare;
    if (from == spare) copy(x + first, count, pointer_to(spare));
    for (Index c = 0; c < n; c += kLanes) transpose(from + c, n, square + c * kLanes, kLanes);
    body(columns);
    // From the right, so that what spills into the next row is overwritten.
    for (Index c = padded(n) - kLanes; c >= 0; c -= kLanes) {
      transpose(square + c * kLanes, kLanes, to + c, n);
    }
    if (to == spare) copy(pointer_to(spare), count, out + first);
  }
}

void normalize_columns(Vec* x, Index n, float eps, const float* scale, const float* bias) {
  Vec pivot{}, sum{}, squares{};  // As in Norm::standardize.
  for (Index c = 0; c < n; ++c) pivot += x[c];
  pivot /= static_cast<float>(n);
  for (Index c = 0; c < n; ++c) sum += x[c] -= pivot;
  const Vec mean = sum / static_cast<float>(n);
  for (Index c = 0; c < n; ++c) {
    x[c] -= mean;
    squares += x[c] * x[c];
  }
  Vec deviation = squares / static_cast<float>(n) + eps;
  JAXOPS_EACH(lane, kLanes) deviation[lane] = __builtin_sqrtf(deviation[lane]);
  const Vec inverse = 1.0f / deviation;
  for (Index c = 0; c < n; ++c) x[c] = x[c] * inverse * scale[c] + bias[c];
}

void softmax_columns(Vec* x, Index n) {
  Vec peak = x[0], total{};
  for (Index c = 1; c < n; ++c) peak = larger(peak, x[c]);
  for (Index c = 0; c < n; c += kInterleave) {
    Vec weights[kInterleave];
    JAXOPS_EACH(i, kInterleave) weights[i] = c + i < n ? x[c + i] - peak : splat(-kInfinity);
    exp_negative(weights);
    JAXOPS_EACH(i, kInterleave) total += x[c + i] = weights[i];
  }
  const Vec inverse = 1.0f / total;
  for (Index c = 0; c < n; ++c) x[c] *= inverse;
}

}  // namespace

void run(const LayerNorm& op, Context& context) {
  const Index n = op.width, run = shared_run(op.scale, op.bias);
  const Index height = ceil_div(Context::kElementsPerTask, padded(n)), down = ceil_div(run, height);
  context.parallel_for(op.items / run * down, [&](Index task, Scratch& scratch) {
    const Index start = task / down * run, first = start + task % down * height;
    const Norm norm(op.scale[first], op.bias[first], n, op.eps, scratch);
    const Index count = min(height, start + run - first);
    if (are_narrow(op.x, first, count, n)) {
      return for_narrow_rows(op.x[first], count, n, op.out[first], [&](Vec* columns) {
        normalize_columns(columns, n, op.eps, norm.scale(), norm.bias());
        const Tile flat{reinterpret_cast<float*>(columns), 0};
        if (op.gelu) activate_rows(flat, 1, n * kLanes, nullptr, Activation::kGelu);
      });
    }
    float* spare = scratch.take(padded(n));
    for (Index item = first; item < first + count; ++item) {
      const Pointer out = op.out[item];
      float* row = row_for(out, n, spare);
      norm.apply(op.x[item], row);
      if (op.gelu) activate_rows({row, 0}, 1, n, nullptr, Activation::kGelu);
      write_row(row, n, out);
    }
  });
}

void run(const Softmax& op, Context& context) {
  const Index n = op.width;
  context.parallel_ranges(op.items, padded(n), [&](Index first, Index count, Scratch& scratch) {
    if (are_narrow(op.x, first, count, n)) {
      return for_narrow_rows(op.x[first], count, n, op.out[first],
                             [&](Vec* columns) { softmax_columns(columns, n); });
    }
    float* spare = scratch.take(padded(n));
    for (Index item = first; item < first + count; ++item) {
      const float* x = read_row(op.x[item], n, spare);
      const Pointer out = op.out[item];
      float* row = row_for(out, n, spare);

      Vec peaks = splat(-kInfinity);
      Index i = 0;
      for (; i + kLanes <= n; i += kLanes) peaks = larger(peaks, load(x + i));
      if (i < n) peaks = larger(peaks, first_lanes(n - i) ? load(x + i) : peaks);
      const float peak = largest_of(peaks);

      const float inverse = 1.0f / sum_row(n, [&](Index j) {
                              const Vec weight = exp_negative(load(x + j) - peak);
                              store(row + j, weight);
                              return weight;
                            });
      for (i = 0; i < n; i += kLanes) store(row + i, load(row + i) * inverse);
      write_row(row, n, out);
    }
  });
}

}  // namespace jaxops::JAXOPS_VARIANT
