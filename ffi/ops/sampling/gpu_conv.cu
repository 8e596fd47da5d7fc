// Deformable convolution and its gradients, GPU.
//
// What:   a product of patches and the kernel (see gemm.h), one for each group of channels. The
//         patches are sampled straight into shared memory.
// Tiling: the gradient takes one tap at a time. Its samples, and then their gradients, pass through
//         the workspace, with the two products of a dense layer and the gradients of gpu.cu.
#include <stdexcept>

#include "ffi/gpu/gemm.h"
#include "ffi/gpu/sums.h"
#include "ffi/ops/dense/gpu_backward.h"
#include "ffi/ops/sampling/gpu.h"

namespace jaxops::gpu {
namespace {

struct DeformProblem {
  static constexpr bool kLeftAlongDepth = true, kRightAlongDepth = false;
  static constexpr int kBlocks = 1;  // With two, the sampling would spill registers.
  struct Note {
    Index item;
    int y, x;
  };
  DeformConvInput op;  // Its tensors are numbered by the items that share a kernel.
  Epilogue epilogue;
  Index members;
  Divisor groups, group_inputs, moved_together, taps_across, out_rows, out_columns;

  template <class T>
  struct Task {
    static constexpr int N = kPerChunk<T>;
    const DeformProblem& p;
    const Corner corner;
    Note* const notes;
    const Index depth;
    Index first_channel, output;
    const T* kernel;

    JAXOPS_DEVICE Task(const DeformProblem& problem, const Corner& corner_, Note* notes_)
        : p(problem),
          corner(corner_),
          notes(notes_),
          depth(p.op.kernel ? p.op.taps() * p.group_inputs.size() : 0) {
      Index item = corner.product;
      const Index group = p.groups.split(item);
      item *= p.members;
      first_channel = group * p.group_inputs.size();
      output = group * (p.op.outputs / p.op.groups) + corner.column;
      kernel = typed<T>(p.op.kernel[item] + output);
      if (thread() >= corner.rows) return;
      Index index = corner.row + thread();
      const int x = static_cast<int>(p.out_columns.split(index));
      const int y = static_cast<int>(p.out_rows.split(index));
      notes[thread()] = {item + index, y, x};
    }

    // `count` elements of patch `i` from `k` on, which belong to one tap and one group of offsets.
    JAXOPS_DEVICE Floats<N> sample(int i, Index k, int count) const {
      Floats<N> sum{};
      if (i >= corner.rows || k >= depth) return sum;
      const DeformConvInput& conv = p.op;
      const Note note = notes[i];
      const Index channel = first_channel + p.group_inputs.split(k);
      Index group = channel;
      p.moved_together.split(group);
      const Index point = conv.point(note.y * conv.across.outputs + note.x, group, k);
      const Index column = p.taps_across.split(k);
      const Pointer pair = conv.offsets[note.item] + 2 * point;
      const float factor = conv.mask ? load_one(conv.mask[note.item] + point, 0, true) : 1.0f;
      const int columns = conv.map.axes[0].size;
      const float w = static_cast<float>(columns), h = static_cast<float>(conv.map.axes[1].size);
      const Interval<OneLane> x(conv.across.place(note.x, column) + load_one(pair, 0, true), w);
      const Interval<OneLane> y(conv.down.place(note.y, k) + load_one(pair, 1, true), h);
      const T* map = item_of<T>(conv.map.data, note.item) + channel;
      JAXOPS_ROLLED
      for (int tap = 0; tap < 4; ++tap) {
        if (!(y.has(tap / 2, h) && x.has(tap % 2, w))) continue;
        const int pixel = (y.first() + tap / 2) * columns + x.first() + tap % 2;
        const auto values = Chunk<T>::load(map + pixel * conv.map.channels, count).floats();
        const float weight = y.weight(tap / 2) * x.weight(tap % 2) * factor;
        JAXOPS_EACH(c, N) sum[c] += weight * values[c];
      }
      return sum;
    }

