"""The calls that `jaxops verify` makes. Together they reach every GPU kernel that is compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops import ops


@dataclass(frozen=True)
class Trial:
    """`call` takes arrays of `shapes`, whose values have a deviation of 1.

    If it `gives_fp8` values, it is scored by the share of them that differ.
    """

    op: str
    label: str
    call: Callable[..., Array]
    shapes: tuple[tuple[int, ...], ...]
    gives_fp8: bool = False


def _trial(op: Callable, label: str, *shapes: tuple[int, ...], **options: Any) -> Trial:
    return Trial(op.__name__, label, partial(op, **options), shapes)


def _fused_linear(x: Array, weight: Array, bias: Array, scale: Array, residual: Array) -> Array:
    return ops.linear(
        x, weight / 8, bias, norm=(scale, scale), activation="gelu", residual=residual
    )


def _int8_linear(x: Array, weight: Array) -> Array:
    """The factors are whole codes already, so that no rounding can differ."""
    x, weight = (
        lax.stop_gradient(jnp.round(32 * y).clip(-127, 127)) + (y - lax.stop_gradient(y))
        for y in (x, weight)
    )
    x, weight = x.at[:, 0].set(-128).at[:, 1].set(127), weight.at[0].set(127)
    return ops.linear(x / 128, weight / 128, int8=True)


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


_LEVELS = ((20, 27), (10, 14), (5, 7))  # 715 pixels.


def _deformable(label: str, queries: int, width: int, **options: Any) -> Trial:
    def call(value: Array, locations: Array, weights: Array) -> Array:
        # Multiples of 2^-7 lie in the same cells however a device rounds.
        exact = jnp.round(32 * locations.astype("f4"))
        locations = 0.5 + (locations - lax.stop_gradient(locations) + exact) / 128
        return ops.deformable_attention(value, _LEVELS, locations, weights, **options)

    shapes = (2, 715, 2, width), (2, queries, 2, 3, 4, 2), (2, queries, 2, 3, 4)
    return Trial("deformable_attention", label, call, shapes)


def _fused_deformable(query: Array, value: Array, boxes: Array, *weights: Array) -> Array:
    # A gradient jumps at each edge of a cell, so no device's rounding may move a point across one:
    # with whole numbers for factors, the offsets are exact.
    query, offsets, boxes = (lax.stop_gradient(jnp.round(x)) for x in (query, weights[0], boxes))
    return ops.fused_deformable_attention(
        query / 4,
        value,
        0.5 + boxes.astype("f4") / 8,
        _LEVELS,
        points_per_level=(2, 8, 4),
        offsets=(offsets / 2, None),
        logits=(weights[1] / 2, None),
        output=(weights[2] / 8, weights[3]),
    )


def _window(kind: Any, shape: tuple, window: int, heads: int, form: str = "plain") -> Trial:
    (*batch, h, w, c), parts = shape, {"fp8": 2}.get(kind, 1 if form == "static" else 3)
    inner, t = 32 * heads, window**2

    def call(x: Array, low: Array, table: Array, vector: Array, *weights: Array) -> Array:
        qkv, projection, up, down, merge, expand = (weight / 16 for weight in weights)
        norm = vector * (4 if kind in ("l2", "fp8") else 1), vector / 4
        packed = ops.pack_window_weights(
            kind=kind,
            window=window,
            heads=heads,
            norm1=norm,
            qkv=(qkv, None),
            table=table / (8 if form == "static" else 1),
            projection=(projection, vector),
            norm2=(vector, None),
            up=(up, None),
            down=(down, vector),
            embed=[(down[:c], vector)] * 2 if form == "encoder" else (),
            merge=(merge, None) if form == "encoder" else None,
            expand=(expand, None) if form == "decoder" else None,
        )
        coarse = low if form == "decoder" else None
        maps = ops.window_block(x, packed, offset=jnp.array([1, 3]), coarse=coarse)
        return jnp.concatenate([each.ravel() for each in jax.tree.leaves(maps)])

    shapes = [shape, (*batch, h // 2, w // 2, 96), (heads, t, t), (c,), (c, parts * inner)]
    shapes += [(inner, c), (c, 2 * c), (2 * c, c), (4 * c, 64), (96, 4 * c)]
    return Trial("window_block", f"{kind}, {form}, {c}", call, tuple(shapes), kind == "fp8")


def _normed_conv(x: Array, kernel: Array, scale: Array) -> Array:
    fused: dict[str, Any] = {"norm": (scale, scale), "norm_groups": 8, "pre_activation": "silu"}
    return ops.conv2d(x, kernel / 16, padding=1, padding_mode="reflect", **fused)


def _neighbors(label: str, fine: tuple, coarse: tuple, points: int = 0, **window: Any) -> Trial:
    shapes = (*fine, 2, 64), (*coarse, 2, 64), (*coarse, 2, 136)
    if not points:
        return _trial(ops.neighborhood_upsample, label, *shapes, **window)

    def call(q: Array, k: Array, v: Array, uv: Array) -> Array:
        # Multiples of 2^-7 lie between the same pixels however a device rounds.
        uv = 0.5 + (uv - lax.stop_gradient(uv) + jnp.round(32 * uv.astype("f4"))) / 128
        return ops.neighborhood_sample(q, k, v, uv, **window)

    return Trial("neighborhood_sample", label, call, (*shapes, (points, 2)))


def _rope2d(label: str, shape: tuple[int, ...], count: int, **options: Any) -> Trial:
    def call(x: Array, periods: Array) -> Array:
        return ops.rope2d(x, 2 + jnp.square(periods.astype("f4")), **options)

    return Trial("rope2d", label, call, (shape, (count,)))


TRIALS = [
    _trial(ops.adaptive_avg_pool, "overlapping", (2, 37, 50, 64), size=(8, 16)),
    _trial(ops.adaptive_avg_pool, "planar", (21, 32, 48), size=(8, 12), planar=True),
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
    Trial("conv2d", "group norm", _normed_conv, ((2, 36, 40, 32), (3, 3, 32, 40), (32,))),
    _deformable("heads of 32", 700, 32),
    _deformable("ragged, atomics", 50, 7, deterministic=False),
    _deformable("discrete", 50, 16, sampling="discrete"),
    Trial(
        "fused_deformable_attention",
        "boxes",
        _fused_deformable,
        ((100, 64), (715, 2, 32), (100, 1, 4), (64, 56), (64, 28), (64, 48), (48,)),
    ),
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
    _neighbors("whole ratio", (80, 80), (10, 10), 600, kernel_size=9),
    _neighbors("uneven, zeros", (25, 31), (10, 9), 70, kernel_size=5, border="zero"),
    _neighbors("whole ratio", (48, 80), (3, 10), kernel_size=3, border="zero"),
    _neighbors("uneven", (25, 31), (10, 9), kernel_size=9),
    _trial(ops.patch_embed, "planar", (3, 60, 70), (7, 7, 3, 96), (96,), planar=True),
    _trial(ops.patch_expand, "with a skip", (9, 11, 64), (18, 22, 40), (64, 160), (160,)),
    _trial(ops.patch_merge, "ragged", (2, 18, 22, 21), (84, 50), (50,)),
    _trial(ops.rope, "with a tail", (2, 150, 64), (64, 64), (64, 64), rotated=128),
    _rope2d("heads of 64", (20, 30, 256), 16, heads=4),
    _rope2d("planar, ragged", (2, 36, 9, 21), 3, heads=3, planar=True),
    _trial(ops.softmax, "short rows", (900, 7)),
    _trial(ops.softmax, "long rows", (5, 4096)),
    Trial("to_fp8", "saturating", lambda x: ops.to_fp8(256 * x).astype(x.dtype), ((90, 77),), True),
    _trial(ops.token_embed, "one layer", (30, 33, 16), (16, 32), (32,)),
    _trial(ops.upsample_add, "wide", (10, 12, 256), (5, 6, 256)),
    _trial(ops.window_attention, "7x7", (2, 16, 20, 3, 3, 32), window=7),
    Trial("window_attention", "pooled", _pooled_windows, ((16, 30, 3, 2, 96), (3, 2, 96))),
    _window("swin", (2, 16, 20, 96), 7, 3),
    _window("l2", (96, 104, 32), 8, 2, "static"),  # Enough windows for the normal schedule.
    _window("l2", (12, 20, 64), 8, 2, "encoder"),
    _window("l2", (12, 12, 128), 8, 4, "decoder"),
    _window("fp8", (20, 24, 32), 4, 2, "encoder"),
    _window("fp8", (20, 24, 96), 4, 4, "decoder"),
    _trial(ops.window_partition, "padded", (2, 15, 20, 96), window=7),
    _trial(ops.window_unpartition, "padded", (2, 9, 7, 7, 96), size=(15, 20)),
]
# A GPU has no kernel for these.
CPU_TRIALS = [Trial("linear", "int8", _int8_linear, ((50, 101), (101, 70)))]
