"""Samples of `linear` and `mlp`."""

from dataclasses import replace
from math import prod
from typing import Any

import jax

from jaxops._core.samples import (
    BENCHMARK,
    CONFORMANCE,
    FIRST,
    GRADIENTS,
    HEAVY,
    VERIFY,
    Same,
    Sample,
    Tag,
    batch,
    normal,
    sample,
    weight,
)

FUSED = ("bias", "norm", "residual")


def _norm(width: int) -> tuple:
    return normal(width), normal(width)


def linear(label: str, rows: tuple, k: int, n: int, *fused: str, **options: Any) -> Sample:
    arrays = {"bias": normal(n), "norm": _norm(k), "residual": batch(*rows, n)}
    options = {name: arrays[name] for name in fused} | options
    x, macs = batch(*rows, k), prod(rows) * k * n
    return sample("linear", label, macs=macs, x=x, weight=weight(k, n), **options)


def mlp(
    label: str, rows: tuple, k: int, m: int, n: int, biased: bool = True, **more: Any
) -> Sample:
    first = {"weight1": weight(k, m), "bias1": normal(m) if biased else None}
    second = {"weight2": weight(m, n), "bias2": normal(n) if biased else None}
    macs = prod(rows) * m * (k + n)
    return sample("mlp", label, macs=macs, x=batch(*rows, k), **first, **second, **more)


def _pre_norm(rows: int, c: int, hidden: int) -> Sample:
    return mlp(f"{rows}x{c}", (rows,), c, hidden, c, norm=_norm(c), residual=Same("x"))


def _twenty_times(ops: Any, x: Any, weight: Any) -> Any:
    """Alone, so small a product would be timed as mostly the dispatch of its program."""
    for _ in range(20):
        x = ops.linear(x, weight)
    return x


def _ensemble(ops: Any, x: Any, weight: Any) -> Any:
    return jax.vmap(ops.linear, (None, 0))(x, weight)


_CHAIN = linear("8x256x256, 20 in a row", (8,), 256, 256)
_MAPPED = sample("linear", "mapped weights", x=normal(40, 64), weight=normal(3, 64, 48))
# Every row and column reaches its bounds, so these are whole codes and no rounding can differ.
_CODES = {
    "x": normal(50, 101, step=1 / 128, bounds=(-1, 127 / 128)),
    "weight": normal(101, 70, step=1 / 128, bounds=(-127 / 128, 127 / 128)),
}
LINEAR = {
    FIRST: [linear("fused", (8, 3), 5, 7, *FUSED, activation="gelu")],
    CONFORMANCE: [
        linear("bare", (65,), 32, 48),
        linear("vector", (), 1, 1, "bias"),
        linear("chunks", (3, 1100), 17, 19, "bias", activation="relu"),
        linear("shared-residual", (5, 7), 16, 16, residual=normal(7, 16)),
        linear("tanh", (9,), 20, 33, norm=(normal(20), None), activation="gelu_tanh"),
        linear("no-rows", (0,), 5, 7, *FUSED),
        linear("no-inputs", (3,), 0, 7, *FUSED, activation="gelu"),
        linear("no-outputs", (3,), 5, 0, *FUSED),
    ],
    HEAVY: [
        linear("blocks", (397,), 401, 531, *FUSED, activation="silu", eps=1e-3),
        linear("few-rows", (2,), 800, 1300, "bias", "residual"),
        linear("unpacked", (7,), 803, 4192, "bias", activation="gelu"),
        linear("short-last-task", (110,), 790, 96, "residual"),
    ],
    VERIFY: [
        linear("fused", (1100,), 96, 136, *FUSED, activation="gelu"),
        linear("ragged", (130,), 211, 77),
        replace(_MAPPED, function=_ensemble),
        sample("linear", "int8", **_CODES, int8=True),
    ],
    BENCHMARK | GRADIENTS: [linear("4096x384x1536", (4096,), 384, 1536)],
    BENCHMARK: [linear("65536x96x288, norm", (65536,), 96, 288, "bias", "norm")],
    Tag.CPU_TABLE: [
        replace(_CHAIN, macs=20 * _CHAIN.macs, function=_twenty_times),
        linear("8x2048x2048", (8,), 2048, 2048),
        linear("1x4096x4096", (1,), 4096, 4096),
        linear("65536x32x4", (65536,), 32, 4),
    ],
    Tag.GPU_TABLE: [
        linear("16384x192x192", (16384,), 192, 192),
        linear("4096x384x1152, norm", (4096,), 384, 1152, "bias", "norm"),
        linear("65536x96x384, norm, GELU", (65536,), 96, 384, "bias", "norm", activation="gelu"),
    ],
}
MLP = {
    FIRST: [mlp("fused", (8, 3), 5, 11, 7, norm=_norm(5), residual=normal(8, 3, 7))],
    CONFORMANCE: [
        mlp("tanh", (9,), 20, 40, 12, activation="gelu_tanh"),
        mlp("bare", (154,), 32, 128, 32, biased=False, activation=None),
        mlp("vector", (), 1, 1, 1),
        mlp("no-rows", (0,), 4, 5, 6),
        mlp("no-hidden", (3,), 4, 0, 6),
    ],
    HEAVY: [
        mlp("blocks", (203,), 390, 790, 530, activation="relu"),
        mlp("hiera", (150,), 96, 200, 96, norm=_norm(96), activation="silu"),
        mlp("narrowing", (70,), 187, 50, 24, norm=_norm(187)),
        mlp("unpacked", (5,), 48, 800, 64),
    ],
    VERIFY: [_pre_norm(300, *sizes) for sizes in ((45, 100), (96, 384), (192, 200), (256, 144))],
    BENCHMARK: [_pre_norm(65536, 96, 384)],
    BENCHMARK | GRADIENTS: [_pre_norm(4096, 384, 1536)],
    Tag.CPU_TABLE: [_pre_norm(8, 512, 2048)],
    Tag.GPU_TABLE: [_pre_norm(65536, 64, 256), _pre_norm(16384, 192, 768)],
}
