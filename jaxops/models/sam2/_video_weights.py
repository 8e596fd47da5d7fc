"""Builds the tracker's parts from tensors named and laid out as in transformers."""

from typing import Any

import numpy as np

from jaxops.checkpoint._state_dict import StateDict
from jaxops.models.sam2._config import VideoConfig
from jaxops.models.sam2._memory import ConvNextBlock, MemoryAttention, MemoryEncoder, MemoryLayer
from jaxops.models.sam2._state import MEMORY_REACH
from jaxops.models.sam2._video import VideoParts
from jaxops.models.sam2._weights import mlp
from jaxops.nn._layers import Linear, Mlp, MultiHeadAttention

VIDEO_PARTS = ("memory_attention.", "memory_encoder.", "object_pointer_proj.")
_ATTENTION_EPS, _ENCODER_EPS = 1e-5, 1e-6  # Neither is in the configuration.


def _attention(state: StateDict, config: VideoConfig, c: int, m: int) -> MemoryAttention:
    hidden = config.attention_mlp

    def projections(name: str, source: int) -> MultiHeadAttention:
        inputs = {"q": c, "k": source, "v": source, "o": c}
        q, k, v, out = (state.linear(f"{name}.{x}_proj", n, c) for x, n in inputs.items())
        return MultiHeadAttention(q, k, v, out, heads=1)

    def layer(name: str) -> MemoryLayer:
        up, down = (
            state.linear(f"{name}.linear1", c, hidden),
            state.linear(f"{name}.linear2", hidden, c),
        )
        return MemoryLayer(
            tuple(state.layer_norm(f"{name}.layer_norm{i}", c, _ATTENTION_EPS) for i in (1, 2, 3)),
            within=projections(f"{name}.self_attn", c),
            across=projections(f"{name}.cross_attn_image", m),
            mlp=Mlp((up, down), "relu"),
        )

    return MemoryAttention(
        tuple(layer(f"memory_attention.layers.{i}") for i in range(config.attention_layers)),
        state.layer_norm("memory_attention.layer_norm", c, _ATTENTION_EPS),
    )


def _encoder(state: StateDict, config: VideoConfig, c: int, m: int) -> MemoryEncoder:
    hidden, shrink = config.fuser_mlp, "memory_encoder.mask_downsampler"

    def mask_layer(i: int) -> tuple:
        name, outputs = f"{shrink}.layers.{i}", 4 ** (i + 1)
        conv = state.conv(f"{name}.conv", 4**i, outputs, side=3, stride=2, padding=1)
        return conv, state.layer_norm(f"{name}.layer_norm", outputs, _ENCODER_EPS)

    def block(name: str) -> ConvNextBlock:
        return ConvNextBlock(
            state.conv(f"{name}.depthwise_conv", 1, c, side=7, stride=1, padding=3),
            state.layer_norm(f"{name}.layer_norm", c, _ENCODER_EPS),
            state.linear(f"{name}.pointwise_conv1", c, hidden),
            state.linear(f"{name}.pointwise_conv2", hidden, c),
            state.take(f"{name}.scale", c),
        )

    count = config.fuser_layers
    return MemoryEncoder(
        mask_layers=tuple(map(mask_layer, range(4))),
        mask_projection=state.pointwise(f"{shrink}.final_conv", 256, c),
        feature_projection=state.pointwise("memory_encoder.feature_projection", c, c),
        blocks=tuple(block(f"memory_encoder.memory_fuser.layers.{i}") for i in range(count)),
        projection=state.pointwise("memory_encoder.projection", c, m),
    )


def video_parts(state: StateDict, config: VideoConfig, c: int) -> VideoParts:
    m = config.width
    # SAM 2.0 has neither of these.
    zeros: Any = np.zeros((c, m), np.float32)
    occluded, pointer_age = zeros[0], Linear(zeros, zeros[0])
    if config.marks_occlusion:
        occluded = state.take("occlusion_spatial_embedding_parameter", 1, m)[0]
    if config.dates_pointers:
        pointer_age = state.linear("temporal_positional_encoding_projection_layer", c, m)
    return VideoParts(
        attention=_attention(state, config, c, m),
        encoder=_encoder(state, config, c, m),
        ages=state.take("memory_temporal_positional_encoding", MEMORY_REACH + 1, 1, 1, m)[:, 0, 0],
        occluded=occluded,
        pointer_head=mlp(state, "object_pointer_proj", [c] * 4),
        pointer_age=pointer_age,
        no_pointer=state.take("no_object_pointer", 1, c)[0],
        mask_downsample=state.conv("mask_downsample", 1, 1, side=4, stride=4),
    )
