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

Context Context::dry_run(bool allow_tf32) { return {{nowhere(), Index{1} << 60}, allow_tf32}; }

int Context::processors() const {
  if (is_dry_run()) return 1;
  int count;
  throw_if_failed(JAXOPS_GPU(DeviceGetAttribute)(&count, kProcessorCountAttribute, device_));
  return count;
}

void Context::zero(Bytes bytes) const {
  if (is_dry_run()) return;
  throw_if_failed(JAXOPS_GPU(MemsetAsync)(bytes.data, 0, bytes.size, static_cast<Stream>(stream_)));
}

Tensor Context::take_rows(const Tensor& batch, Index width, DType dtype) {
  Tensor rows = batch;
  rows.base = {width > 0 ? spare() : nullptr, dtype};
  Index elements = round_up(width, 16 / byte_width(dtype));
  for (int axis = 0; axis < rows.rank; ++axis) {
    if (elements > (workspace_.size - taken_) / byte_width(dtype) / rows.sizes[axis]) {
      throw std::invalid_argument("`workspace` is too small");
    }
    rows.strides[axis] = elements;
    elements *= rows.sizes[axis];
  }
  taken_ += elements * byte_width(dtype);
  most_used_ = max(most_used_, taken_);
  return rows;
}

Index Context::room_for(Index wanted, Index floats) const {
  const Index bytes = floats * Index{sizeof(float)};
  const Index count = min(wanted, (workspace_.size - taken_) / bytes);
  most_used_ = max(most_used_, taken_ + count * bytes);
  return count;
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

bool is_nvidia() { return kIsNvidia; }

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
