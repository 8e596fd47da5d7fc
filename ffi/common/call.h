// Checks a custom call's buffers and attributes, which may come from anyone.
//
// Every target takes the same four attributes besides its own:
//   version            that of the jaxops which lowered the call
//   operands, results  the buffers' names, in order, joined by commas; optional ones are absent
//   batch_rank         how many leading axes of every buffer are batch axes
// A buffer whose size along a batch axis is not the batch's is shared along it: index 0 is used.
#pragma once

#include <functional>

#include "ffi/common/tensor.h"

namespace xla::ffi {
class Dictionary;
class RemainingArgs;
class RemainingRets;
}  // namespace xla::ffi

namespace jaxops {

struct Bytes {
  char* data;
  Index size;
};

// An aligned address that is not null, for the buffers of a call that is only asked about.
JAXOPS_INLINE char* nowhere() { return reinterpret_cast<char*>(Index{1} << 20); }

// `axes` has one character per axis after the batch: a digit is a fixed size, and a letter must
// have one size wherever it appears. A '#' before a letter also admits 1. Every failed check
// throws std::invalid_argument.
class Call {
 public:
  Call(const xla::ffi::RemainingArgs& operands, const xla::ffi::RemainingRets& results,
       const xla::ffi::Dictionary& attributes);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  Tensor input(const char* name, const char* axes);
  Tensor optional_input(const char* name, const char* axes);
  Tensor codes(const char* name, const char* axes);  // An int8 input.
  Tensor optional_mask(const char* name, const char* axes);
  Tensor optional_integers(const char* name, const char* axes);
  Tensor output(const char* name, const char* axes);
  Tensor optional_output(const char* name, const char* axes);
  Tensor integer_output(const char* name, const char* axes);
  // An f32 result that items add to, and so may share. It starts as zeros.
  Tensor optional_sum(const char* name, const char* axes);
  // The f32 result "workspace", which holds nothing before or after the call. Empty if left out.
  Bytes workspace();

  // Lets the inputs and outputs named after this be float8_e4m3fn too.
  void allow_fp8();

  bool has_input(const char* name) const;
  Index items() const;
  Index size(char axis) const;
  // Fixes the size of an axis, for the buffers named after this.
  void set_size(char axis, Index size);
  // The element stride of an input along one of its axes, or 0 where it is broadcast.
  Index stride(const char* name, int axis) const;

  Index integer(const char* name, Index lowest, Index highest = INT32_MAX) const;
  // Reads up to `most` integers that are joined by commas, and returns how many there are.
  int integers(const char* name, Index lowest, Index highest, Index* values, int most) const;
  float real(const char* name) const;
  Activation activation(const char* name = "activation") const;
  // Whether products of `terms` terms are to be taken in 8-bit integers. Their sum must fit 32.
  bool int8(Index terms) const;
  void require(bool condition, const char* message) const;

  // Ends the checks and has `zero` clear the sums. Returns whether a kernel has anything to write.
  bool start(const std::function<void(Bytes)>& zero);

 private:
  struct State;
  State* state_;
};

}  // namespace jaxops
