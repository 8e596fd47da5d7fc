// Reductions along a row, by a team of neighbouring threads.
#pragma once

#include "ffi/gpu/index.h"
#include "ffi/gpu/launch.h"
#include "ffi/gpu/math.h"

namespace jaxops::gpu {

// `size` is a power of two. Every thread of the warp must take part in a reduction, and of the
// block if the team is larger than a warp; then it also needs a float of shared memory per warp.
struct Team {
  int size;

  JAXOPS_DEVICE int rank() const { return thread() & (size - 1); }

  template <class Combine>
  JAXOPS_DEVICE float reduce(float x, const Combine& combine) const {
    for (int bit = 1; bit < size && bit < kWarp; bit *= 2) x = combine(x, shuffle(x, lane() ^ bit));
    if (size <= kWarp) return x;
    float* partials = reinterpret_cast<float*>(shared_memory());
    if (lane() == 0) partials[warp()] = x;
    sync_block();
    const int warps = size / kWarp;
    x = partials[(warp() & -warps) + (lane() & (warps - 1))];
    sync_block();
    for (int bit = 1; bit < warps; bit *= 2) x = combine(x, shuffle(x, lane() ^ bit));
    return x;
  }

  JAXOPS_DEVICE float sum(float x) const {
    return reduce(x, [](float a, float b) { return a + b; });
  }
  JAXOPS_DEVICE float peak(float x) const {
    return reduce(x, [](float a, float b) { return fmaxf(a, b); });
  }
};

// The statistics of a layer norm. `excess` is the rounding error of `mean`, which may dwarf the
// deviation.
struct Moments {
  float mean, excess, inverse_deviation;

  JAXOPS_DEVICE float standardize(float x) const { return (x - mean - excess) * inverse_deviation; }

  template <int N>
  JAXOPS_DEVICE Floats<N> normalize(Floats<N> x, const Floats<N>& scale,
                                    const Floats<N>& bias) const {
    JAXOPS_EACH(i, N) x[i] = standardize(x[i]) * scale[i] + bias[i];
    return x;
  }
};

// A team's row. Each thread reads `kHeld` chunks once and keeps them in registers; only what lies
// beyond those is read again in every pass. A team with no row has a `width` of 0.
template <class T, int kHeld>
class Row {
 public:
  static constexpr int N = kPerChunk<T>;
  const Team team;

  JAXOPS_DEVICE Row(Team team_, const T* data, Index width)
      : team(team_), data_(data), width_(width) {
    JAXOPS_EACH(i, kHeld) held_[i] = Chunk<T>::load(data_ + column(i), left(i));
  }

  // Calls `body(column, count, floats)` for each of this thread's chunks. `count` may exceed N.
  template <class Body>
  JAXOPS_DEVICE void each(const Body& body) const {
    JAXOPS_EACH(i, kHeld) {
      if (left(i) > 0) body(column(i), left(i), held_[i].floats());
    }
    JAXOPS_ROLLED
    for (Index at = column(kHeld); at < width_; at += team.size * N) {
      const int count = remaining(width_, at, N);
      body(at, count, Chunk<T>::load(data_ + at, count).floats());
    }
  }

  JAXOPS_DEVICE bool is_empty() const { return width_ == 0; }

  JAXOPS_DEVICE float mean_of(float part) const {
    return team.sum(part) * fast_reciprocal(static_cast<float>(width_));
  }

  JAXOPS_DEVICE Moments moments(float eps) const {
    float sum = 0.0f, squares = 0.0f;
    each([&](Index, int, const Floats<N>& x) {
      JAXOPS_EACH(i, N) sum += x[i];
    });
    const float mean = mean_of(sum);
    sum = 0.0f;
    each([&](Index, int count, const Floats<N>& x) {
      JAXOPS_EACH(i, N) {
        const float deviation = i < count ? x[i] - mean : 0.0f;
        sum += deviation;
        squares += deviation * deviation;
      }
    });
    const float excess = mean_of(sum);
    return {mean, excess, fast_rsqrt(relu(mean_of(squares) - excess * excess) + eps)};
  }

 private:
  JAXOPS_DEVICE int column(int i) const { return (i * team.size + team.rank()) * N; }
  JAXOPS_DEVICE int left(int i) const {
    return static_cast<int>(min(width_, INT32_MAX)) - column(i);
  }

  const T* data_;
  Index width_;
  Chunk<T> held_[kHeld ? kHeld : 1];
};

// Gives each row of `x` to a team, which calls `body(item, row)`.
template <class T, class Body>
struct RowKernel {
  static constexpr int kThreads = 512, kBlocks = Body::kBlocks, kHeld = 4;
  Body body;
  Tensor x;
  Index items, width;
  Team team;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index item = block * (threads() / team.size) + thread() / team.size;
    const Index last = min(item, items - 1);
    body(last, Row<T, kHeld>(team, item_of<T>(x, last), item < items ? width : 0));
  }
};

template <class Body>
void for_each_row(const Context& context, const Tensor& x, Index items, Index width,
                  const Body& body) {
  with_element(x, [&](auto element) {
    using Kernel = RowKernel<decltype(element), Body>;
    const Index chunks = ceil_div(width, kPerChunk<decltype(element)>);
    // Up to four threads even for a short row, so that they read whole sectors.
    const Index least = max(min(chunks, 4), ceil_div(chunks, Kernel::kHeld));
    const Team team{power_of_two_from(least, Kernel::kThreads)};
    const int threads = static_cast<int>(max(team.size, 256));
    launch(context, Kernel{body, x, items, width, team}, ceil_div(items, threads / team.size),
           threads, threads / context.warp_size() * sizeof(float));
  });
}

}  // namespace jaxops::gpu
