// A stable radix sort in global memory, by one block.
//
// Tiling: a pass takes eight bits of the keys. Each warp counts the digits of its own slice, and
//         after a scan walks that slice again in order. Lanes with one digit rank themselves by
//         vote.
#pragma once

#include "ffi/gpu/launch.h"

namespace jaxops::gpu {

constexpr int kSortThreads = 512, kDigits = 256;
constexpr Index kMostEntries = 1 << 30;

struct alignas(8) Entry {
  int key, value;
};

inline int sort_bytes(const Context& context) {
  return (kSortThreads / context.warp_size() + 1) * kDigits * sizeof(int);
}

// Calls `body(entry, place)` for each entry of this warp's slice, where the places of a digit count
// up from `next[digit]`.
template <class Body>
JAXOPS_DEVICE void number_slice(const Entry* entries, int count, int shift, int* next,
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
    JAXOPS_EACH(bit, 8) {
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

// Leaves `make(0)` to `make(count - 1)` in `entries`, in the order of their keys, which are from 0
// to `highest`. `spare` is as long. It ends with a barrier.
template <class Make>
JAXOPS_DEVICE void stable_sort(Entry* entries, Entry* spare, int count, int highest,
                               const Make& make) {
  constexpr int kWarps = kSortThreads / kWarp;
  int *counts = reinterpret_cast<int*>(shared_memory()), *totals = counts + kWarps * kDigits;
  int* own = counts + warp() * kDigits;
  int passes = 1;
  while (passes < 4 && highest >> 8 * passes) ++passes;
  Entry *from = passes % 2 ? spare : entries, *to = passes % 2 ? entries : spare;
  for (int i = thread(); i < count; i += kSortThreads) from[i] = make(i);
  JAXOPS_ROLLED
  for (int shift = 0; shift < 8 * passes; shift += 8) {
    for (int digit = lane(); digit < kDigits; digit += kWarp) own[digit] = 0;
    sync_block();
    number_slice(from, count, shift, own, [](Entry, int) {});
    sync_block();
    const int digit = thread();
    if (digit < kDigits) {
      int total = 0;
      for (int w = 0; w < kWarps; ++w) total += counts[w * kDigits + digit];
      totals[digit] = total;
    }
    sync_block();
    if (digit < kDigits) {
      int place = 0;
      for (int lower = 0; lower < digit; ++lower) place += totals[lower];
      for (int w = 0; w < kWarps; ++w) {
        const int size = counts[w * kDigits + digit];
        counts[w * kDigits + digit] = place;
        place += size;
      }
    }
    sync_block();
    number_slice(from, count, shift, own, [&](Entry entry, int place) { to[place] = entry; });
    Entry* const written = to;
    to = from;
    from = written;
  }
  sync_block();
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
