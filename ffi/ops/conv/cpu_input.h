// A convolution's input as it is multiplied: after its group norm and activation.
#pragma once

#include "ffi/cpu/gemm.h"
#include "ffi/ops/conv/op.h"

namespace jaxops::JAXOPS_VARIANT {

class ConvInput {
 public:
  // With a norm, this reads the images once, for their statistics.
  ConvInput(const Convolution& op, Context& context);

  // Writes `n` channels of a pixel, from `channel` on, as a padded row. Beyond the image they are
  // zeros, or reflected.
  void read(Index item, Index y, Index x, Index channel, Index n, float* row) const;

  // Starts fetching what that would read.
  JAXOPS_INLINE void foresee(Index item, Index y, Index x, Index channel, Index n) const {
    prefetch(source(item, y, x, channel), n);
  }

 private:
  // Null for zeros.
  JAXOPS_INLINE Pointer source(Index item, Index y, Index x, Index channel) const {
    y = op_.down.source(y), x = op_.across.source(x);
    if (y < 0 || x < 0) return {};
    return op_.x[item] + ((y * op_.across.size + x) * op_.inputs + channel);
  }

  const Convolution& op_;
  Tile terms_{};  // For each item, three rows by channel: y = (x - first) * second + third.
};

// Writes one pixel's patch in the kernel's order: row, column, channel. `spare` holds one row of
// taps, and `patch` has a vector's room after it.
void gather_patch(const Convolution& op, const ConvInput& input, Index item, Index pixel,
                  Index group, float* patch, float* spare);

// By whichever method suits it.
void convolve(const Convolution& op, Context& context);

void convolve_depthwise(const Convolution& op, const ConvInput& input, Context& context);

// Whether `convolve_thin` takes the call and is the faster.
bool is_thin(const Convolution& op);
void convolve_thin(const Convolution& op, Context& context);

// Whether `convolve_by_winograd` takes the call and is the faster.
bool suits_winograd(const Convolution& op);
void convolve_by_winograd(const Convolution& op, const ConvInput& input, Context& context);

}  // namespace jaxops::JAXOPS_VARIANT
