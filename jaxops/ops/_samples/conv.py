"""Samples of `conv2d` and `patch_embed`."""

from math import prod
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
    weight,
)

REFLECT: dict[str, Any] = {"padding_mode": "reflect"}


def conv(label: str, x: tuple, kernel: tuple, **more: Any) -> Sample:
    arrays = {"x": batch(*x), "kernel": weight(*kernel), "bias": normal(kernel[3])}
    return sample("conv2d", label, **arrays | more)


def patches(label: str, pixels: tuple, kernel: tuple, **more: Any) -> Sample:
    arrays = {"pixels": batch(*pixels), "kernel": weight(*kernel), "bias": normal(kernel[3])}
    return sample("patch_embed", label, **arrays | more)


def normed(c: int, groups: int, **more: Any) -> dict[str, Any]:
    return {"norm": (normal(c), normal(c)), "norm_groups": groups, "pre_activation": "silu", **more}


def _timed(label: str, side: int, kernel: tuple, **options: Any) -> Sample:
    x = (1, side, side, kernel[2] * options.get("groups", 1))
    macs = (side // options.get("stride", 1)) ** 2 * prod(kernel)
    return conv(label, x, kernel, bias=None, macs=macs, **options)


CONV2D = {
    FIRST: [
        conv(
            "grouped",
            (8, 5, 6, 4),
            (3, 2, 2, 6),
            stride=(2, 1),
            padding=1,
            groups=2,
            **normed(4, 2),
        )
    ],
    CONFORMANCE: [
        conv(
            "reflected",
            (5, 6, 3),
            (3, 4, 3, 20),
            padding=((4, 1), (0, 5)),
            stride=(1, 2),
            **REFLECT,
        ),
        conv(
            "depthwise-normed",
            (6, 7, 9),
            (3, 3, 1, 9),
            padding=2,
            groups=9,
            **normed(9, 3, **REFLECT),
        ),
        conv("activated", (3, 3, 70), (1, 1, 70, 5), pre_activation="relu"),
        conv(
            "same",
            (5, 8, 3),
            (4, 3, 3, 4),
            stride=2,
            padding="SAME",
            pre_activation="gelu_tanh",
            activation="gelu_tanh",
        ),
        conv(
            "dilated", (2, 9, 11, 4), (3, 2, 4, 5), stride=(1, 2), padding="SAME", dilation=(2, 3)
        ),
        conv("by-patches", (9, 11, 48), (3, 3, 48, 70), padding=1, groups=1),
        conv("depthwise-long", (3, 21, 5), (2, 11, 1, 5), padding=5, groups=5),
        conv("depthwise-strided", (40, 9, 5), (3, 2, 1, 5), stride=(2, 3), padding=4, groups=5),
        conv("multiplier", (6, 6, 3), (3, 3, 1, 6), groups=3, bias=None),
        conv("lopsided", (4, 5, 1), (2, 2, 1, 4), stride=2, padding=((0, 3), (5, 1))),
        conv("one", (1, 1, 1), (1, 1, 1, 1)),
        conv("no-items", (0, 4, 4, 2), (3, 3, 2, 5)),
        conv("no-channels", (4, 4, 0), (3, 3, 0, 5)),
        conv("only-padding", (0, 4, 2), (3, 3, 2, 5), padding=2),
    ],
    HEAVY: [
        conv("winograd", (2, 33, 34, 24), (3, 3, 24, 17), padding=1, **normed(24, 8, **REFLECT)),
        conv("dense", (2, 21, 23, 48), (3, 3, 48, 70), padding=1, activation="gelu"),
        conv(
            "depthwise", (2, 19, 35, 150), (7, 7, 1, 150), padding=3, groups=150, activation="relu"
        ),
        conv("thin", (2, 5, 301, 2), (3, 4, 2, 5), stride=2, padding=3, activation="gelu"),
    ],
    VERIFY: [
        conv("dense", (2, 20, 21, 32), (3, 3, 32, 40), padding=1),
        conv("grouped", (9, 11, 6), (2, 3, 3, 10), stride=2, groups=2),
        conv("depthwise", (19, 35, 72), (7, 7, 1, 72), padding=3, groups=72),
        conv("group norm", (2, 36, 40, 32), (3, 3, 32, 40), padding=1, **normed(32, 8, **REFLECT)),
    ],
    BENCHMARK: [
        _timed("3x3, 128x128x64 to 256, stride 2", 128, (3, 3, 64, 256), stride=2, padding=1),
        _timed("7x7, 64x64x256, depthwise", 64, (7, 7, 1, 256), padding=3, groups=256),
    ],
    BENCHMARK | GRADIENTS: [_timed("3x3, 128x128x128", 128, (3, 3, 128, 128), padding=1)],
    Tag.CPU_TABLE: [
        _timed("3x3, 1024x1024x1 to 4, stride 2", 1024, (3, 3, 1, 4), stride=2, padding=1),
        _timed("2x2, 256x256x1 to 4, stride 2", 256, (2, 2, 1, 4), stride=2),
        _timed("3x3, 16x16x512", 16, (3, 3, 512, 512), padding=1),
        _timed(
            "3x3, 256x256x128, group norm",
            256,
            (3, 3, 128, 128),
            padding=1,
            **normed(128, 8, **REFLECT),
        ),
    ],
}
_STEM: dict[str, Any] = {"kernel": (7, 7, 3, 96), "bias": None, "macs": 256**2 * 147 * 96}
PATCH_EMBED = {
    FIRST: [patches("position", (8, 9, 10, 3), (7, 7, 3, 5), position=normal(3, 3, 5))],
    CONFORMANCE: [
        patches("planar", (2, 3, 37, 70), (7, 7, 3, 96), planar=True),
        patches("vit", (28, 42, 3), (14, 14, 3, 17), stride=14, padding=0, bias=None),
        patches("no-items", (0, 8, 8, 3), (7, 7, 3, 4)),
    ],
    VERIFY: [patches("planar", (3, 60, 70), (7, 7, 3, 96), planar=True)],
    BENCHMARK: [patches("1024x1024", (1, 1024, 1024, 3), **_STEM)],
    Tag.CPU_TABLE: [patches("1024x1024, planar", (1, 3, 1024, 1024), planar=True, **_STEM)],
}
