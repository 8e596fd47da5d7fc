"""Samples of `attention`, `window_attention` and `memory_attention`."""

from math import prod
from typing import Any

import numpy as np

from jaxops._core.samples import (
    BENCHMARK,
    CONFORMANCE,
    FIRST,
    GRADIENTS,
    HEAVY,
    VERIFY,
    Sample,
    Tag,
    batch,
    flags,
    normal,
    sample,
    weight,
)


def attention(
    label: str, items: tuple, q: int, k: int, h: int, d: int, dv: int, **more: Any
) -> Sample:
    shapes = {"q": (q, h, d), "k": (k, h, d), "v": (k, h, dv)}
    arrays = {name: batch(*items, *shape) for name, shape in shapes.items()}
    return sample("attention", label, macs=prod(items) * q * k * h * (d + dv), **arrays | more)


def windows(label: str, size: tuple, h: int, d: int, **more: Any) -> Sample:
    return sample("window_attention", label, qkv=batch(*size, 3, h, d), **more)


def _memory(
    label: str, items: tuple, q: int, size: tuple, extra: int, widths: tuple, **more: Any
) -> Sample:
    """`size` is (maps, rows, columns), and `widths` are of the source, a query and a value."""
    (maps, h, w), (m, d, dv), k = size, widths, prod(size) + extra
    arguments = {
        "q": batch(*items, q, d),
        "source": batch(*items, k, m),
        "v": batch(*items, k, dv),
        "weight": weight(m, d),
        "bias": normal(d),
        "row_angles": normal(h, d // 4, scale=2),
        "column_angles": normal(w, d // 4, scale=2),
        "maps": maps,
        "macs": prod(items) * k * (m * d + q * (d + dv)),
    }
    return sample("memory_attention", label, **arguments | more)


def _timed(q: int, k: int, h: int, d: int, suffix: str = "", **more: Any) -> Sample:
    return attention(f"{q}x{k}, {h} heads of {d}{suffix}", (1,), q, k, h, d, d, **more)


_MASKS = {"bias": normal(3, 4, 5), "mask": flags(8, 1, 4, 5), "key_valid": flags(8, 5)}
_RUN_LEFT_OUT = abs(np.arange(170) - 95) > 45
_FULL_MEMORY = np.arange(28736) < 28700
ATTENTION = {
    FIRST: [attention("masked", (8,), 4, 5, 3, 7, 2, **_MASKS)],
    CONFORMANCE: [
        attention("query-mask", (2,), 9, 11, 2, 4, 4, mask=flags(9, 1)),
        attention("sharp", (), 50, 300, 2, 16, 16, scale=2.0),
        attention("one", (), 1, 2, 1, 1, 1),
        attention("no-items", (0,), 3, 4, 2, 5, 6),
        attention("no-queries", (2,), 0, 4, 2, 5, 6),
        attention("no-keys", (2,), 3, 0, 2, 5, 6),
        attention("no-width", (2,), 3, 4, 2, 0, 6),
    ],
    HEAVY: [
        attention("tiles", (), 530, 410, 2, 32, 80, scale=0.3),
        attention("causal", (2,), 261, 230, 1, 16, 16, is_causal=True),
        attention("causal-wide", (), 70, 400, 2, 9, 5, is_causal=True, bias=normal(400)),
        attention("sparse", (3,), 19, 800, 1, 64, 8, key_valid=flags(3, 800, rate=0.002)),
        attention("tiled-mask", (), 67, 401, 2, 8, 8, bias=normal(2, 67, 401), mask=flags(67, 401)),
        attention("heads-of-128", (), 70, 90, 2, 128, 120),
        attention("memory", (), 16, 200, 1, 256, 64, key_valid=flags(200)),
        attention("heads-of-256", (), 40, 70, 1, 256, 200, bias=normal(70)),
        attention("many-keys", (), 21, 1100, 1, 8, 8, bias=normal(21, 1100)),
        attention("items", (65,), 2, 3, 3, 7, 7),
        attention("unmasked-steps", (), 140, 200, 1, 96, 88, key_valid=flags(200)),
        attention("causal-splits", (), 600, 600, 1, 8, 8, is_causal=True),
    ],
    VERIFY: [
        attention(
            "masks, ragged",
            (),
            70,
            170,
            3,
            7,
            5,
            bias=normal(3, 70, 170),
            mask=flags(70, 170),
            key_valid=_RUN_LEFT_OUT,
        ),
        attention("heads of 64, causal", (2,), 150, 200, 2, 64, 64, is_causal=True),
        attention("heads of 96", (2,), 150, 200, 2, 96, 96),
        attention("heads of 128", (2,), 150, 200, 2, 128, 128),
        attention("heads of 256", (2,), 150, 200, 2, 256, 200),
        attention("split keys, narrow", (), 40, 600, 1, 256, 64, key_valid=flags(600)),
        attention("narrow values", (), 70, 130, 1, 128, 40, key_valid=flags(130)),
    ],
    BENCHMARK | GRADIENTS: [_timed(4096, 4096, 4, 96)],
    BENCHMARK: [_timed(8, 4096, 8, 16)],
    Tag.CPU_TABLE: [
        _timed(4096, 8, 8, 16),
        attention("64 of 49x49, bias", (64,), 49, 49, 3, 32, 32, bias=normal(1, 3, 49, 49)),
    ],
    Tag.GPU_TABLE | GRADIENTS: [
        attention("SAM 2's memory", (1,), 4096, 28736, 1, 256, 64, key_valid=_FULL_MEMORY),
        _timed(4096, 4096, 8, 64, ", causal", is_causal=True),
        _timed(4096, 4096, 8, 32),
        _timed(4096, 4096, 4, 128),
        _timed(4096, 4096, 1, 256),
        attention("512 of 49x49, bias", (512,), 49, 49, 3, 32, 32, bias=normal(1, 3, 49, 49)),
    ],
}
WINDOW_ATTENTION = {
    FIRST: [windows("pooled", (8, 6, 2), 2, 3, window=4, pad=normal(3, 2, 3), pool_queries=True)],
    CONFORMANCE: [
        windows("padded", (2, 9, 10), 3, 7, window=7, pad=normal(3, 3, 7), scale=0.5),
        windows("hiera", (16, 30), 2, 96, window=14, pad=normal(3, 2, 96), pool_queries=True),
        windows("zero-pad", (5, 7), 1, 16, window=(2, 3)),
        windows("global", (23, 25), 1, 24, window=(23, 25)),
        windows("pad-starts-a-tile", (24, 40), 1, 8, window=41, pad=normal(3, 1, 8)),
        windows("no-rows", (0, 4), 2, 4, window=2),
    ],
    VERIFY: [
        windows("7x7", (2, 16, 20), 3, 32, window=7),
        windows("pooled", (16, 30), 2, 96, window=14, pad=normal(3, 2, 96), pool_queries=True),
    ],
    BENCHMARK: [
        windows("64x64, 14", (1, 64, 64), 4, 96, window=14, macs=2 * 848**2 * 384),
        windows(
            "256x256, 8, pooled",
            (1, 256, 256),
            2,
            96,
            window=8,
            pool_queries=True,
            macs=128**3 * 192,
        ),
    ],
    Tag.GPU_TABLE: [
        windows("256x256, 8", (1, 256, 256), 1, 96, window=8, macs=2 * 256**2 * 64 * 96),
        windows("128x128, 4", (1, 128, 128), 2, 96, window=4, macs=2 * 128**2 * 16 * 192),
    ],
}
MEMORY_ATTENTION = {
    FIRST: [_memory("masked", (8,), 3, (2, 2, 3), 2, (3, 12, 5), key_valid=flags(8, 14))],
    CONFORMANCE: [
        _memory("no-maps", (2,), 5, (0, 3, 2), 9, (16, 4, 16), bias=None, scale=0.8),
        _memory("no-keys", (2,), 3, (0, 1, 1), 0, (2, 4, 3)),
        _memory("no-queries", (), 0, (1, 2, 2), 1, (2, 4, 3)),
    ],
    HEAVY: [_memory("tiles", (), 70, (7, 3, 11), 20, (17, 40, 9))],
    VERIFY: [_memory("masked", (2,), 70, (7, 3, 11), 20, (16, 64, 16), key_valid=flags(2, 251))],
    Tag.CPU_TABLE: [_memory("1024 to 7 maps of 32x32", (1,), 1024, (7, 32, 32), 64, (64, 256, 64))],
}
