// The group norm and activation before a convolution, GPU.
//
// What:   a block gives the moments of one group over a run of pixels. A warp joins a group's runs,
//         in order, and the last kernel writes the convolution's input to the workspace.
#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/rows.h"
#include "ffi/ops/conv/gpu_input.h"

namespace jaxops::gpu {
namespace {

constexpr Index kRunPixels = 1024;

// Each run has three floats: a pivot near its mean, the rest of that mean, and its variance. Once
// joined, the first run's are the group's `Moments`.
struct Runs {
  Tensor x, moments;
  Index pixels, channels, count;
  Divisor groups, width;
  float eps;

  JAXOPS_DEVICE float* of(Index item, Index group) const {
    return item_of<float>(moments, item) + 3 * group * count;
  }
};

struct RunKernel {
  static constexpr int kThreads = 256, kBlocks = 2;
  Runs runs;
  Divisor count, chunks;

  JAXOPS_DEVICE void operator()(Index item) const {
    const Index group = runs.groups.split(item), run = count.split(item), width = runs.width.size();
    const Index pixels = min(kRunPixels, runs.pixels - run * kRunPixels);
    const Pointer first = runs.x[item] + (run * kRunPixels * runs.channels + group * width);
    const Team team{kThreads};
    const float share = fast_reciprocal(static_cast<float>(pixels * width));
    float pivot = 0.0f, mean = 0.0f, squares = 0.0f;
    JAXOPS_ROLLED
    for (int pass = 0; pass < 2; ++pass) {
      pivot = mean, mean = squares = 0.0f;
      for (Index i = thread(); i < pixels * chunks.size(); i += kThreads) {
        Index pixel = i;
        const Index channel = 4 * chunks.split(pixel);
        const int left = remaining(width, channel, 4);
        const auto x = load<4>(first + (pixel * runs.channels + channel), left);
        JAXOPS_EACH(j, 4) {
          const float deviation = j < left ? x[j] - pivot : 0.0f;
          mean += deviation;
          squares += deviation * deviation;
        }
      }
      mean = team.sum(mean) * share;
    }
    squares = team.sum(squares) * share;
    if (thread() > 0) return;
    float* out = runs.of(item, group) + 3 * run;
    out[0] = pivot, out[1] = mean, out[2] = relu(squares - mean * mean);
  }
};

struct JoinKernel {
  static constexpr int kThreads = kWarp, kBlocks = 1;
  Runs runs;

  JAXOPS_DEVICE void operator()(Index item) const {
    const Index group = runs.groups.split(item);
    float* own = runs.of(item, group);
    const float pivot = own[0], share = fast_reciprocal(static_cast<float>(runs.pixels));
    auto average = [&](const auto& term) {
      float sum = 0.0f;
      for (Index run = lane(); run < runs.count; run += kWarp) {
        const float pixels = static_cast<float>(min(kRunPixels, runs.pixels - run * kRunPixels));
        sum += pixels * term(own[3 * run] - pivot + own[3 * run + 1], own[3 * run + 2]);
      }
      return Team{kWarp}.sum(sum) * share;
    };
    const float mean = average([](float own_mean, float) { return own_mean; });
    const float variance = average([&](float m, float v) { return v + (m - mean) * (m - mean); });
    sync_warp();
    if (lane() == 0) own[1] = mean, own[2] = fast_rsqrt(variance + runs.eps);
  }
};

struct InputBody {
  static constexpr int kBlocks = 2;
  Runs runs;
  Tensor scale, bias, out;
  Activation activation;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    constexpr int N = kPerChunk<T>;
    const Index offset = p.x * runs.channels + p.channel;
    auto x = Chunk<T>::load(item_of<T>(runs.x, p.item) + offset, p.count).floats();
    if (scale) {
      const auto factors = load<N>(scale[p.item] + p.channel, p.count);
      const float* all = runs.of(p.item, 0);
      JAXOPS_EACH(i, N) {
        Index group = min(p.channel + i, runs.channels - 1);
        runs.width.split(group);
        const float* own = all + 3 * group * runs.count;
        x[i] = Moments{own[0], own[1], own[2]}.standardize(x[i]) * factors[i];
      }
      add(x, bias[p.item] + p.channel, p.count);
    }
    activate(activation, x.v);
    Chunk<T>::of(x).store(item_of<T>(out, p.item) + offset, p.count);
  }
};

}  // namespace

Tensor prepare_input(Context& context, const Convolution& op) {
  if (!op.has_prologue() || !op.x) return op.x;
  const Index pixels = op.down.size * op.across.size, width = op.inputs / op.norm_groups;
  const Index count = ceil_div(pixels, kRunPixels), groups = op.items * op.norm_groups;
  const Tensor out = context.take_rows(op.x, pixels * op.inputs, op.x.base.dtype);
  const Tensor moments = context.take_rows(op.x, 3 * op.norm_groups * count, DType::kF32);
  const Runs runs{op.x, moments, pixels, op.inputs, count, op.norm_groups, width, op.eps};
  if (op.norm_scale) {
    launch(context, RunKernel{runs, count, ceil_div(width, 4)}, groups * count, RunKernel::kThreads,
           RunKernel::kThreads / context.warp_size() * sizeof(float));
    launch(context, JoinKernel{runs}, groups, context.warp_size());
  }
  for_each_chunk(context, op.x, {op.items, 1, pixels, op.inputs},
                 InputBody{runs, op.norm_scale, op.norm_bias, out, op.pre_activation});
  return out;
}

}  // namespace jaxops::gpu
