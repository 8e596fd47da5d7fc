"""Layers and blocks: frozen dataclass pytrees whose arrays are leaves and whose options are static.

`Block.init(key, ...)` makes one. Pass it to `jit`, `vmap` or `grad` as an argument.
"""

from jaxops.nn._attention import MultiHeadAttention, SelfAttention
from jaxops.nn._conv import Conv2d
from jaxops.nn._deformable import (
    DeformableAttention,
    decoder_reference_points,
    encoder_reference_points,
    valid_ratios,
)
from jaxops.nn._deformable_layers import DeformableDecoderLayer, DeformableEncoderLayer
from jaxops.nn._dense import Linear, Mlp, pack_int8, with_int8
from jaxops.nn._dropout import dropout
from jaxops.nn._neighborhood import NeighborhoodAttention
from jaxops.nn._norms import GroupNorm, LayerNorm
from jaxops.nn._positions import flatten_pyramid, sine_positions
from jaxops.nn._transformer import TransformerBlock
from jaxops.nn._window import PackedWindowBlock, WindowBlock, WindowNorm

__all__ = [
    "Conv2d",
    "DeformableAttention",
    "DeformableDecoderLayer",
    "DeformableEncoderLayer",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Mlp",
    "MultiHeadAttention",
    "NeighborhoodAttention",
    "PackedWindowBlock",
    "SelfAttention",
    "TransformerBlock",
    "WindowBlock",
    "WindowNorm",
    "decoder_reference_points",
    "dropout",
    "encoder_reference_points",
    "flatten_pyramid",
    "pack_int8",
    "sine_positions",
    "valid_ratios",
    "with_int8",
]
