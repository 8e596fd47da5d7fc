"""Samples of `adaptive_avg_pool`."""

from typing import Any

from jaxops._core.samples import (
    BENCHMARK,
    CONFORMANCE,
    FIRST,
    VERIFY,
    Sample,
    Tag,
    batch,
    sample,
)


def _pool(label: str, x: tuple, size: Any, **options: Any) -> Sample:
    return sample("adaptive_avg_pool", label, x=batch(*x), size=size, **options)


POOL = {
    FIRST: [_pool("overlapping", (8, 5, 7, 3), (3, 2))],
    CONFORMANCE: [
        _pool("whole", (2, 8, 300, 128), (4, 150)),
        _pool("planar", (2, 37, 9, 40), (13, 7), planar=True),
        _pool("global", (600, 3, 5), 1),
        _pool("nothing", (2, 0, 4, 3), (0, 2)),
    ],
    VERIFY: [
        _pool("overlapping", (2, 37, 50, 64), (8, 16)),
        _pool("planar", (21, 32, 48), (8, 12), planar=True),
    ],
    BENCHMARK: [_pool("256x256x256 to 16", (1, 256, 256, 256), 16)],
    Tag.CPU_TABLE: [_pool("256x256x256 to 37, planar", (1, 256, 256, 256), 37, planar=True)],
}
