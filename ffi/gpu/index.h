// Index arithmetic that the host prepares for a kernel.
#pragma once

#include <initializer_list>

#include "ffi/gpu/vendor.h"

namespace jaxops::gpu {

// Divides any index by a multiplication. A GPU has no instruction for division.
class Divisor {
 public:
  Divisor() = default;
  // A size of 0 counts as 1: no index is below it, so none is ever divided.
  Divisor(Index size) : size_(max(size, 1)) {
    while (static_cast<uint64_t>(size_) > uint64_t{1} << shift_) ++shift_;
    factor_ = ((static_cast<unsigned __int128>(1) << (63 + shift_)) + size_ - 1) / size_;
  }

  JAXOPS_INLINE Index size() const { return size_; }

  // Returns the remainder, and leaves the quotient in `index`.
  JAXOPS_DEVICE Index split(Index& index) const {
    const Index whole = index;
    index = multiply_high(static_cast<uint64_t>(whole) << 1, factor_) >> shift_;
    return whole - index * size_;
  }

 private:
  Index size_ = 1;
  uint64_t factor_ = uint64_t{1} << 63;
  int shift_ = 0;
};

// Renumbers a call's items as `group * members + member`, so that the members of a group share
// every one of some tensors, such as weights.
class Grouping {
 public:
  Index members = 1, groups = 1;

  Grouping(std::initializer_list<Tensor> shared) {
    const Tensor& batch = *shared.begin();
    int placed = 0;
    for (const bool inner : {true, false}) {
      for (int axis = 0; axis < batch.rank; ++axis) {
        bool is_shared = true;
        for (const Tensor& tensor : shared) is_shared &= tensor.strides[axis] == 0;
        if (is_shared != inner) continue;
        order_[placed++] = axis;
        (inner ? members : groups) *= batch.sizes[axis];
      }
    }
  }

  // The tensor, indexed by the new numbers.
  Tensor operator()(const Tensor& tensor) const {
    Tensor result = tensor;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      result.sizes[axis] = tensor.sizes[order_[axis]];
      result.strides[axis] = tensor.strides[order_[axis]];
    }
    return result;
  }

 private:
  int order_[kMaxBatchRank] = {};
};

inline int power_of_two_from(Index least, int most) {
  int power = 1;
  while (power < least && power < most) power *= 2;
  return power;
}

}  // namespace jaxops::gpu
