"""Samples of the three kinds of neighbourhood attention."""

from math import prod
from typing import Any

from jaxops._core.samples import (
    CONFORMANCE,
    FIRST,
    GRADIENTS,
    HEAVY,
    VERIFY,
    Sample,
    Tag,
    normal,
    sample,
)

# Multiples of 2^-7 lie between the same pixels however a device rounds.
_EXACT = {"scale": 0.25, "step": 2**-7, "dtype": "float32"}
_NAF = 4, 64, 256


def neighborhood(
    label: str,
    fine: Any,
    coarse: Any,
    widths: tuple,
    kernel_size: int,
    border: str = "shift",
    points: int | None = None,
    items: tuple = (),
    **spread: Any,
) -> Sample:
    """`widths` are the heads, and those of keys and of values. `spread` is that of the points."""
    heads, d, e = widths
    arguments: dict[str, Any] = {
        "q": normal(*items, *fine, heads, d),
        "k": normal(*items, *coarse, heads, d),
        "v": normal(*items, *coarse, heads, e),
        "kernel_size": kernel_size,
        "border": border,
    }
    if points is None:
        return sample("neighborhood_upsample", label, **arguments)
    uv = normal(*items, points, 2, mean=0.5, **{"scale": 0.35} | spread)
    return sample("neighborhood_sample", label, **arguments, uv=uv)


UPSAMPLE = {
    FIRST: [neighborhood("small", (6, 7), (3, 4), (2, 3, 5), 3, items=(8,))],
    CONFORMANCE: [
        neighborhood("uneven", (25, 20), (10, 9), (2, 12, 7), 9),
        neighborhood("no-width", (3, 2), (1, 1), (2, 0, 3), 1, items=(2,)),
    ],
    HEAVY: [
        neighborhood("cells", (24, 32), (4, 2), (1, 64, 136), 3, "zero"),
        neighborhood("equal-sizes", (17, 9), (17, 9), (1, 72, 8), 15, "zero"),
        neighborhood("ties", (37, 41), (12, 2), (1, 4, 4), 3, "zero"),
    ],
    VERIFY: [
        neighborhood("whole ratio", (48, 80), (3, 10), (2, 64, 136), 3, "zero"),
        neighborhood("uneven", (25, 31), (10, 9), (2, 64, 136), 9),
    ],
    Tag.GPU_TABLE | GRADIENTS: [neighborhood("256x256 from 32x32", (256, 256), (32, 32), _NAF, 9)],
}
SAMPLE = {
    FIRST: [neighborhood("small", (6, 7), (3, 4), (2, 3, 5), 3, "zero", 5, items=(8,))],
    CONFORMANCE: [
        neighborhood("uneven", (25, 20), (10, 11), (1, 7, 5), 9, "zero", 70, items=(2,)),
        neighborhood("no-points", (4, 4), (2, 2), (2, 3, 5), 1, points=0),
    ],
    HEAVY: [neighborhood("cells", (36, 20), (6, 5), (2, 32, 72), 5, points=150)],
    VERIFY: [
        neighborhood(
            "whole ratio", (80, 80), (10, 10), (2, 64, 136), 9, "shift", 600, (), **_EXACT
        ),
        neighborhood("uneven, zeros", (25, 31), (10, 9), (2, 64, 136), 5, "zero", 70, (), **_EXACT),
    ],
    Tag.GPU_TABLE | GRADIENTS: [
        neighborhood("30,000 points", (512, 512), (64, 64), _NAF, 9, points=30_000)
    ],
}


def within(
    label: str, items: tuple, size: tuple, widths: tuple, kernel_size: tuple, **more: Any
) -> Sample:
    """`widths` are as in `neighborhood`. `bias=True` gives it one."""
    heads, d, e = widths
    arrays = {name: normal(*items, *size, heads, n) for name, n in {"q": d, "k": d, "v": e}.items()}
    if more.get("bias"):
        more["bias"] = normal(heads, *(2 * side - 1 for side in kernel_size))
    macs = prod((*items, *size, *kernel_size)) * heads * (d + e)
    return sample(
        "neighborhood_attention", label, macs=macs, **arrays, kernel_size=kernel_size, **more
    )


_ALL_KINDS: dict[str, Any] = {
    "dilation": (1, 2, 1),
    "stride": (2, 1, 3),
    "is_causal": (True, False, False),
}
ATTENTION = {
    FIRST: [within("small", (8,), (4, 6), (2, 3, 5), (3, 2), dilation=(1, 2), bias=True)],
    CONFORMANCE: [
        within("line", (2,), (97,), (1, 8, 4), (20,), dilation=3, is_causal=True, scale=-0.4),
        within("volume", (), (5, 7, 6), (2, 4, 9), (3, 2, 4), bias=True, **_ALL_KINDS),
        within("no-items", (0,), (3, 3), (1, 2, 2), (3, 3)),
    ],
    HEAVY: [
        within(
            "tiles", (), (33, 19), (1, 40, 136), (7, 6), dilation=(2, 1), stride=(1, 4), bias=True
        )
    ],
    VERIFY: [
        within("7x7, dilated", (2,), (19, 22), (2, 32, 32), (7, 7), dilation=2, bias=True),
        within("volume", (), (6, 9, 10), (1, 16, 16), (3, 4, 5), **_ALL_KINDS),
    ],
    Tag.GPU_TABLE | GRADIENTS: [
        within("8x56x56, 7x7", (8,), (56, 56), (2, 32, 32), (7, 7)),
        within(
            "8x56x56, dilated, bias", (8,), (56, 56), (2, 32, 32), (7, 7), dilation=4, bias=True
        ),
    ],
}
