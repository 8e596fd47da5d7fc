#include "ffi/gpu/sums.h"

namespace jaxops::gpu {
namespace {

constexpr Index kEnoughParts = 512;
constexpr Index kLeastRows = 256;  // Of a part.
constexpr int kSumThreads = 256;
constexpr int kLanes = 4;  // The columns of one thread.

// A block adds up `across * kLanes` columns of `source.rows(index)`. Its threads take every so
// many rows, and the first of each column then adds their totals in order.
template <class Source>
struct SumKernel {
  static constexpr int kThreads = kSumThreads, kBlocks = 4;
  Source source;
  Index width;
  int across;
  Divisor column_tiles;

  JAXOPS_DEVICE void operator()(Index block) const {
    const Index column = (column_tiles.split(block) * across + thread() % across) * kLanes;
    const int count = remaining(width, column, kLanes), down = kThreads / across;
    const Part part = source.part(block);
    Floats<kLanes> total{};
    for (Index i = thread() / across; i < part.rows && count > 0; i += down) {
      add(total, source.row(part.item + i) + column, count);
    }
    auto* totals = reinterpret_cast<Floats<kLanes>*>(shared_memory());
    totals[thread()] = total;
    sync_block();
    if (thread() >= across) return;
    for (int i = 1; i < down; ++i) {
      JAXOPS_EACH(j, kLanes) total[j] += totals[i * across + thread()][j];
    }
    Chunk<float>::of(total).store(part.sum + column, count);
  }
};

int threads_across(Index width) { return power_of_two_from(ceil_div(width, kLanes), 32); }
Index column_tiles(Index width) { return ceil_div(width, threads_across(width) * kLanes); }

template <class Source>
void launch_sums(const Context& context, const Source& source, Index parts, Index width) {
  launch(context, SumKernel<Source>{source, width, threads_across(width), column_tiles(width)},
         parts * column_tiles(width), kSumThreads, kSumThreads * sizeof(Floats<kLanes>));
}

struct ItemRows {
  Tensor rows;
  Parts parts;

  JAXOPS_DEVICE Part part(Index index) const { return parts[index]; }
  JAXOPS_DEVICE Pointer row(Index item) const { return rows[item]; }
};

struct PartialRows {
  Tensor sums;
  const float* partials;
  Index members, cuts, width;

  JAXOPS_DEVICE Part part(Index group) const {
    return {group * cuts, cuts, typed<float>(sums[group * members])};
  }
  JAXOPS_DEVICE Pointer row(Index index) const { return pointer_to(partials + index * width); }
};

}  // namespace

Parts::Parts(const Context& context, const Grouping& by, const Tensor& sums, Index width,
             Index blocks)
    : sums_(by(sums)), groups_(by.groups), members_(by.members), width_(width) {
  const Index wanted = min(ceil_div(kEnoughParts, groups_ * blocks), members_ / kLeastRows);
  // A single part goes straight to `sums`.
  rows_ = ceil_div(members_, wanted > 1 ? max(context.room_for(wanted, groups_ * width), 1) : 1);
  cuts_ = ceil_div(members_, rows_);
  if (cuts_.size() > 1) partials_ = reinterpret_cast<float*>(context.spare());
}

void Parts::join(const Context& context) const {
  if (!partials_) return;
  launch_sums(context, PartialRows{sums_, partials_, members_, cuts_.size(), width_}, groups_,
              width_);
}

void sum_rows(const Context& context, const Tensor& rows, Index width, const Tensor& sums) {
  const Grouping by{sums};
  const Parts parts(context, by, sums, width, column_tiles(width));
  launch_sums(context, ItemRows{by(rows), parts}, parts.count(), width);
  parts.join(context);
}

}  // namespace jaxops::gpu
