"""Samples of `rope` and `rope2d`."""

from typing import Any

from jaxops._core.samples import (
    BENCHMARK,
    CONFORMANCE,
    FIRST,
    VERIFY,
    Sample,
    Tag,
    batch,
    normal,
    sample,
)


def _rope(label: str, x: tuple, period: int, **options: Any) -> Sample:
    tables = {name: normal(period, x[-1]) for name in ("cos", "sin")}
    return sample("rope", label, x=batch(*x), **tables, **options)


def _axial(label: str, x: tuple, count: int, heads: int, **options: Any) -> Sample:
    periods = normal(count, scale=0.2, mean=2)
    return sample("rope2d", label, x=batch(*x), periods=periods, heads=heads, **options)


ROPE = {
    FIRST: [_rope("tail", (8, 7, 6), 3, rotated=5)],
    CONFORMANCE: [
        _rope("wide", (2, 150, 256), 64),
        _rope("clamped", (3, 2), 9, rotated=10**12),
        _rope("none", (3, 18), 1, rotated=0),
        _rope("empty", (0, 4), 2),
    ],
    VERIFY: [_rope("with a tail", (2, 150, 64), 64, rotated=128)],
    Tag.CPU_TABLE: [_rope("28736x256", (1, 28736, 256), 4096, rotated=28672)],
    Tag.GPU_TABLE: [_rope("4096x256", (1, 4096, 256), 4096)],
}
ROPE2D = {
    FIRST: [_axial("small", (8, 3, 5, 24), 3, 2)],
    CONFORMANCE: [
        _axial("whole-vectors", (2, 9, 31, 128), 16, 2),
        _axial("planar", (2, 60, 17, 19), 5, 3, planar=True),
        _axial("planar-wide", (64, 3, 5), 16, 1, planar=True),
        _axial("empty", (3, 0, 4), 1, 1),
    ],
    VERIFY: [
        _axial("heads of 64", (20, 30, 256), 16, 4),
        _axial("planar, ragged", (2, 36, 9, 21), 3, 3, planar=True),
    ],
    BENCHMARK: [_axial("256x256x256", (1, 256, 256, 256), 16, 4)],
}
