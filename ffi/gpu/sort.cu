// The radix sort of sort.h.
//
// Tiling: a list is cut into slices, enough that even one item fills the chip. A pass takes eight
//         bits of the keys, in three launches: each block counts the digits of its slice, a scan
//         adds the counts up over the slices, and each block moves its entries to their places.
//         Lanes with one digit rank themselves by vote, which keeps their order.
#include "ffi/gpu/sort.h"

namespace jaxops::gpu {
namespace {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

// Calls `write(i, sum of those before it)` for `read(0)` to `read(count - 1)`, and returns the sum
// of all. The whole warp takes part.
template <class Read, class Write>
JAXOPS_DEVICE int scan(int count, const Read& read, const Write& write) {
  int total = 0;
  JAXOPS_ROLLED
  for (int i = lane(); i - lane() < count; i += kWarp) {
    const int own = i < count ? read(i) : 0;
    int sum = own;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = shuffle(sum, (lane() - distance) & (kWarp - 1));
      sum += lane() >= distance ? earlier : 0;
    }
    if (i < count) write(i, total + sum - own);
    total += shuffle(sum, kWarp - 1);
  }
  return total;
}

// Calls `body(entry, place)` for each entry of this warp's part of `count`, where the places of a
// digit count up from `next[digit]`.
template <class Body>
JAXOPS_DEVICE void number_entries(const Entry* entries, int count, int shift, int* next,
                                  const Body& body) {
  const int length = (count + kSortThreads - 1) / kSortThreads * kWarp;
  const int end = static_cast<int>(min(count, (warp() + 1) * length));
  int i = warp() * length + lane();
  Entry ahead = i < end ? entries[i] : Entry{};
  JAXOPS_ROLLED
  for (; i - lane() < end; i += kWarp) {
    const Entry entry = ahead;
    if (i + kWarp < end) ahead = entries[i + kWarp];
    const int digit = entry.key >> shift & (kDigits - 1);
    uint64_t peers = ballot(i < end);
    JAXOPS_EACH(bit, kDigitBits) {
      const uint64_t set = ballot(digit >> bit & 1);
      peers &= digit >> bit & 1 ? set : ~set;
    }
    const int rank = count_bits(peers & ((uint64_t{1} << lane()) - 1));
    if (i < end) body(entry, next[digit] + rank);
    sync_warp();
    if (i < end && rank == 0) next[digit] += count_bits(peers);
    sync_warp();
  }
}

}  // namespace

// A list's counts are a row of digits for each slice, and a last row for their totals.
struct DigitKernel {
  static constexpr int kThreads = kSortThreads, kBlocks = 4, kWarps = kThreads / kWarp;
  SortedLists sorted;
  int pass;
  bool moves;  // Or else it counts.

  JAXOPS_DEVICE void operator()(Index block) const {
    const int slice = static_cast<int>(sorted.slices_.split(block)), shift = kDigitBits * pass;
    const Index list = sorted.lists_.split(block), first = Index{slice} * sorted.slice_length_;
    const int source = (sorted.passes_ - pass) % 2;
    const int count = remaining(sorted.count_, first, sorted.slice_length_);
    const Entry* from = sorted.buffer(block, list, source) + first;
    int* counts = sorted.counts(block, list);
    int *by_warp = reinterpret_cast<int*>(shared_memory()), *own = by_warp + warp() * kDigits;
    int* lower = by_warp + kWarps * kDigits;  // How many of the list have a lower digit.

    for (int digit = lane(); digit < kDigits; digit += kWarp) own[digit] = 0;
    sync_warp();
    number_entries(from, count, shift, own, [](Entry, int) {});
    if (moves && warp() == 0) {
      const int* totals = counts + sorted.slices_.size() * kDigits;
      scan(kDigits, [&](int i) { return totals[i]; }, [&](int i, int sum) { lower[i] = sum; });
    }
    sync_block();
    for (int digit = thread(); digit < kDigits; digit += kThreads) {
      int place = moves ? lower[digit] + counts[slice * kDigits + digit] : 0;
      JAXOPS_EACH(w, kWarps) {
        const int size = by_warp[w * kDigits + digit];
        by_warp[w * kDigits + digit] = place;
        place += size;
      }
      if (!moves) counts[slice * kDigits + digit] = place;
    }
    if (!moves) return;
    sync_block();
    Entry* to = sorted.buffer(block, list, 1 - source);
    number_entries(from, count, shift, own, [&](Entry entry, int place) { to[place] = entry; });
  }
};

// A warp takes one digit of a list, and leaves each slice the count of those before it.
struct ScanKernel {
  static constexpr int kThreads = kWarp, kBlocks = 4;
  SortedLists sorted;

  JAXOPS_DEVICE void operator()(Index block) const {
    const int digit = block % kDigits, slices = static_cast<int>(sorted.slices_.size());
    Index item = block / kDigits;
    const Index list = sorted.lists_.split(item);
    int* counts = sorted.counts(item, list) + digit;
    const int total = scan(
        slices, [&](int i) { return counts[i * kDigits]; },
        [&](int i, int sum) { counts[i * kDigits] = sum; });
    if (lane() == 0) counts[slices * kDigits] = total;
  }
};

struct StartKernel {
  static constexpr int kThreads = kSortThreads, kBlocks = 4;
  SortedLists sorted;
  Divisor tiles;

  JAXOPS_DEVICE void operator()(Index block) const {
    const int bin = static_cast<int>(tiles.split(block)) * kThreads + thread();
    const Index list = sorted.lists_.split(block);
    if (bin > sorted.bins_) return;
    sorted.starts(block, list)[bin] =
        first_from(sorted.entries(block, list), sorted.count_, bin * sorted.bin_width_);
  }
};

// The slices follow from one item alone, so the workspace suffices however XLA splits the batch.
SortedLists::SortedLists(Context& context, const Tensor& batch, Index items, Index lists, int count,
                         int bins, int bin_width)
    : items_(lists > 0 ? items : 0),
      lists_(lists),
      count_(count),
      bins_(bins),
      bin_width_(bin_width),
      passes_(1) {
  const Index wanted = ceil_div(kEnoughBlocks, lists_.size());
  slice_length_ = static_cast<int>(max(count / wanted / kSortThreads, 1) * kSortThreads);
  slices_ = ceil_div(count, slice_length_);
  while (Index{bins} * bin_width >> kDigitBits * passes_) ++passes_;
  per_list_ = round_up(4 * Index{count} + bins + 1 + (slices_.size() + 1) * kDigits, 4);
  rows_ = context.take_rows(batch, lists * per_list_, DType::kF32);
}

void SortedLists::order(const Context& context) const {
  const Index lists = items_ * lists_.size(), blocks = lists * slices_.size();
  const int bytes = (kSortThreads / context.warp_size() + 1) * kDigits * sizeof(int);
  for (int pass = 0; pass < passes_; ++pass) {
    launch(context, DigitKernel{*this, pass, false}, blocks, kSortThreads, bytes);
    launch(context, ScanKernel{*this}, lists * kDigits, context.warp_size());
    launch(context, DigitKernel{*this, pass, true}, blocks, kSortThreads, bytes);
  }
  const Index tiles = ceil_div(bins_ + 1, kSortThreads);
  launch(context, StartKernel{*this, tiles}, lists * tiles, kSortThreads);
}

}  // namespace jaxops::gpu
