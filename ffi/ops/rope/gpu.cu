// Rotary position embedding, GPU.
//
// What:   each pair (a, b) of a row becomes (a cos - b sin, b cos + a sin).
// Tiling: a thread takes 16 bytes of a row, which hold whole pairs. In a map it reads their
// partners too, and works out its own angles.
#include "ffi/gpu/map.h"
#include "ffi/ops/rope/op.h"

namespace jaxops::gpu {
namespace {

struct RopeBody : Streaming {
  Rope op;
  Divisor period;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    constexpr int N = kPerChunk<T>;
    const Index offset = p.x * op.width + p.channel;
    auto chunk = Chunk<T>::load(item_of<T>(op.x, p.item) + offset, p.count);
    if (p.x < op.rotated) {
      Index row = p.x;
      const Index angles = period.split(row) * op.width + p.channel;
      const auto cos = load<N>(op.cos[p.item] + angles, p.count);
      const auto sin = load<N>(op.sin[p.item] + angles, p.count);
      const auto x = chunk.floats();
      Floats<N> y;
      JAXOPS_EACH(i, N) y[i] = x[i] * cos[i] + (i % 2 ? x[i ^ 1] : -x[i ^ 1]) * sin[i];
      chunk = Chunk<T>::of(y);
    }
    chunk.store(item_of<T>(op.out, p.item) + offset, p.count);
  }
};

struct Rope2dBody {
  static constexpr int kBlocks = 2;
  Rope2d op;
  Divisor head;
  float row_share, column_share;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    constexpr int N = kPerChunk<T>;
    const T* own = item_of<T>(op.x.data, p.item) + op.x.offset(p.y, p.x, p.channel);
    const int quarter = static_cast<int>(op.quarter), half = 2 * quarter;
    const Index stride = op.x.channel_stride();
    Index channel = p.channel;
    int within = static_cast<int>(head.split(channel));
    const bool is_whole = half % N == 0;  // Whether the partners are a chunk too.
    auto x = read_channels(op.x, own, p.count);
    auto others = read_channels(op.x, own + (within < half ? half : -half) * stride, is_whole * N);
    const float down = static_cast<float>(2 * p.y + 1 - op.x.rows) * row_share;
    const float across = static_cast<float>(2 * p.x + 1 - op.x.columns) * column_share;
    const Pointer periods = op.periods[p.item];
    JAXOPS_EACH(i, N) {
      const bool is_first = within < half;
      if (!is_whole && i < p.count) {
        others[i] = widen<T>(bits_of(own[(is_first ? i + half : i - half) * stride]), 0);
      }
      const int pair = is_first ? within : within - half;
      const float period = load_one(periods, pair < quarter ? pair : pair - quarter, true);
      const Rotation by = rotation_by((pair < quarter ? down : across) * fast_reciprocal(period));
      x[i] = x[i] * by.cos + (is_first ? -others[i] : others[i]) * by.sin;
      within = within + 1 < 2 * half ? within + 1 : 0;
    }
    const Index offset = (p.y * op.x.columns + p.x) * op.x.channels + p.channel;
    Chunk<T>::of(x).store(item_of<T>(op.out, p.item) + offset, p.count);
  }
};

}  // namespace

void run(const Rope2d& op, Context& context) {
  require_one_dtype("`x` and `out`", op.out, {op.x.data});
  const Rope2dBody body{op, 4 * op.quarter, 1.0f / op.x.rows, 1.0f / op.x.columns};
  for_each_chunk(context, op.x, {op.items, op.x.rows, op.x.columns, op.x.channels}, body);
}

void run(const Rope& op, Context& context) {
  require_one_dtype("`x` and `out`", op.out, {op.x});
  for_each_chunk(context, op.out, {op.items, 1, op.rows, op.width}, RopeBody{{}, op, op.period});
}

}  // namespace jaxops::gpu
