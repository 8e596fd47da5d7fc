// The layout ops, GPU.
//
// Tiling: a thread makes 16 bytes of one token, so a warp reads and writes whole runs of channels.
#include "ffi/gpu/elementwise.h"
#include "ffi/gpu/math.h"
#include "ffi/ops/layout/op.h"

namespace jaxops::gpu {
namespace {

template <class T>
JAXOPS_DEVICE void add_chunks(const T* a, const T* b, T* out, int count) {
  const auto first = Chunk<T>::load(a, count), second = Chunk<T>::load(b, count);
  auto x = first.floats();
  const auto y = second.floats();
  JAXOPS_EACH(i, kPerChunk<T>) x[i] += y[i];
  Chunk<T>::of(x).store(out, count);
}

// The place's chunk in a map of that many columns and channels.
template <class T>
JAXOPS_DEVICE T* in_map(const Tensor& map, Index columns, Index channels, const Place& p) {
  return item_of<T>(map, p.item) + (p.y * columns + p.x) * channels + p.channel;
}

struct AddBody : Streaming {
  Tensor a, b, out;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    add_chunks(item_of<T>(a, p.item) + p.channel, item_of<T>(b, p.item) + p.channel,
               item_of<T>(out, p.item) + p.channel, p.count);
  }
};

// A place is a token of the map, padded to whole windows if `kPartition`.
template <bool kPartition>
struct WindowsBody : Streaming {
  Windows op;
  Divisor side;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    Index down = p.y, across = p.x;
    const Index y = side.split(down), x = side.split(across);
    const Index token = ((down * op.across + across) * op.side + y) * op.side + x;
    T* in_window = item_of<T>(op.windows, p.item) + token * op.channels + p.channel;
    Chunk<T> chunk{};
    if (!kPartition) {
      Chunk<T>::load(in_window, p.count)
          .store(in_map<T>(op.map, op.columns, op.channels, p), p.count);
      return;
    }
    if (p.y < op.rows && p.x < op.columns) {
      chunk = Chunk<T>::load(in_map<T>(op.map, op.columns, op.channels, p), p.count);
    }
    chunk.store(in_window, p.count);
  }
};

struct PoolBody : Streaming {
  MaxPool2 op;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    const Place corner{p.item, 2 * p.y, 2 * p.x, op.start + p.channel, p.count};
    pool_cell(in_map<T>(op.x, op.columns, op.channels, corner), op.channels,
              op.columns * op.channels, p.count)
        .store(in_map<T>(op.out, op.columns >> 1, op.width, p), p.count);
  }
};

struct UpsampleBody : Streaming {
  UpsampleAdd op;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    const Place parent{p.item, p.y >> 1, p.x >> 1, p.channel, p.count};
    add_chunks(in_map<T>(op.lateral, op.columns, op.channels, p),
               in_map<T>(op.coarse, op.columns >> 1, op.channels, parent),
               in_map<T>(op.out, op.columns, op.channels, p), p.count);
  }
};

}  // namespace

void run(const Add& op, Context& context) {
  require_one_dtype("`a`, `b` and `out`", op.out, {op.a, op.b});
  // Rows that follow one another are one long row, whatever their width.
  const bool joined =
      op.out.rank == 1 && op.a.strides[0] == op.width && op.b.strides[0] == op.width;
  const Extent extent{joined ? 1 : op.items, 1, 1, joined ? op.items * op.width : op.width};
  for_each_chunk(context, op.out, extent, AddBody{{}, op.a, op.b, op.out});
}

void run(const WindowPartition& op, Context& context) {
  require_one_dtype("`x` and `out`", op.windows, {op.map});
  for_each_chunk(context, op.windows,
                 {op.items, op.down * op.side, op.across * op.side, op.channels},
                 WindowsBody<true>{{}, op, op.side});
}

void run(const WindowUnpartition& op, Context& context) {
  require_one_dtype("`windows` and `out`", op.map, {op.windows});
  for_each_chunk(context, op.map, {op.items, op.rows, op.columns, op.channels},
                 WindowsBody<false>{{}, op, op.side});
}

void run(const MaxPool2& op, Context& context) {
  require_one_dtype("`x` and `out`", op.out, {op.x});
  for_each_chunk(context, op.out, {op.items, op.rows / 2, op.columns / 2, op.width},
                 PoolBody{{}, op});
}

void run(const UpsampleAdd& op, Context& context) {
  require_one_dtype("`lateral`, `coarse` and `out`", op.out, {op.lateral, op.coarse});
  for_each_chunk(context, op.out, {op.items, op.rows, op.columns, op.channels},
                 UpsampleBody{{}, op});
}

}  // namespace jaxops::gpu
