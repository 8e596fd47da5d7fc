"""Blocks: frozen dataclass pytrees whose arrays are leaves and whose options are static.

`Block.init(key, ...)` makes one. Pass it to `jit`, `vmap` or `grad` as an argument.
"""

from jaxops.nn._deformable import (
    DeformableAttention,
    decoder_reference_points,
    encoder_reference_points,
    valid_ratios,
)
from jaxops.nn._deformable_layers import DeformableDecoderLayer, DeformableEncoderLayer
from jaxops.nn._window import PackedWindowBlock, WindowBlock

__all__ = [
    "DeformableAttention",
    "DeformableDecoderLayer",
    "DeformableEncoderLayer",
    "PackedWindowBlock",
    "WindowBlock",
    "decoder_reference_points",
    "encoder_reference_points",
    "valid_ratios",
]
