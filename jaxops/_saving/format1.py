"""Opens files of format 1, which held each block under the name of its class, with its fields.

Each function here takes the fields that such a class had, and makes what stands for it today.
"""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxops import nn
from jaxops._core.pytree import Fixed
from jaxops._saving import kinds, reading
from jaxops.models import Dinov2, Naf, Sam2, Swin, WindowUNet
from jaxops.models._swin import SwinMerge
from jaxops.models.naf._encoder import NORM_GROUPS, GuideLayer
from jaxops.models.sam2 import _decoder, _encoder, _memory, _prompt_encoder, _video


def _fixed(table: np.ndarray, rank: int) -> Fixed:
    """These tables were leaves, so an ensemble had a copy for each of its members."""
    copies = table.reshape(-1, *table.shape[-rank:])
    return Fixed.of(copies[0] if (copies == copies[0]).all() else table)


def _hiera_block(
    qkv: nn.Linear,
    projection: nn.Linear,
    heads: int,
    window: int | None,
    int8: bool = False,
    **rest: Any,
) -> nn.TransformerBlock:
    pools = rest["shortcut"] is not None
    attention = nn.SelfAttention(qkv, projection, heads, window or "map", pools)
    return nn.with_int8(nn.TransformerBlock(attention=attention, **rest), int8)


def _dinov2_block(
    qkv: nn.Linear,
    projection: nn.Linear,
    up: Any,
    down: Any,
    gains: tuple,
    heads: int,
    **norms: Any,
) -> nn.TransformerBlock:
    attention, mlp = nn.SelfAttention(qkv, projection, heads), nn.Mlp((up, down))
    return nn.TransformerBlock(
        attention=attention, mlp=mlp, attention_gain=gains[0], mlp_gain=gains[1], **norms
    )


def _dinov2(class_position: np.ndarray, positions: np.ndarray, **rest: Any) -> Dinov2:
    rows = positions.reshape(*positions.shape[:-3], -1, positions.shape[-1])
    table: Any = np.concatenate([class_position[..., None, :], rows], -2)
    return Dinov2(register_tokens=None, positions=table, **rest)


def _guide_layer(norm: tuple | None, kernel: Any, bias: Any) -> GuideLayer:
    convolution = nn.Conv2d(kernel, bias, padding=kernel.shape[-4] // 2, padding_mode="reflect")
    return GuideLayer(
        None if norm is None else nn.GroupNorm(norm[0], norm[1], NORM_GROUPS), convolution
    )


def _convnext_block(depthwise: nn.Conv2d, norm: Any, up: Any, down: Any, scale: Any) -> Any:
    depthwise = replace(depthwise, groups=depthwise.kernel.shape[-1])
    return _memory.ConvNextBlock(depthwise, norm, nn.Mlp((up, down)), scale)


def _video_parts(**fields: Any) -> _video.VideoParts:
    """Zeros stood for the two parts that SAM 2.0 lacks."""
    if fields["pointer_head"].layers[0].weight.any():  # So this is no gradient, or the like.
        for name, weight in (
            ("occluded", fields["occluded"]),
            ("pointer_age", fields["pointer_age"].weight),
        ):
            fields[name] = fields[name] if weight.any() else None
    return _video.VideoParts(**fields)


def _sam2(**fields: Any) -> Sam2:
    """`int8` was only the encoder's setting. It is now that of the memory attention too."""
    sam = Sam2(**fields)
    if sam.video is None or not sam.image_encoder.stages[0][0].attention.output.int8:
        return sam
    return replace(sam, video=replace(sam.video, attention=nn.with_int8(sam.video.attention)))


def _window_unet(outer: tuple | None, head: tuple | None, **rest: Any) -> WindowUNet:
    pair: Any = outer and tuple(nn.Linear(*layer) for layer in outer)
    return WindowUNet(outer=pair, head=None if head is None else nn.Linear(*head), **rest)


_CLASSES: dict[str, Any] = kinds.BLOCKS | {
    "Attention": _decoder.Attention,
    "ConvNextBlock": _convnext_block,
    "Dinov2": _dinov2,
    "Dinov2Block": _dinov2_block,
    "FourierFeatures": lambda frequencies: _prompt_encoder.FourierFeatures(_fixed(frequencies, 2)),
    "GuideLayer": _guide_layer,
    "HieraBlock": _hiera_block,
    "ImageEncoder": _encoder.ImageEncoder,
    "MaskDecoder": _decoder.MaskDecoder,
    "MemoryAttention": _memory.MemoryAttention,
    "MemoryEncoder": _memory.MemoryEncoder,
    "MemoryLayer": lambda norms, **rest: _memory.MemoryLayer(*norms, **rest),
    "Naf": lambda periods, **rest: Naf(periods=_fixed(periods, 1), **rest),
    "PromptEncoder": _prompt_encoder.PromptEncoder,
    "Sam2": _sam2,
    "Stem": _encoder.Stem,
    "Swin": Swin,
    "SwinMerge": lambda norm, weight: SwinMerge(norm, nn.Linear(weight)),
    "TwoWayLayer": _decoder.TwoWayLayer,
    "Upscale": _decoder.Upscale,
    "VideoParts": _video_parts,
    "WindowUNet": _window_unet,
}


def _shared_ending(first: str, second: str) -> int:
    """How many of the last parts of two paths are equal."""
    pairs = zip(first.split(".")[::-1], second.split(".")[::-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _with_tables_for_moments(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An optimiser's moments had zeros for a fixed table, and now need it to match their model.

    It takes the one of its shape in the same file whose path ends most like its own.
    """
    tables = {name: x for name, x in tensors.items() if name.endswith((".periods", ".frequencies"))}
    for name, zeros in tables.items():
        known = [other for other, x in tables.items() if x.shape == zeros.shape and x.any()]
        if known and not zeros.any():
            tensors[name] = tables[max(known, key=partial(_shared_ending, name))]
    return tensors


class Reader(reading.Reader):
    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        super().__init__(_with_tables_for_moments(tensors))

    def composite(self, tag: str, content: Any, like: Any, place: str) -> Any:
        if tag == "dict":
            return self.members(content, like, place)
        return reading.known(_CLASSES, tag)(**self.members(content, None, place))
