"""Samples of `window_block` and of its stages."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._core.samples import (
    BENCHMARK,
    CONFORMANCE,
    FIRST,
    HEAVY,
    VERIFY,
    Sample,
    Tag,
    batch,
    normal,
    sample,
    weight,
)

OFFSETS = np.array([[1, -2], [0, 0], [13, 2]], "i4")
_OF_THE_CALL = ("offset", "coarse", "branch_scales", "round_output", "implementation")


def layer(ops: Any, x: Any, **arguments: Any) -> Any:
    """Packs the weights among `arguments`, and runs the layer."""
    call = {name: arguments.pop(name) for name in _OF_THE_CALL if name in arguments}
    return ops.window_block(x, ops.pack_window_weights(**arguments), **call)


def joined(result: Any, xp: Any = jnp) -> Any:
    """An encoder layer's two maps as one array."""
    if not isinstance(result, tuple):
        return result
    return xp.concatenate([y.reshape(*y.shape[:-3], -1) for y in result], -1)


def dense(inputs: int, outputs: int, bias: bool = True, gain: float = 1.0) -> tuple:
    return weight(inputs, outputs, gain=gain), normal(outputs) if bias else None


def block(
    label: str,
    kind: str,
    x: tuple,
    window: int,
    heads: int,
    d: int,
    parts: int = 3,
    bias: bool = True,
    table: bool = True,
    **more: Any,
) -> Sample:
    """`embed`, `low`, `merge`, `pool` and `hidden` are widths. The rest are passed on."""
    embed, low, merge, pool = (more.pop(name, None) for name in ("embed", "low", "merge", "pool"))
    c = embed[-1] if embed else x[-1]
    o, is_l2 = pool or c, kind in ("l2", "fp8")
    hidden, t = more.pop("hidden", 2 * o), window**2

    def norm(width: int, gain: float) -> tuple:
        return normal(width, scale=gain / 4, mean=gain), normal(width, scale=0.2) if bias else None

    arguments: dict[str, Any] = {"x": normal(*x), "kind": kind, "window": window, "heads": heads}
    if low:
        arguments["coarse"] = normal(*x[:-3], x[-3] // 2, x[-2] // 2, low)
        arguments["expand"] = dense(low, 4 * c, bias)
    arguments |= {
        "norm1": norm(c, c**0.5 if is_l2 else 1),
        "qkv": dense(c, parts * heads * d, bias and not is_l2, 0.5 if is_l2 else 1),
        "projection": dense(heads * d, o, bias),
        "norm2": norm(o, o**0.5 if kind == "fp8" else 1),
        "up": dense(o, hidden, bias),
        "down": dense(hidden, o, bias),
    }
    if table and kind != "hiera":
        arguments["table"] = normal(heads, t, t, scale=1 / window if parts == 1 else 1)
    if embed:
        arguments["embed"] = tuple(map(dense, (x[-1], *embed), embed))
    if merge:
        arguments["merge"] = dense(4 * c, merge)
    arguments |= more | ({"shortcut": dense(c, o)} if pool else {})
    return Sample("window_block", label, arguments, function=lambda *a, **k: joined(layer(*a, **k)))


def stage(op: str, label: str, x: tuple, matrix: tuple, **more: Any) -> Sample:
    skip = {"skip": more.pop("skip")} if "skip" in more else {}
    arrays = {"x": batch(*x), **skip, "weight": weight(*matrix), "bias": normal(matrix[1])}
    return sample(op, label, macs=prod(x) * matrix[1], **arrays | more)


def _merge(label: str, x: tuple, outputs: int, **more: Any) -> Sample:
    return stage("patch_merge", label, x, (4 * x[-1], outputs), **more)


def _expand(label: str, x: tuple, c: int, **more: Any) -> Sample:
    skip = batch(*x[:-3], 2 * x[-3], 2 * x[-2], c)
    return stage("patch_expand", label, x, (x[-1], 4 * c), **{"skip": skip} | more)


def _embed(label: str, x: tuple, outputs: int, **more: Any) -> Sample:
    return stage("token_embed", label, x, (x[-1], outputs), **more)


def _timed(kind: str, side: int, c: int, window: int, heads: int, parts: int = 3) -> Sample:
    label, x = f"{kind}, {side}x{side}x{c}", (8, side, side, c)
    return block(label, kind, x, window, heads, 32, parts, hidden=4 * c)


_MOVED: dict[str, Any] = {"offset": np.array([1, 3], "i4")}
WINDOW_BLOCK = {
    FIRST: [
        block("decoder", "l2", (8, 2, 4, 5), 2, 2, 3, low=3, bias=False, branch_scales=normal(8, 2))
    ],
    CONFORMANCE: [
        block("swin-shifted", "swin", (2, 9, 10, 21), 7, 3, 7, offset=(3, 3)),
        block("empty", "swin", (2, 0, 4, 6), 3, 2, 3, table=False),
    ],
    HEAVY: [
        block("swin-traced", "swin", (3, 5, 9, 40), 4, 1, 40, offset=OFFSETS, hidden=200),
        block("hiera", "hiera", (9, 17, 96), 8, 1, 96, branch_scales=normal(2, mean=1)),
        block("hiera-pooled", "hiera", (2, 6, 10, 20), 4, 2, 18, pool=36),
        block("l2-encoder", "l2", (10, 12, 16), 8, 2, 32, 1, embed=(32,), merge=64, offset=(2, 2)),
        block("l2-decoder", "l2", (3, 8, 10, 64), 8, 2, 32, low=96, offset=OFFSETS),
        block("l2-within-a-window", "l2", (1, 3, 128), 8, 4, 32, offset=(7, 5)),
    ],
    VERIFY: [
        block("swin, 96", "swin", (2, 16, 20, 96), 7, 3, 32, **_MOVED),
        # It has enough windows for a GPU's normal schedule.
        block("l2, static, 32", "l2", (96, 104, 32), 8, 2, 32, 1, **_MOVED),
        block("l2, encoder, 64", "l2", (12, 20, 64), 8, 2, 32, embed=(64, 64), merge=64, **_MOVED),
        block("l2, decoder, 128", "l2", (12, 12, 128), 8, 4, 32, low=96, **_MOVED),
    ],
    VERIFY | Tag.FP8: [
        block(
            "fp8, encoder, 32", "fp8", (20, 24, 32), 4, 2, 32, 2, embed=(32, 32), merge=64, **_MOVED
        ),
        block("fp8, decoder, 96", "fp8", (20, 24, 96), 4, 4, 32, 2, low=96, **_MOVED),
    ],
    Tag.GPU_TABLE: [
        *(_timed("swin", side, c, 7, c // 32) for side, c in ((224, 32), (112, 64), (56, 96))),
        _timed("swin", 56, 128, 7, 4),
        _timed("l2", 128, 64, 8, 2),
        _timed("fp8", 128, 64, 4, 2, parts=2),
    ],
}
PATCH_MERGE = {
    FIRST: [_merge("small", (8, 4, 6, 3), 5)],
    CONFORMANCE: [_merge("wide", (10, 18, 40), 70, bias=None)],
    VERIFY: [_merge("ragged", (2, 18, 22, 21), 50)],
    BENCHMARK: [_merge("256x256x32 to 64", (256, 256, 32), 64, bias=None)],
}
PATCH_EXPAND = {
    FIRST: [_expand("skip", (8, 2, 3, 5), 3)],
    CONFORMANCE: [_expand("bare", (5, 9, 70), 40, skip=None)],
    VERIFY: [_expand("with a skip", (9, 11, 64), 40)],
    BENCHMARK: [
        _expand("128x128x64 to 32", (128, 128, 64), 32, bias=None),
        _expand("32x32x512 to 256", (32, 32, 512), 256, bias=None),
    ],
}
TOKEN_EMBED = {
    FIRST: [_embed("one", (8, 3, 5, 4), 6)],
    CONFORMANCE: [
        _embed("two", (9, 10, 33), 70, second=dense(70, 20)),
        _embed("no-items", (0, 3, 5, 4), 6),
    ],
    VERIFY: [_embed("one layer", (30, 33, 16), 32)],
    BENCHMARK: [_embed("512x512x16 to 32", (512, 512, 16), 32, bias=None)],
}
