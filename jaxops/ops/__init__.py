"""Fused ops. Channels come last, and `*b` is any number of leading batch axes."""

from jaxops.ops._attention import attention, window_attention
from jaxops.ops._boxes import nms, roi_align
from jaxops.ops._conv import conv2d, patch_embed
from jaxops.ops._deform_conv import deform_conv2d
from jaxops.ops._deformable import deformable_attention
from jaxops.ops._dense import linear, mlp
from jaxops.ops._fp8 import to_fp8
from jaxops.ops._fused_deformable import fused_deformable_attention
from jaxops.ops._grid_sample import grid_sample
from jaxops.ops._layout import add, max_pool2, upsample_add, window_partition, window_unpartition
from jaxops.ops._memory_attention import memory_attention
from jaxops.ops._neighborhood import neighborhood_sample, neighborhood_upsample
from jaxops.ops._neighborhood_attention import neighborhood_attention
from jaxops.ops._norm import layer_norm, softmax
from jaxops.ops._pool import adaptive_avg_pool
from jaxops.ops._rope import rope, rope2d
from jaxops.ops._window.block import WindowWeights, pack_window_weights, window_block
from jaxops.ops._window.stages import patch_expand, patch_merge, token_embed

__all__ = [
    "WindowWeights",
    "adaptive_avg_pool",
    "add",
    "attention",
    "conv2d",
    "deform_conv2d",
    "deformable_attention",
    "fused_deformable_attention",
    "grid_sample",
    "layer_norm",
    "linear",
    "max_pool2",
    "memory_attention",
    "mlp",
    "neighborhood_attention",
    "neighborhood_sample",
    "neighborhood_upsample",
    "nms",
    "pack_window_weights",
    "patch_embed",
    "patch_expand",
    "patch_merge",
    "roi_align",
    "rope",
    "rope2d",
    "softmax",
    "to_fp8",
    "token_embed",
    "upsample_add",
    "window_attention",
    "window_block",
    "window_partition",
    "window_unpartition",
]
