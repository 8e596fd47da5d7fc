#include "ffi/gpu/elementwise.h"

namespace jaxops::gpu {
namespace {

struct CopyBody : Streaming {
  Tensor from, to;

  template <class T>
  JAXOPS_DEVICE void at(const Place& p) const {
    const auto x = Chunk<T>::load(item_of<T>(from, p.item) + p.channel, p.count).floats();
    store(to[p.item] + p.channel, p.count, x);
  }
};

}  // namespace

void copy_rows(const Context& context, const Tensor& from, const Tensor& to, Index items,
               Index width) {
  for_each_chunk(context, from, {items, 1, 1, width}, CopyBody{{}, from, to});
}

}  // namespace jaxops::gpu
