"""Samples of `grid_sample` and `deform_conv2d`."""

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
    weight,
)

# A gradient jumps at each edge of a cell. Multiples of 2^-7 lie in the same cells on every device.
_EXACT: dict[str, Any] = {"step": 2**-7, "dtype": "float32"}


def grid(
    label: str, items: tuple, size: tuple, c: int, points: tuple, spread: Any = None, **options: Any
) -> Sample:
    """Unless `spread` says otherwise, some points fall outside the map."""
    places = normal(*items, *points, len(size), **spread or {"scale": 0.8})
    return sample("grid_sample", label, x=normal(*items, *size, c), grid=places, **options)


def deform(
    label: str,
    items: tuple,
    size: tuple,
    channels: tuple,
    taps: tuple,
    sets: int = 1,
    spread: Any = None,
    **options: Any,
) -> Sample:
    """`channels` are the inputs and the outputs, and `sets` the groups of offsets."""

    def along(name: str, default: int, axis: int) -> int:
        value = options.get(name, default)
        return value[axis] if isinstance(value, tuple) else value

    spans = [
        size[i] + 2 * along("padding", 0, i) - along("dilation", 1, i) * (taps[i] - 1)
        for i in (0, 1)
    ]
    shape = (
        *items,
        *((spans[i] - 1) // along("stride", 1, i) + 1 for i in (0, 1)),
        sets,
        prod(taps),
    )
    kernel = weight(*taps, channels[0] // options.get("groups", 1), channels[1])
    arrays = {
        "x": normal(*items, *size, channels[0]),
        "offsets": normal(*shape, 2, **spread or {"scale": 1.5}),
        "kernel": kernel,
        "bias": normal(channels[1]),
        "mask": normal(*shape),
    }
    macs = prod(shape[:-2]) * prod(kernel.shape)
    return sample("deform_conv2d", label, macs=macs, **arrays | options)


_FAR, _PIXELS = {"scale": 4.0}, {"scale": 4.0, "mean": 3.0}
_CUBIC: dict[str, Any] = {"mode": "bicubic"}
_BORDER: dict[str, Any] = {"padding_mode": "border"}
_MIRROR: dict[str, Any] = {"padding_mode": "reflection"}
GRID_SAMPLE = {
    FIRST: [grid("small", (8,), (4, 5), 3, (2, 3))],
    CONFORMANCE: [
        grid("cubic-mirror", (2,), (5, 6), 19, (37,), _FAR, **_CUBIC, **_MIRROR),
        grid("nearest", (), (3, 4, 5), 1, (41,), mode="nearest", align_corners=True, **_BORDER),
        grid("pixels", (2,), (7, 1), 72, (3, 5), _PIXELS, normalized=False, **_BORDER),
        grid("volume", (), (4, 3, 5), 6, (21,), _FAR, align_corners=True, **_MIRROR),
        grid("picture", (), (30, 40), 3, (70,), {"scale": 0.25}),
        grid("no-points", (2,), (3, 3), 2, (0,)),
        grid("no-pixels", (2,), (0, 3), 2, (4,), **_BORDER),
    ],
    HEAVY: [grid("bands", (), (70, 90), 12, (1100,), **_CUBIC)],
    VERIFY: [
        grid("plane", (2,), (20, 27), 40, (300,), _EXACT),
        grid("cubic, 3 channels", (), (20, 27), 3, (300,), _EXACT, **_CUBIC, **_BORDER),
        grid("volume", (), (6, 7, 9), 8, (300,), _EXACT, **_MIRROR),
    ],
    Tag.GPU_TABLE | GRADIENTS: [
        grid("2x256x256x64", (2,), (256, 256), 64, (256, 256), _EXACT | {"scale": 0.5}),
        grid("2x1024x1024x3", (2,), (1024, 1024), 3, (1024, 1024), _EXACT | {"scale": 0.5}),
    ],
}
_UNEVEN: dict[str, Any] = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
DEFORM_CONV = {
    FIRST: [deform("small", (8,), (4, 5), (4, 3), (2, 3), 2, padding=(0, 1))],
    CONFORMANCE: [
        deform("groups", (2,), (7, 6), (18, 4), (3, 2), 3, groups=2, bias=None, **_UNEVEN),
        deform("one-tap", (), (9, 5), (32, 20), (1, 1), 2, mask=None),
        deform("no-items", (0,), (3, 3), (2, 2), (3, 3)),
    ],
    HEAVY: [deform("chunks", (), (21, 20), (640, 6), (3, 3), padding=1)],
    VERIFY: [
        deform("3x3", (2,), (13, 15), (32, 40), (3, 3), 2, _EXACT, padding=1),
        deform("groups", (), (9, 8), (6, 4), (2, 2), 3, _EXACT, groups=2, **_UNEVEN),
    ],
    Tag.GPU_TABLE | GRADIENTS: [
        deform("3x3, 100x152x128", (1,), (100, 152), (128, 128), (3, 3), 1, _EXACT, padding=1)
    ],
}
