// What a GPU kernel gets from its host. This header needs no vendor's toolkit.
#pragma once

#include <initializer_list>
#include <string>

#include "ffi/common/call.h"

namespace jaxops::gpu {

// XLA has made the stream's device current. Nothing here allocates or outlives the call.
class Context {
 public:
  Context(void* stream, Bytes workspace, bool allow_tf32);
  // One that calls no driver, launches nothing, and has as much workspace as is wanted.
  static Context dry_run(bool allow_tf32);

  bool is_dry_run() const { return device_ < 0; }
  void* stream() const { return stream_; }
  int warp_size() const { return warp_size_; }
  int processors() const;
  bool allow_tf32() const { return allow_tf32_; }

  // Throws if known products come out wrong on this device. Only the first call for a device runs
  // them, and waits for the result.
  void require_sound_device() const;

  void zero(Bytes bytes) const;

  // Takes a row of `width` elements from the workspace for each item of `batch`'s call.
  Tensor take_rows(const Tensor& batch, Index width, DType dtype);
  // How many of `wanted` blocks of that many floats fit what has not been taken. There may be room
  // for fewer than in the dry run, where XLA has split the call among devices.
  Index room_for(Index wanted, Index floats) const;
  // Where the part that has not been taken starts.
  char* spare() const { return workspace_.data + taken_; }
  // The most bytes of the workspace that have been taken, or found room in, at one time.
  Index most_used() const { return most_used_; }

 private:
  Context(Bytes workspace, bool allow_tf32) : workspace_(workspace), allow_tf32_(allow_tf32) {}

  void* stream_ = nullptr;
  Bytes workspace_;
  Index taken_ = 0;
  mutable Index most_used_ = 0;
  int device_ = -1, warp_size_ = 32;
  bool allow_tf32_;
};

// Stands for an operand that is left out, in the call that `batch` belongs to.
inline Tensor absent(const Tensor& batch) {
  Tensor none = batch;
  none.base.bytes = nullptr;
  for (Index& stride : none.strides) stride = 0;
  return none;
}

// The tensor as a batch whose items each have `size` parts, `stride` apart. Those come innermost.
Tensor with_inner_axis(const Tensor& tensor, Index size, Index stride);

// Throws unless those of `others` that hold anything have the dtype of `first`.
void require_one_dtype(const char* names, const Tensor& first,
                       std::initializer_list<Tensor> others);

void refuse_int8(bool is_asked);

// `kIsNvidia`, for code that is compiled without a vendor's toolkit.
bool is_nvidia();

}  // namespace jaxops::gpu
