// What a GPU kernel gets from its host. This header needs no vendor's toolkit.
#pragma once

#include <initializer_list>
#include <string>

#include "ffi/common/call.h"

namespace jaxops::gpu {

// XLA has made the stream's device current. Nothing here allocates, waits or outlives the call.
class Context {
 public:
  Context(void* stream, Bytes workspace, bool allow_tf32);

  void* stream() const { return stream_; }
  int warp_size() const { return warp_size_; }
  int processors() const;
  bool allow_tf32() const { return allow_tf32_; }

  void zero(Bytes bytes) const;

  // Takes a row of `width` elements from the workspace for each item of `batch`'s call.
  Tensor take_rows(const Tensor& batch, Index width, DType dtype);
  // What has not been taken.
  Bytes spare() const { return workspace_; }

 private:
  void* stream_;
  Bytes workspace_;
  int device_, warp_size_;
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

// Multiplies known tiles through each matrix path of a device, and waits for the result. Returns
// what is wrong, or nothing.
std::string check_device(int device);

}  // namespace jaxops::gpu
