"""Samples of `layer_norm` and `softmax`."""

from typing import Any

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
    normal,
    sample,
)


def _norm(label: str, *shape: int, **options: Any) -> Sample:
    weights = {"scale": normal(shape[-1]), "bias": normal(shape[-1])}
    return sample("layer_norm", label, x=batch(*shape), **weights, **options)


def _softmax(label: str, *shape: int, scale: float = 1) -> Sample:
    return sample("softmax", label, x=batch(*shape, scale=scale))


LAYER_NORM = {
    FIRST: [_norm("gelu", 8, 3, 7, gelu=True)],
    CONFORMANCE: [
        _norm("wide", 65, 1152, eps=1e-5),
        _norm("ragged", 45, 37, gelu=True),
        _norm("wide-ragged", 5, 77, gelu=True),
        _norm("long", 2, 20001),
        _norm("one", 1),
        _norm("no-rows", 0, 5),
        _norm("no-width", 3, 0),
    ],
    HEAVY: [_norm("narrow", 9001, 4, gelu=True)],
    VERIFY: [_norm("96 channels", 500, 96, gelu=True), _norm("long rows", 3, 20001)],
    BENCHMARK | GRADIENTS: [_norm("65536x96", 65536, 96)],
    BENCHMARK: [_norm("4096x256", 4096, 256)],
    Tag.CPU_TABLE: [_norm("262144x4, GELU", 262144, 4, gelu=True)],
    Tag.GPU_TABLE: [_norm("256x4096", 256, 4096)],
}
SOFTMAX = {
    FIRST: [_softmax("odd", 8, 3, 7)],
    CONFORMANCE: [
        _softmax("long", 3, 28736, scale=4),
        _softmax("narrow", 9001, 3),
        _softmax("ragged", 45, 37),
        _softmax("one", 1),
        _softmax("no-rows", 0, 5),
        _softmax("no-width", 3, 0),
    ],
    VERIFY: [_softmax("short rows", 900, 7), _softmax("long rows", 5, 4096)],
    BENCHMARK: [_softmax("4096x4096", 4096, 4096)],
    Tag.CPU_TABLE: [_softmax("32768x8", 32768, 8)],
    Tag.GPU_TABLE: [_softmax("4096x256", 4096, 256)],
}
