"""Samples of `deformable_attention` and `fused_deformable_attention`."""

from dataclasses import replace
from typing import Any

import numpy as np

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
    weight,
)

TWO, FOUR = ((2, 3), (1, 2)), ((13, 17), (7, 9), (4, 5), (2, 3))
_THREE = ((20, 27), (10, 14), (5, 7))
PYRAMID = ((100, 167), (50, 84), (25, 42), (13, 21))  # Of a picture of 800 x 1333.


def pixels(levels: tuple) -> int:
    return sum(h * w for h, w in levels)


def sampled(
    label: str, items: tuple, levels: tuple, q: int, h: int, d: int, points: Any, **options: Any
) -> Sample:
    """`points` is one count for all levels, or a tuple. Some points fall outside."""
    axes: tuple = (len(levels), points)
    if isinstance(points, tuple):
        options["points_per_level"], axes = points, (sum(points),)
    arrays = {
        "value": normal(*items, pixels(levels), h, d),
        "locations": normal(*items, q, h, *axes, 2, scale=0.35, mean=0.5),
        "weights": normal(*items, q, h, *axes),
    }
    return sample("deformable_attention", label, **arrays, level_shapes=levels, **options)


def fused(
    label: str,
    items: tuple,
    levels: tuple,
    q: int,
    c: int,
    h: int,
    d: int,
    points: Any,
    references: tuple,
    n: int | None = None,
    biased: bool = True,
    **options: Any,
) -> Sample:
    def layer(inputs: int, outputs: int) -> tuple:
        return weight(inputs, outputs), normal(outputs) if biased else None

    total = h * int(np.broadcast_to(points, len(levels)).sum())
    arrays = {
        "query": normal(*items, q, c),
        "value": normal(*items, pixels(levels), h, d),
        "reference_points": normal(*references, scale=0.2, mean=0.5),
        "offsets": layer(c, 2 * total),
        "logits": layer(c, total),
        "output": None if n is None else layer(h * d, n),
    }
    options |= {"level_shapes": levels, "points_per_level": points}
    return sample("fused_deformable_attention", label, **arrays | options)


def _exact(given: Sample) -> Sample:
    """A gradient jumps at each edge of a cell, so no device's rounding may move a point across one.

    Multiples of 2^-7 lie in the same cells everywhere.
    """
    locations = replace(given.arguments["locations"], scale=0.25, step=2**-7, dtype="float32")
    return replace(given, arguments={**given.arguments, "locations": locations})


def _timed(items: int, queries: int, suffix: str = "", **options: Any) -> Sample:
    label = f"{items} x {queries} queries{suffix}"
    timed = _exact(sampled(label, (items,), PYRAMID, queries, 8, 32, 4, **options))
    return replace(timed, macs=items * queries * 8 * 16 * 4 * 32)


def _timed_fused(items: int, queries: int) -> Sample:
    shape, label = (items, queries, 1, 2), f"{items} x {queries} queries"
    points = normal(*shape, scale=0.2, mean=0.5, dtype="float32")
    timed = fused(
        label, (items,), PYRAMID, queries, 256, 8, 32, 4, shape, 256, reference_points=points
    )
    return replace(timed, macs=items * queries * (256 * 640 + 8 * 16 * 4 * 32))


_DECODERS, _ENCODER = (4, 300), (1, pixels(PYRAMID))
DEFORMABLE = {
    FIRST: [sampled("uneven", (8,), ((3, 2), (1, 3)), 4, 3, 7, (2, 1))],
    CONFORMANCE: [
        sampled("decoder", (), FOUR, 9, 3, 32, 4),
        sampled("ragged", (3,), FOUR[:3], 5, 3, 77, (3, 6, 3)),
        sampled("wide", (), TWO, 20, 1, 280, (0, 19)),
        sampled("discrete", (2,), FOUR[1:], 30, 2, 16, (3, 6, 3), sampling="discrete"),
        sampled("one", (), ((1, 1),), 1, 1, 1, 1),
        sampled("no-items", (0,), TWO, 3, 2, 4, 2),
        sampled("no-queries", (2,), TWO, 0, 2, 4, 2),
        sampled("no-points", (2,), TWO, 3, 2, 4, 0),
        sampled("no-width", (2,), TWO, 3, 2, 0, 2),
    ],
    HEAVY: [
        sampled("encoder", (2,), FOUR, 310, 2, 32, 4),
        sampled("many-cells", (), ((260, 255),), 40, 1, 2, 3),
    ],
    VERIFY: [
        _exact(sampled("heads of 32", (2,), _THREE, 700, 2, 32, 4)),
        _exact(sampled("ragged, atomics", (2,), _THREE, 50, 2, 7, 4, deterministic=False)),
        _exact(sampled("discrete", (2,), _THREE, 50, 2, 16, 4, sampling="discrete")),
    ],
    Tag.GPU_TABLE | GRADIENTS: [
        _timed(*_DECODERS),
        _timed(*_DECODERS, ", atomics", deterministic=False),
        _timed(*_ENCODER),
        _timed(*_ENCODER, ", atomics", deterministic=False),
    ],
}
# With factors of few binary digits, the offsets are exact too.
_EXACT_FACTORS: dict[str, Any] = {
    "query": normal(100, 64, scale=1 / 4, step=1 / 4),
    "offsets": (normal(64, 56, scale=1 / 2, step=1 / 2), None),
    "reference_points": normal(100, 1, 4, scale=1 / 8, mean=0.5, step=1 / 8, dtype="float32"),
}
FUSED = {
    FIRST: [fused("points", (8,), ((3, 2), (1, 3)), 4, 5, 3, 3, (2, 1), (8, 4, 2, 2), n=6)],
    CONFORMANCE: [
        fused("encoder", (2,), FOUR, 150, 72, 2, 32, 4, (150, 4, 2), n=40),
        fused("boxes", (2,), FOUR[:3], 70, 32, 4, 8, (3, 6, 3), (2, 70, 1, 4), offset_scale=0.7),
        fused("discrete", (), TWO, 9, 7, 2, 5, 16, (9, 2, 4), biased=False, sampling="discrete"),
        fused("past-the-limit", (), TWO, 9, 8, 1, 8, 17, (9, 1, 2), n=8),
        fused("no-queries", (2,), TWO, 0, 4, 2, 4, 2, (0, 2, 2), n=3),
        fused("no-points", (2,), TWO, 3, 4, 2, 4, 0, (3, 2, 2), n=3),
        fused("no-width", (2,), TWO, 3, 4, 2, 0, 2, (3, 2, 2), n=3),
    ],
    VERIFY: [fused("boxes", (), _THREE, 100, 64, 2, 32, (2, 8, 4), (), 48, **_EXACT_FACTORS)],
    Tag.GPU_TABLE: [_timed_fused(*_DECODERS), _timed_fused(*_ENCODER)],
}
