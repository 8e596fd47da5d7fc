// Adaptive average pooling, GPU.
//
// What:   each output is the mean of a rectangle, summed along its rows and then down.
// Tiling: a thread makes 16 bytes of an output's channels.
#include "ffi/gpu/map.h"
#include "ffi/ops/pool/op.h"

namespace jaxops::gpu {
namespace {

struct MeanBody {
  static constexpr int kBlocks = 2;
  AdaptiveAvgPool op;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    constexpr int N = kPerChunk<T>;
    const Bin down(p.y, op.x.rows, op.rows), across(p.x, op.x.columns, op.columns);
    const T* map = item_of<T>(op.x.data, p.item);
    Floats<N> sum{};
    JAXOPS_ROLLED
    for (Index y = down.first; y < down.end; ++y) {
      Floats<N> line{};
      JAXOPS_ROLLED
      for (Index x = across.first; x < across.end; ++x) {
        const auto terms = read_channels(op.x, map + op.x.offset(y, x, p.channel), p.count);
        JAXOPS_EACH(i, N) line[i] += terms[i];
      }
      JAXOPS_EACH(i, N) sum[i] += line[i];
    }
    const float share = fast_reciprocal(static_cast<float>(down.size() * across.size()));
    JAXOPS_EACH(i, N) sum[i] *= share;
    const Index offset = (p.y * op.columns + p.x) * op.x.channels + p.channel;
    Chunk<T>::of(sum).store(item_of<T>(op.out, p.item) + offset, p.count);
  }
};

}  // namespace

void run(const AdaptiveAvgPool& op, Context& context) {
  require_one_dtype("`x` and `out`", op.out, {op.x.data});
  for_each_chunk(context, op.x, {op.items, op.rows, op.columns, op.x.channels}, MeanBody{op});
}

}  // namespace jaxops::gpu
