"""The calls that `jaxops verify` makes. Together they reach every GPU kernel that is compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import ops


@dataclass(frozen=True)
class Trial:
    """`call` takes arrays of `shapes`, whose values have a deviation of 1."""

    op: str
    label: str
    call: Callable[..., Array]
    shapes: tuple[tuple[int, ...], ...]


def _trial(op: Callable, label: str, *shapes: tuple[int, ...], **options: Any) -> Trial:
    return Trial(op.__name__, label, partial(op, **options), shapes)


def _fused_linear(x: Array, weight: Array, bias: Array, scale: Array, residual: Array) -> Array:
    return ops.linear(
        x, weight / 8, bias, norm=(scale, scale), activation="gelu", residual=residual
    )


def _mlp(width: int, hidden: int) -> Trial:
    def call(x: Array, up: Array, bias: Array, down: Array, scale: Array) -> Array:
        return ops.mlp(x, up / 16, bias, down / 16, scale, norm=(scale, scale), residual=x)

    shapes = (300, width), (width, hidden), (hidden,), (hidden, width), (width,)
    return Trial("mlp", f"{width} channels", call, shapes)


def _attention(width: int, values: int, is_causal: bool = False) -> Trial:
    label = f"heads of {width}" + ", causal" * is_causal
    shapes = (2, 150, 2, width), (2, 200, 2, width), (2, 200, 2, values)
    return _trial(ops.attention, label, *shapes, is_causal=is_causal)


def _masked_attention(q: Array, k: Array, v: Array, bias: Array) -> Array:
    keys = jnp.arange(len(k))
    mask = (jnp.arange(len(q))[:, None] + keys) % 3 > 0
    return ops.attention(q, k, v, bias=bias, mask=mask, key_valid=(keys < 50) | (keys > 140))


def _pooled_windows(qkv: Array, pad: Array) -> Array:
    return ops.window_attention(qkv, 14, pad=pad, pool_queries=True)


TRIALS = [
    _trial(ops.add, "ragged", (700, 33), (700, 33)),
    Trial(
        "attention",
        "masks, ragged",
        _masked_attention,
        ((70, 3, 7), (170, 3, 7), (170, 3, 5), (3, 70, 170)),
    ),
    _attention(64, 64, is_causal=True),
    _attention(96, 96),
    _attention(128, 128),
    _attention(256, 200),
    _trial(ops.conv2d, "dense", (2, 20, 21, 32), (3, 3, 32, 40), (40,), padding=1),
    _trial(ops.conv2d, "grouped", (9, 11, 6), (2, 3, 3, 10), stride=2, groups=2),
    _trial(ops.conv2d, "depthwise", (19, 35, 72), (7, 7, 1, 72), padding=3, groups=72),
    _trial(ops.layer_norm, "96 channels", (500, 96), (96,), (96,), gelu=True),
    _trial(ops.layer_norm, "long rows", (3, 20001), (20001,), (20001,)),
    Trial("linear", "fused", _fused_linear, ((1100, 96), (96, 136), (136,), (96,), (1100, 136))),
    _trial(ops.linear, "ragged", (130, 211), (211, 77)),
    Trial("linear", "mapped weights", jax.vmap(ops.linear, (None, 0)), ((40, 64), (3, 64, 48))),
    _trial(ops.max_pool2, "part", (2, 10, 14, 96), channels=(32, 64)),
    _mlp(45, 100),
    _mlp(96, 384),
    _mlp(192, 200),
    _mlp(256, 144),
    _trial(ops.patch_embed, "planar", (3, 60, 70), (7, 7, 3, 96), (96,), planar=True),
    _trial(ops.rope, "with a tail", (2, 150, 64), (64, 64), (64, 64), rotated=128),
    _trial(ops.softmax, "short rows", (900, 7)),
    _trial(ops.softmax, "long rows", (5, 4096)),
    _trial(ops.upsample_add, "wide", (10, 12, 256), (5, 6, 256)),
    _trial(ops.window_attention, "7x7", (2, 16, 20, 3, 3, 32), window=7),
    Trial("window_attention", "pooled", _pooled_windows, ((16, 30, 3, 2, 96), (3, 2, 96))),
    _trial(ops.window_partition, "padded", (2, 15, 20, 96), window=7),
    _trial(ops.window_unpartition, "padded", (2, 9, 7, 7, 96), size=(15, 20)),
]