    template <class Left, class Right>
    JAXOPS_DEVICE void stage(const Left& left, const Right& right, Index first, int count) const {
      stage_matrix(right, Right::kRows, count, corner.columns, kernel + first * p.op.outputs,
                   p.op.outputs);
      const int run = (p.group_inputs.size() | p.moved_together.size()) % N == 0 ? N : 1;
      for_own_rows(left, Left::kRows, [&](int i, int column) {
        T* to = left.row(i) + column;
        JAXOPS_ROLLED
        for (int j = 0; j < N; j += run) {
          const Chunk<T> chunk = Chunk<T>::of(sample(i, first + column + j, run));
          if (run == N) return chunk.put(to);
          using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
          reinterpret_cast<Bits*>(to)[j] = static_cast<Bits>(chunk.words[0]);
        }
      });
    }

    template <class Left>
    JAXOPS_DEVICE void adjust(const Left&, Index, int) const {}

    template <int kCount>
    JAXOPS_DEVICE void write(int row, int column, int count, const Floats<kCount>& values) const {
      const Note note = notes[row];
      const Index pixel = note.y * p.op.across.outputs + note.x;
      p.epilogue.write(note.item, pixel * p.op.outputs, output + column, count, values);
    }
  };
};

PointLists points_of(const DeformConvInput& op, Index tap) {
  return {op.map,
          op.offsets,
          op.mask,
          op.pixels(),
          op.offset_groups,
          op.map.channels / op.offset_groups,
          op.taps(),
          tap,
          op.across,
          op.down,
          op.across.outputs,
          tap % op.across.taps,
          tap / op.across.taps};
}

}  // namespace

void run(const DeformConv2d& op, Context& context) {
  require_one_dtype("`x`, `kernel` and `out`", op.out, {op.map.data, op.kernel});
  const Grouping by{op.kernel};
  DeformConvInput grouped = op;
  for (Tensor* each : {&grouped.map.data, &grouped.offsets, &grouped.mask, &grouped.kernel}) {
    *each = by(*each);
  }
  const Epilogue epilogue{op.bias, absent(op.out), absent(op.out), op.out, Activation::kNone};
  const DeformProblem problem{grouped,
                              epilogue.grouped(by),
                              by.members,
                              op.groups,
                              op.map.channels / op.groups,
                              op.map.channels / op.offset_groups,
                              op.across.taps,
                              op.down.outputs,
                              op.across.outputs};
  run_gemm(context, op.out, problem, by.groups * op.groups, by.members * op.pixels(),
           op.outputs / op.groups);
}

void run(const DeformConv2dBackward& op, Context& context) {
  require_one_dtype("`x`, `kernel` and `cotangent`", op.cotangent, {op.map.data, op.kernel});
  if (op.groups > 1) throw std::invalid_argument("on a GPU, it takes no `groups`");
  const Index c = op.map.channels, pixels = op.pixels(), last = op.taps() - 1;
  const Tensor g = with_inner_axis(op.cotangent, pixels, op.outputs), none = absent(op.offsets);
  if (op.d_bias) sum_rows(context, g, op.outputs, with_inner_axis(op.d_bias, pixels, 0));
  const Tensor running = context.take_rows(op.offsets, op.d_x ? op.map.pixels * c : 0, DType::kF32);
  const Tensor d_samples = context.take_rows(op.offsets, pixels * c, DType::kF32);
  const SortedLists sorted =
      op.d_x ? room_to_sort(context, points_of(op, 0), op.items) : SortedLists{};
  Tensor samples = d_samples;  // They take turns in the same memory.
  samples.base.dtype = g.base.dtype;
  for (Index& stride : samples.strides) stride *= 4 / byte_width(g.base.dtype);
  for (Index tap = 0; tap <= last; ++tap) {
    const PointLists points = points_of(op, tap);
    auto of_tap = [&](Tensor kernel) {
      kernel.base = kernel.base + tap * c * op.outputs;
      return with_inner_axis(kernel, pixels, 0);
    };
    if (op.d_kernel) {
      sample_points(context, points, op.items, samples);
      weight_gradient(context, with_inner_axis(samples, pixels, c), g, c, op.outputs,
                      of_tap(op.d_kernel));
    }
    if (!(op.d_x || op.d_offsets || op.d_mask)) continue;
    input_gradient(context, g, of_tap(op.kernel), c, op.outputs,
                   with_inner_axis(d_samples, pixels, c));
    differentiate_points(context, points, op.items, d_samples, op.d_offsets, op.d_mask);
    if (!op.d_x) continue;
    scatter_points(context, points, op.items, sorted, d_samples, tap > 0 ? running : none,
                   tap < last ? running : op.d_x);
  }
}

}  // namespace jaxops::gpu
