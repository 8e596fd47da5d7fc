// Non-maximum suppression, GPU.
//
// What:   the boxes are sorted by score, in two stable sorts of 16 bits. Each is then kept unless a
//         kept one overlaps it too much.
// Tiling: a block takes one item, and a thread one of each kThreads candidates. It tests its box
//         against those kept before, and notes as bits which candidates ahead of it would suppress
//         it. One warp then settles the candidates in turn, from those bits alone.
#include "ffi/gpu/sort.h"
#include "ffi/ops/boxes/op.h"

namespace jaxops::gpu {
namespace {

JAXOPS_DEVICE uint32_t score_key(const Nms& op, Index item, int box) {
  return op.key_of(load_one(op.scores[item], box, true));
}

struct ScoreKey {
  Nms op;
  SortedLists by_low_bits;
  bool is_high;

  JAXOPS_DEVICE int operator()(Index item, Index, int i) const {
    const uint32_t key = score_key(op, item, is_high ? by_low_bits.entries(item, 0)[i].value : i);
    return static_cast<int>(is_high ? key >> 16 : key & 0xffff);
  }
};

struct SuppressKernel {
  static constexpr int kThreads = 256, kBlocks = 1, kWords = kThreads / 32;

  struct alignas(16) Shared {
    Box<float> boxes[kThreads];
    int classes[kThreads], indices[kThreads];  // An index is -1 once its box is out.
    uint32_t suppressors[kWords][kThreads + 1];
    int kept;
  };

  Nms op;
  SortedLists by_low_bits, by_high_bits;

  struct Candidate {
    Box<float> box;
    int label;
  };

  JAXOPS_DEVICE Candidate read(Index item, int index) const {
    if (index < 0) return {};
    const Floats<4> v = load<4>(op.boxes[item] + 4 * index, 4);
    return {Nms::checked({v[0], v[1], v[2], v[3]}),
            op.classes ? item_of<int>(op.classes, item)[index] : 0};
  }

  // Makes every thread's candidate known to the others.
  static JAXOPS_DEVICE void show(Shared& shared, const Candidate& own) {
    sync_block();
    shared.boxes[thread()] = own.box;
    shared.classes[thread()] = own.label;
    sync_block();
  }

  JAXOPS_DEVICE bool suppresses(const Shared& shared, int i, const Candidate& own) const {
    const Box<float> other = shared.boxes[i];
    return shared.classes[i] == own.label &&
           iou(other, other.area(), own.box, own.box.area()) > op.threshold;
  }

  // Lane w holds word w of the bits of those that are kept.
  JAXOPS_DEVICE void settle(Shared& shared, int kept, int* out) const {
    uint32_t word = 0;
    JAXOPS_ROLLED
    for (int i = 0; i < kThreads && kept < op.limit; ++i) {
      const int index = shared.indices[i];
      if (index < 0 || ballot(lane() < kWords && (shared.suppressors[lane()][i] & word))) continue;
      if (lane() == i / 32) word |= 1u << i % 32, out[kept] = index;
      ++kept;
    }
    if (lane() == 0) shared.kept = kept;
  }

  JAXOPS_DEVICE void operator()(Index item) const {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    int* out = item_of<int>(op.out, item);
    int kept = 0;
    JAXOPS_ROLLED
    for (int first = 0; first < op.count && kept < op.limit; first += kThreads) {
      int index = -1;
      if (first + thread() < op.count) {
        index = by_low_bits.entries(item, 0)[by_high_bits.entries(item, 0)[first + thread()].value]
                    .value;
        if (score_key(op, item, index) == Nms::kLeftOut) index = -1;
      }
      const Candidate own = read(item, index);
      JAXOPS_ROLLED
      for (int start = 0; start < kept; start += kThreads) {
        show(shared, read(item, start + thread() < kept ? out[start + thread()] : -1));
        JAXOPS_ROLLED
        for (int i = 0; i < kThreads && start + i < kept && index >= 0; ++i) {
          if (suppresses(shared, i, own)) index = -1;
        }
      }
      show(shared, own);
      shared.indices[thread()] = index;
      JAXOPS_ROLLED
      for (int w = 0; w < kWords; ++w) {
        uint32_t bits = 0;
        JAXOPS_ROLLED
        for (int i = 32 * w; i < 32 * w + 32 && i < thread() && index >= 0; ++i) {
          bits |= static_cast<uint32_t>(suppresses(shared, i, own)) << i % 32;
        }
        shared.suppressors[w][thread()] = bits;
      }
      sync_block();
      if (warp() == 0) settle(shared, kept, out);
      sync_block();
      kept = shared.kept;
    }
    for (Index i = kept + thread(); i < op.limit; i += kThreads) out[i] = -1;
  }
};

}  // namespace

void run(const Nms& op, Context& context) {
  const int count = static_cast<int>(op.count);
  // One bin holds all 16 bits of a key, so that a sort takes two passes and makes no index.
  const SortedLists low(context, op.out, op.items, 1, count, 1, 0xffff);
  const SortedLists high(context, op.out, op.items, 1, count, 1, 0xffff);
  low.sort(context, ScoreKey{op, low, false});
  high.sort(context, ScoreKey{op, low, true});
  launch(context, SuppressKernel{op, low, high}, op.items, SuppressKernel::kThreads,
         sizeof(SuppressKernel::Shared));
}

}  // namespace jaxops::gpu
