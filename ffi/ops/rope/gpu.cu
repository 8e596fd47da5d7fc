// Rotary position embedding, GPU.
//
// What:   each pair (a, b) of a row becomes (a cos - b sin, b cos + a sin).
// Tiling: a thread takes 16 bytes of a row, which hold whole pairs.
#include "ffi/gpu/elementwise.h"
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

}  // namespace

void run(const Rope& op, Context& context) {
  require_one_dtype("`x` and `out`", op.out, {op.x});
  for_each_chunk(context, op.out, {op.items, 1, op.rows, op.width}, RopeBody{{}, op, op.period});
}

}  // namespace jaxops::gpu
