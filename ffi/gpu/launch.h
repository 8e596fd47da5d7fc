// Launches kernels, and picks their instances.
//
// A kernel is a struct that holds its parameters, with
//   kThreads             the most threads in a block
//   kBlocks              the blocks that should fit a multiprocessor at once
//   operator()(block)    the work of one block
#pragma once

#include "ffi/gpu/chunk.h"
#include "ffi/gpu/context.h"

namespace jaxops::gpu {

using Stream = JAXOPS_GPU(Stream_t);

// Two for each multiprocessor of an H100. Work is cut by this, and not by the chip at hand, so that
// the order of a sum follows from the shapes alone.
constexpr Index kEnoughBlocks = 264;

void throw_if_failed(JAXOPS_GPU(Error_t) error);

template <class Kernel>
JAXOPS_KERNEL(Kernel::kThreads, Kernel::kBlocks)
void entry(JAXOPS_PARAMETER Kernel kernel, Index first) { in_place(kernel)(first + block()); }

// Runs any number of blocks, in as many launches as that takes.
template <class Kernel>
void launch(const Context& context, Kernel kernel, Index blocks, int threads,
            int shared_bytes = 0) {
  static_assert(sizeof(Kernel) + sizeof(Index) <= 4096, "The parameters are too large.");
  if (context.is_dry_run()) return;
  for (Index first = 0; first < blocks; first += kMostBlocks) {
    void* arguments[] = {&kernel, &first};
    throw_if_failed(launch_kernel(entry<Kernel>, arguments,
                                  static_cast<int>(min(kMostBlocks, blocks - first)), threads,
                                  shared_bytes, static_cast<Stream>(context.stream())));
  }
}

// Calls `body` with a value of the tensor's element type.
template <class Body>
void with_element(const Tensor& tensor, const Body& body) {
  if (tensor.base.dtype == DType::kF16) return body(F16{});
  if (tensor.base.dtype == DType::kBF16) return body(BF16{});
  body(float{});
}

// The same for the factors of a matrix product, where f32 may be taken as TF32.
template <class Body>
void with_factor(const Context& context, const Tensor& tensor, const Body& body) {
  if constexpr (kIsNvidia) {
    if (tensor.base.dtype == DType::kF32 && context.allow_tf32()) return body(TF32{});
  }
  with_element(tensor, body);
}

}  // namespace jaxops::gpu
