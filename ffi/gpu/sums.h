// Sums over the items that share a weight, in an order that follows from the shapes alone.
#pragma once

#include "ffi/gpu/index.h"
#include "ffi/gpu/launch.h"

namespace jaxops::gpu {

// Consecutive items of one group, and where their sum goes.
struct Part {
  Index item, rows;
  float* sum;
};

// Cuts each group into parts, so that there are enough blocks for the chip. The parts' sums wait in
// the spare workspace until `join` adds them up; with too little of it, there are fewer parts.
class Parts {
 public:
  // `sums` has `width` floats for each group of `by`, and a part takes `blocks` blocks.
  Parts(const Context& context, const Grouping& by, const Tensor& sums, Index width, Index blocks);

  Index count() const { return groups_ * cuts_.size(); }
  void join(const Context& context) const;

  JAXOPS_DEVICE Part operator[](Index index) const {
    Index group = index;
    const Index start = cuts_.split(group) * rows_;
    float* sum = partials_ ? partials_ + index * width_ : typed<float>(sums_[group * members_]);
    return {group * members_ + start, min(rows_, members_ - start), sum};
  }

 private:
  Tensor sums_;
  Index groups_, members_, rows_, width_;
  Divisor cuts_;
  float* partials_ = nullptr;
};

// Sets `sums` to the total of the `rows` of the items that share it.
void sum_rows(const Context& context, const Tensor& rows, Index width, const Tensor& sums);

}  // namespace jaxops::gpu
