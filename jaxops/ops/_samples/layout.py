"""Samples of the ops that move or add tokens."""

from typing import Any

from jaxops._core.samples import (
    BENCHMARK,
    CONFORMANCE,
    FIRST,
    VERIFY,
    Sample,
    batch,
    sample,
)


def _add(label: str, *shape: int) -> Sample:
    return sample("add", label, a=batch(*shape), b=batch(*shape))


def _partition(label: str, x: tuple, window: int) -> Sample:
    return sample("window_partition", label, x=batch(*x), window=window)


def _unpartition(label: str, windows: tuple, size: tuple) -> Sample:
    return sample("window_unpartition", label, windows=batch(*windows), size=size)


def _pool(label: str, *x: int, **options: Any) -> Sample:
    return sample("max_pool2", label, x=batch(*x), **options)


def _upsample(label: str, items: tuple, h: int, w: int, c: int) -> Sample:
    maps = {"lateral": batch(*items, h, w, c), "coarse": batch(*items, h // 2, w // 2, c)}
    return sample("upsample_add", label, **maps)


ADD = {
    FIRST: [_add("odd", 8, 3, 7)],
    CONFORMANCE: [_add("long", 70001), _add("scalar"), _add("empty", 0, 3)],
    VERIFY: [_add("ragged", 700, 33)],
    BENCHMARK: [_add("65536x96", 65536, 96)],
}
WINDOW_PARTITION = {
    FIRST: [_partition("padded", (8, 4, 5, 3), 3)],
    CONFORMANCE: [
        _partition("hiera", (32, 30, 96), 7),
        _partition("oversized", (1, 1, 1), 4),
        _partition("empty", (2, 0, 5, 3), 3),
    ],
    VERIFY: [_partition("padded", (2, 15, 20, 96), 7)],
    BENCHMARK: [
        _partition("64x64x384, 14", (1, 64, 64, 384), 14),
        _partition("256x256x96, 8", (1, 256, 256, 96), 8),
    ],
}
WINDOW_UNPARTITION = {
    FIRST: [_unpartition("padded", (8, 4, 3, 3, 2), (4, 5))],
    CONFORMANCE: [
        _unpartition("hiera", (25, 7, 7, 96), (32, 30)),
        _unpartition("empty", (0, 3, 3, 2), (0, 5)),
    ],
    VERIFY: [_unpartition("padded", (2, 9, 7, 7, 96), (15, 20))],
    BENCHMARK: [_unpartition("64x64x384, 14", (1, 25, 14, 14, 384), (64, 64))],
}
MAX_POOL2 = {
    FIRST: [_pool("packed", 8, 4, 6, 9, channels=(2, 5))],
    CONFORMANCE: [_pool("wide", 3, 20, 34, 96), _pool("one", 2, 2, 1), _pool("empty", 0, 2, 2, 3)],
    VERIFY: [_pool("part", 2, 10, 14, 96, channels=(32, 64))],
    BENCHMARK: [_pool("256x256x192", 1, 256, 256, 192)],
}
UPSAMPLE_ADD = {
    FIRST: [_upsample("odd", (8,), 2, 6, 3)],
    CONFORMANCE: [_upsample("wide", (), 10, 12, 1100), _upsample("empty", (), 0, 4, 3)],
    VERIFY: [_upsample("wide", (), 10, 12, 256)],
    BENCHMARK: [_upsample("64x64x256", (1,), 64, 64, 256)],
}
