// A stable sort of many lists in the workspace, and an index of where each bin of keys starts.
#pragma once

#include "ffi/gpu/index.h"
#include "ffi/gpu/launch.h"

namespace jaxops::gpu {

constexpr Index kMostEntries = 1 << 30;
constexpr int kSortThreads = 128;

struct alignas(8) Entry {
  int key, value;
};

// Each item has `lists` of `count` entries, whose keys are from 0 to `bins * bin_width`.
class SortedLists {
 public:
  SortedLists() = default;
  SortedLists(Context& context, const Tensor& batch, Index items, Index lists, int count, int bins,
              int bin_width);

  // Entry `i` gets `key(item, list, i)`, and `i` as its value. They are then put in order.
  template <class Key>
  void sort(const Context& context, const Key& key) const;

  JAXOPS_DEVICE Entry* entries(Index item, Index list) const { return buffer(item, list, 0); }
  // For each bin, and for the one key beyond them, the place of its first entry.
  JAXOPS_DEVICE int* starts(Index item, Index list) const {
    return reinterpret_cast<int*>(buffer(item, list, 2));
  }

 private:
  template <class Key>
  friend struct KeyKernel;
  friend struct DigitKernel;
  friend struct ScanKernel;
  friend struct StartKernel;

  // A list has two buffers, its starts, and then the counts of a pass.
  JAXOPS_DEVICE Entry* buffer(Index item, Index list, int which) const {
    return reinterpret_cast<Entry*>(item_of<int>(rows_, item) + list * per_list_) +
           which * Index{count_};
  }
  JAXOPS_DEVICE int* counts(Index item, Index list) const { return starts(item, list) + bins_ + 1; }

  void order(const Context& context) const;

  Tensor rows_;
  Index items_, per_list_;
  Divisor lists_, slices_;
  int count_, slice_length_, bins_, bin_width_, passes_;
};

template <class Key>
struct KeyKernel {
  static constexpr int kThreads = kSortThreads, kBlocks = 4;
  SortedLists sorted;
  Key key;
  Divisor tiles;

  JAXOPS_DEVICE void operator()(Index block) const {
    const int i = static_cast<int>(tiles.split(block)) * kThreads + thread();
    const Index list = sorted.lists_.split(block);
    // Each pass moves the entries to the other buffer, and the last one to the first.
    if (i < sorted.count_)
      sorted.buffer(block, list, sorted.passes_ % 2)[i] = {key(block, list, i), i};
  }
};

template <class Key>
void SortedLists::sort(const Context& context, const Key& key) const {
  const Index tiles = ceil_div(count_, kSortThreads);
  launch(context, KeyKernel<Key>{*this, key, tiles}, items_ * lists_.size() * tiles, kSortThreads);
  order(context);
}

// The place of the first sorted entry whose key is at least `key`.
JAXOPS_DEVICE int first_from(const Entry* entries, int count, int key) {
  int low = 0;
  while (count > 0) {
    const int half = count / 2;
    const bool is_before = entries[low + half].key < key;
    low += is_before ? half + 1 : 0;
    count = is_before ? count - half - 1 : half;
  }
  return low;
}

}  // namespace jaxops::gpu
