#include <stdexcept>

#include "ffi/gpu/launch.h"

namespace jaxops::gpu {

void throw_if_failed(JAXOPS_GPU(Error_t) error) {
  if (error != JAXOPS_GPU(Success)) throw std::runtime_error(JAXOPS_GPU(GetErrorString)(error));
}

Context::Context(void* stream, Bytes workspace, bool allow_tf32)
    : stream_(stream), workspace_(workspace), allow_tf32_(allow_tf32) {
  throw_if_failed(JAXOPS_GPU(GetDevice)(&device_));
  throw_if_failed(JAXOPS_GPU(DeviceGetAttribute)(&warp_size_, kWarpSizeAttribute, device_));
}

int Context::processors() const {
  int count;
  throw_if_failed(JAXOPS_GPU(DeviceGetAttribute)(&count, kProcessorCountAttribute, device_));
  return count;
}

void Context::zero(Bytes bytes) const {
  throw_if_failed(JAXOPS_GPU(MemsetAsync)(bytes.data, 0, bytes.size, static_cast<Stream>(stream_)));
}

Tensor Context::take_rows(const Tensor& batch, Index width, DType dtype) {
  Tensor rows = batch;
  rows.base = {width > 0 ? workspace_.data : nullptr, dtype};
  Index elements = round_up(width, 16 / byte_width(dtype));
  for (int axis = 0; axis < rows.rank; ++axis) {
    if (elements > workspace_.size / byte_width(dtype) / rows.sizes[axis]) {
      throw std::invalid_argument("`workspace` is too small");
    }
    rows.strides[axis] = elements;
    elements *= rows.sizes[axis];
  }
  workspace_.data += elements * byte_width(dtype);
  workspace_.size -= elements * byte_width(dtype);
  return rows;
}

Tensor with_inner_axis(const Tensor& tensor, Index size, Index stride) {
  if (tensor.rank == kMaxBatchRank)
    throw std::invalid_argument("too many differently mapped batch axes");
  Tensor parts{tensor.base, tensor.rank + 1, {size}, {stride}};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    parts.sizes[axis + 1] = tensor.sizes[axis];
    parts.strides[axis + 1] = tensor.strides[axis];
  }
  return parts;
}

void refuse_int8(bool is_asked) {
  if (is_asked) throw std::invalid_argument("there is no GPU kernel for `int8`");
}

void require_one_dtype(const char* names, const Tensor& first,
                       std::initializer_list<Tensor> others) {
  for (const Tensor& other : others) {
    if (other && other.base.dtype != first.base.dtype) {
      throw std::invalid_argument(std::string(names) + " must have one dtype on a GPU");
    }
  }
}

}  // namespace jaxops::gpu
