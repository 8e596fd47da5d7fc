// The list of kernels.
#pragma once

#include "ffi/ops/attention/op.h"
#include "ffi/ops/conv/op.h"
#include "ffi/ops/deformable/op.h"
#include "ffi/ops/dense/op.h"
#include "ffi/ops/fp8/op.h"
#include "ffi/ops/layout/op.h"
#include "ffi/ops/neighborhood/op.h"
#include "ffi/ops/norm/op.h"
#include "ffi/ops/pool/op.h"
#include "ffi/ops/rope/op.h"
#include "ffi/ops/window/op.h"

// Each kernel's name, and the struct of its op.h that checks a call.
#define JAXOPS_KERNELS(X)                                         \
  X(adaptive_avg_pool, AdaptiveAvgPool)                           \
  X(add, Add)                                                     \
  X(attention, Attention)                                         \
  X(attention_backward, AttentionBackward)                        \
  X(conv2d, Conv2d)                                               \
  X(conv2d_backward, Conv2dBackward)                              \
  X(deformable_attention, DeformableAttention)                    \
  X(deformable_attention_backward, DeformableAttentionBackward)   \
  X(fp8_exponential, Fp8Exponential)                              \
  X(fused_deformable_attention, FusedDeformableAttention)         \
  X(layer_norm, LayerNorm)                                        \
  X(layer_norm_backward, LayerNormBackward)                       \
  X(linear, Linear)                                               \
  X(linear_backward, LinearBackward)                              \
  X(max_pool2, MaxPool2)                                          \
  X(mlp, Mlp)                                                     \
  X(mlp_backward, MlpBackward)                                    \
  X(neighborhood_sample, NeighborhoodSample)                      \
  X(neighborhood_sample_backward, NeighborhoodSampleBackward)     \
  X(neighborhood_upsample, NeighborhoodUpsample)                  \
  X(neighborhood_upsample_backward, NeighborhoodUpsampleBackward) \
  X(patch_embed, PatchEmbed)                                      \
  X(patch_expand, PatchExpand)                                    \
  X(patch_merge, PatchMerge)                                      \
  X(rope, Rope)                                                   \
  X(rope2d, Rope2d)                                               \
  X(softmax, Softmax)                                             \
  X(to_fp8, ToFp8)                                                \
  X(token_embed, TokenEmbed)                                      \
  X(upsample_add, UpsampleAdd)                                    \
  X(window_attention, WindowAttention)                            \
  X(window_block, WindowBlock)                                    \
  X(window_block_backward, WindowBlockBackward)                   \
  X(window_partition, WindowPartition)                            \
  X(window_unpartition, WindowUnpartition)
