// `conv2d` and `patch_embed`, GPU.
//
// What:   a product of patches and the kernel (see gemm.h), one for each group of channels. Patches
//         are gathered straight into shared memory. A depthwise convolution is direct instead.
// Tiling: there, a thread takes 16 bytes of channels for four neighbouring outputs. At a stride of
//         1 their inputs slide through its registers, so a tap costs one load for all four.
#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/gemm.h"
#include "ffi/ops/conv/gpu_input.h"

namespace jaxops::gpu {
namespace {

struct ConvProblem {
  static constexpr bool kLeftAlongDepth = true, kRightAlongDepth = false;
  static constexpr int kBlocks = 2;
  // A patch: its group's first channel in the image, and its top left corner.
  struct Note {
    const void* image;
    Index y, x;
  };
  Tensor x, kernel;
  Epilogue epilogue;
  ConvAxis down, across;
  Index members, depth, outputs, group_outputs, pixel_stride, channel_stride;
  Divisor groups, group_inputs, taps_across, out_rows, out_columns, out_pixels;

  template <class T>
  struct Task {
    const ConvProblem& p;
    const Corner corner;
    Note* const notes;
    const Index depth;
    Index item, output;
    const T* kernel;

    JAXOPS_DEVICE Task(const ConvProblem& problem, const Corner& corner_, Note* notes_)
        : p(problem), corner(corner_), notes(notes_), depth(p.depth) {
      item = corner.product;
      const Index group = p.groups.split(item);
      item *= p.members;
      output = group * p.group_outputs + corner.column;
      kernel = typed<T>(p.kernel[item] + output);
      if (thread() >= corner.rows) return;
      Index index = corner.row + thread();
      const Index column = p.out_columns.split(index), row = p.out_rows.split(index);
      notes[thread()] = {
          (p.x[item + index] + group * p.group_inputs.size() * p.channel_stride).bytes,
          row * p.down.stride - p.down.before, column * p.across.stride - p.across.before};
    }

    // Element `k` of patch `i`, or null where that is padding.
    JAXOPS_DEVICE const T* element(int i, Index k) const {
      if (i >= corner.rows || k >= depth) return nullptr;
      const Index channel = p.group_inputs.split(k);
      const Index column = p.across.source(notes[i].x + p.taps_across.split(k));
      const Index row = p.down.source(notes[i].y + k);
      if (row < 0 || column < 0) return nullptr;
      return static_cast<const T*>(notes[i].image) +
             (row * p.across.size + column) * p.pixel_stride + channel * p.channel_stride;
    }

    template <class Left, class Right>
    JAXOPS_DEVICE void stage(const Left& left, const Right& right, Index first, int count) const {
      const bool in_chunks = p.channel_stride == 1 && p.group_inputs.size() % kPerChunk<T> == 0;
      for_own_rows(left, Left::kRows, [&](int i, int column) {
        T* to = left.row(i) + column;
        if (in_chunks) {
          const T* from = element(i, first + column);
          if (Chunk<T>::is_aligned(from)) return copy_async(to, from, from != nullptr);
        }
        JAXOPS_ROLLED
        for (int j = 0; j < kPerChunk<T>; ++j) {
          const T* from = element(i, first + column + j);
          to[j] = from ? *from : T{};
        }
      });
      stage_matrix(right, Right::kRows, count, corner.columns, kernel + first * p.outputs,
                   p.outputs);
    }

    template <class Left>
    JAXOPS_DEVICE void adjust(const Left&, Index, int) const {}

    template <int N>
    JAXOPS_DEVICE void write(int row, int column, int count, const Floats<N>& values) const {
      Index index = corner.row + row;
      const Index pixel = p.out_pixels.split(index);
      p.epilogue.write(item + index, pixel * p.outputs, output + column, count, values);
    }
  };
};

void by_patches(const Context& context, const Convolution& op, const Epilogue& epilogue) {
  const Grouping by{op.kernel};
  const Index inputs = op.inputs / op.groups, outputs = op.outputs / op.groups;
  const Index pixels = op.down.outputs * op.across.outputs;
  const ConvProblem problem{by(op.x),
                            by(op.kernel),
                            epilogue.grouped(by),
                            op.down,
                            op.across,
                            by.members,
                            op.down.taps * op.across.taps * inputs,
                            op.outputs,
                            outputs,
                            op.planar ? 1 : op.inputs,
                            op.planar ? op.down.size * op.across.size : 1,
                            op.groups,
                            inputs,
                            op.across.taps,
                            op.down.outputs,
                            op.across.outputs,
                            pixels};
  run_gemm(context, op.x, problem, by.groups * op.groups, by.members * pixels, outputs);
}

struct DepthwiseBody {
  static constexpr int kBlocks = 2, kRun = 4;
  Tensor x, kernel;
  Epilogue epilogue;
  ConvAxis down, across;
  Index channels;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    constexpr int N = kPerChunk<T>;
    const T* image = typed<T>(x[p.item] + p.channel);
    const T* tap = typed<T>(kernel[p.item] + p.channel);
    const Index left = p.x * kRun * across.stride - across.before;
    Floats<N> sums[kRun] = {};
    JAXOPS_ROLLED
    for (Index i = 0; i < down.taps; ++i) {
      const Index row = down.source(p.y * down.stride - down.before + i);
      auto input = [&](Index column) {
        column = across.source(column);
        if (row < 0 || column < 0) return Floats<N>{};
        return Chunk<T>::load(image + (row * across.size + column) * channels, p.count).floats();
      };
      Floats<N> inputs[kRun] = {};
      JAXOPS_ROLLED
      for (Index j = 0; j < across.taps; ++j, tap += channels) {
        const auto weight = Chunk<T>::load(tap, p.count).floats();
        const bool slides = j > 0 && across.stride == 1;
        JAXOPS_EACH(o, kRun) {
          inputs[o] =
              slides && o + 1 < kRun ? inputs[(o + 1) % kRun] : input(left + o * across.stride + j);
          JAXOPS_EACH(c, N) sums[o][c] += inputs[o][c] * weight[c];
        }
      }
    }
    JAXOPS_ROLLED
    for (Index column = p.x * kRun; column < min((p.x + 1) * kRun, across.outputs); ++column) {
      epilogue.write(p.item, (p.y * across.outputs + column) * channels, p.channel, p.count,
                     sums[0]);
      JAXOPS_EACH(o, kRun - 1) sums[o] = sums[o + 1];
    }
  }
};

void convolve(Context& context, Convolution op) {
  require_one_dtype("the image and `kernel`", op.x, {op.kernel});
  op.x = prepare_input(context, op);
  const Epilogue epilogue{op.bias, op.position, absent(op.x), op.out, op.activation};
  if (!op.is_depthwise()) return by_patches(context, op, epilogue);
  const Index runs = ceil_div(op.across.outputs, DepthwiseBody::kRun);
  for_each_chunk(context, op.x, {op.items, op.down.outputs, runs, op.outputs},
                 DepthwiseBody{op.x, op.kernel, epilogue, op.down, op.across, op.outputs});
}

}  // namespace

void run(const Conv2d& op, Context& context) { convolve(context, op); }
void run(const PatchEmbed& op, Context& context) { convolve(context, op); }

}  // namespace jaxops::gpu
