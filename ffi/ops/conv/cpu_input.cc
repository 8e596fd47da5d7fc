// The group norm before a convolution, CPU.
//
// What:   each block of pixels gives every channel's mean, and the squares around that. Those are
//         joined in f64, in order, so a large mean costs no accuracy.
// Tiling: a block stays in L1 between its two passes. Its size follows from the shapes alone.
#include "ffi/ops/conv/cpu_input.h"

#include "ffi/cpu/math.h"

namespace jaxops::JAXOPS_VARIANT {
namespace {

constexpr Index kBlockPixels = 32, kTaskPixels = 64 * kBlockPixels;

// How many values there are, their mean, and the sum of their squares around it.
struct Sums {
  double count, mean, squares;

  void join(const Sums& other) {
    const double total = count + other.count, step = other.mean - mean;
    squares += other.squares + step * step * count * other.count / total;
    mean += step * other.count / total;
    count = total;
  }
};

// Adds `count` pixels to each channel's `sums`.
void add_pixels(Pointer pixels, Index count, Index channels, Sums* sums, Scratch& scratch) {
  const Tile spares = take_tile(kBlockPixels, channels, scratch);
  for (Index first = 0; first < count; first += kBlockPixels) {
    const Index n = min(kBlockPixels, count - first);
    const float* rows[kBlockPixels];
    for (Index i = 0; i < n; ++i) {
      rows[i] = read_row(pixels + (first + i) * channels, channels, spares[i]);
    }
    const double share = 1.0 / static_cast<double>(n);
    const double weight = static_cast<double>(n) / static_cast<double>(first + n);
    for (Index c = 0; c < channels; c += kLanes) {
      Vec pivot{}, excess{}, squares{};
      for (Index i = 0; i < n; ++i) pivot += load(rows[i] + c);
      pivot *= static_cast<float>(share);
      for (Index i = 0; i < n; ++i) {
        const Vec deviation = load(rows[i] + c) - pivot;
        excess += deviation;
        squares += deviation * deviation;
      }
      for (Index lane = 0; lane < min(kLanes, channels - c); ++lane) {
        Sums& own = sums[c + lane];
        const double shift = excess[lane] * share, step = pivot[lane] + shift - own.mean;
        own.squares += squares[lane] - excess[lane] * shift + step * step * own.count * weight;
        own.mean += step * weight;
        own.count += static_cast<double>(n);
      }
    }
  }
}

template <Activation kActivation, int N = kInterleave>
JAXOPS_INLINE void prepare(const float* x, Index n, Tile terms, float* row, Index i = 0) {
  for (; i + (N - 1) * kLanes < n; i += N * kLanes) {
    Vec y[N];
    JAXOPS_EACH(v, N) {
      const Index at = i + v * kLanes;
      y[v] = load(x + at);
      if (terms.data)
        y[v] = (y[v] - load(terms[0] + at)) * load(terms[1] + at) + load(terms[2] + at);
    }
    activate<kActivation>(y);
    JAXOPS_EACH(v, N) store(row + i + v * kLanes, y[v]);
  }
  if constexpr (N > 1) prepare<kActivation, 1>(x, n, terms, row, i);
}

}  // namespace

ConvInput::ConvInput(const Convolution& op, Context& context) : op_(op) {
  const Index pixels = op.down.size * op.across.size, c = op.inputs;
  if (!op.norm_scale || pixels == 0) return;
  const Index tasks = ceil_div(pixels, kTaskPixels), width = c / op.norm_groups;
  auto* sums = reinterpret_cast<Sums*>(context.shared(op.items * tasks * c * sizeof(Sums) / 4));
  context.parallel_for(op.items * tasks, [&](Index task, Scratch& scratch) {
    const Index first = task % tasks * kTaskPixels;
    for (Index i = 0; i < c; ++i) sums[task * c + i] = {};
    add_pixels(op.x[task / tasks] + first * c, min(kTaskPixels, pixels - first), c, sums + task * c,
               scratch);
  });
  // A group of a convolution may start at any channel, so a vector may reach beyond the last.
  terms_ = {context.shared(op.items * 3 * (padded(c) + kLanes)), padded(c) + kLanes};
  context.parallel_ranges(op.items, tasks * c, [&](Index first, Index count, Scratch&) {
    for (Index item = first; item < first + count; ++item) {
      const Tile terms = terms_.from(3 * item, 0);
      copy({}, 3 * terms.stride, pointer_to(terms.data));
      copy(op.norm_scale[item], c, pointer_to(terms[1]));
      copy(op.norm_bias[item], c, pointer_to(terms[2]));
      for (Index start = 0; start < c; start += width) {
        Sums group{};
        for (Index task = item * tasks; task < (item + 1) * tasks; ++task) {
          for (Index i = start; i < start + width; ++i) group.join(sums[task * c + i]);
        }
        const double inverse = 1.0 / __builtin_sqrt(group.squares / group.count + op.eps);
        for (Index i = start; i < start + width; ++i) {
          terms[0][i] = static_cast<float>(group.mean);
          terms[1][i] = static_cast<float>(terms[1][i] * inverse);
          terms[2][i] -= static_cast<float>((group.mean - terms[0][i]) * terms[1][i]);
        }
      }
    }
  });
}

void ConvInput::read(Index item, Index y, Index x, Index channel, Index n, float* row) const {
  const Pointer from = source(item, y, x, channel);
  if (!from || !op_.has_prologue()) return static_cast<void>(load_row(from, n, row));
  const float* values = read_row(from, n, row);
  const Tile terms = terms_.data ? terms_.from(3 * item, channel) : Tile{};
  switch (op_.pre_activation) {
    case Activation::kNone:
      return prepare<Activation::kNone>(values, n, terms, row);
    case Activation::kGelu:
      return prepare<Activation::kGelu>(values, n, terms, row);
    case Activation::kRelu:
      return prepare<Activation::kRelu>(values, n, terms, row);
    case Activation::kSilu:
      return prepare<Activation::kSilu>(values, n, terms, row);
    case Activation::kGeluTanh:
      return prepare<Activation::kGeluTanh>(values, n, terms, row);
  }
}

}  // namespace jaxops::JAXOPS_VARIANT
