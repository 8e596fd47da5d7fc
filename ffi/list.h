// The list of kernels.
#pragma once

#include "ffi/ops/attention/op.h"
#include "ffi/ops/boxes/op.h"
#include "ffi/ops/conv/op.h"
#include "ffi/ops/deformable/op.h"
#include "ffi/ops/dense/op.h"
#include "ffi/ops/fp8/op.h"
#include "ffi/ops/layout/op.h"
#include "ffi/ops/neighborhood/op.h"
#include "ffi/ops/norm/op.h"
#include "ffi/ops/pool/op.h"
#include "ffi/ops/rope/op.h"
#include "ffi/ops/sampling/op.h"
#include "ffi/ops/window/op.h"

// A family lists a kernel that it has only for the CPU as `JAXOPS_CPU_ONLY(X, name, Op)`.
#ifdef JAXOPS_GPU_MODULE
#define JAXOPS_CPU_ONLY(X, name, Op)
#else
#define JAXOPS_CPU_ONLY(X, name, Op) X(name, Op)
#endif

#ifdef JAXOPS_WITH_TEST_KERNELS
#include "tests/kernels/op.h"
#else
#define JAXOPS_TEST_KERNELS(X)
#endif

// Calls `X` with each kernel's name, and the struct of its op.h that checks a call.
#define JAXOPS_KERNELS(X)        \
  JAXOPS_ATTENTION_KERNELS(X)    \
  JAXOPS_BOX_KERNELS(X)          \
  JAXOPS_CONV_KERNELS(X)         \
  JAXOPS_DEFORMABLE_KERNELS(X)   \
  JAXOPS_DENSE_KERNELS(X)        \
  JAXOPS_FP8_KERNELS(X)          \
  JAXOPS_LAYOUT_KERNELS(X)       \
  JAXOPS_NEIGHBORHOOD_KERNELS(X) \
  JAXOPS_NORM_KERNELS(X)         \
  JAXOPS_POOL_KERNELS(X)         \
  JAXOPS_ROPE_KERNELS(X)         \
  JAXOPS_SAMPLING_KERNELS(X)     \
  JAXOPS_WINDOW_KERNELS(X)       \
  JAXOPS_TEST_KERNELS(X)
