"""Samples of `roi_align` and `nms`."""

from typing import Any

import numpy as np

from jaxops._core.samples import (
    CONFORMANCE,
    FIRST,
    GRADIENTS,
    HEAVY,
    VERIFY,
    Random,
    Sample,
    Tag,
    normal,
    sample,
)

_EXACT: dict[str, Any] = {"step": 2**-3, "dtype": "float32"}


def _boxes(shape: tuple, size: tuple, spread: float, **more: Any) -> Random:
    """Around the middle of a map of `size`. A few are inverted, and a few reach beyond it."""
    corners = tuple(share * side for share in (0.3, 0.7) for side in size[::-1])
    return normal(*shape, 4, mean=corners, scale=spread * max(size), **more)


def align(
    label: str, items: tuple, shape: tuple, n: int, size: Any, exact: bool = False, **options: Any
) -> Sample:
    extent = tuple(side / options.get("scale", 1) for side in shape[:2])
    boxes = _boxes((*items, n), extent, 0.25, is_fixed=True, **(_EXACT if exact else {}))
    return sample("roi_align", label, x=normal(*items, *shape), boxes=boxes, size=size, **options)


def suppress(label: str, items: tuple, n: int, exact: bool = False, **options: Any) -> Sample:
    """The scores have many ties."""
    boxes = _boxes((*items, n), (20, 20), 0.2, **(_EXACT if exact else {}))
    scores = normal(*items, n, step=2**-4)
    return sample("nms", label, boxes=boxes, scores=scores, **{"iou_threshold": 0.3} | options)


ROI_ALIGN = {
    FIRST: [align("small", (8,), (5, 6, 3), 3, (2, 3))],
    CONFORMANCE: [
        align("adaptive", (2,), (40, 23, 20), 9, (1, 3), samples=0, scale=0.25),
        align("older", (), (9, 1, 40), 40, 2, samples=3, aligned=False),
        align("no-boxes", (2,), (3, 3, 2), 0, 2),
    ],
    HEAVY: [align("bands", (), (30, 50, 72), 70, 7)],
    VERIFY: [
        align("7x7", (2,), (20, 27, 40), 40, 7, True, scale=0.5),
        align("adaptive", (), (20, 27, 3), 9, (2, 4), True, samples=0),
    ],
    Tag.GPU_TABLE | GRADIENTS: [align("1,000 boxes", (1,), (200, 304, 256), 1000, 7, True)],
}
NMS = {
    FIRST: [suppress("small", (8,), 9, limit=6)],
    CONFORMANCE: [
        suppress("classes", (), 90, limit=99, classes=np.arange(90) % 3, min_score=-0.5),
        suppress("no-boxes", (2,), 0, limit=3),
    ],
    HEAVY: [suppress("blocks", (), 1300, limit=900, iou_threshold=0.6)],
    VERIFY: [suppress("600 boxes", (2,), 600, True, limit=400, iou_threshold=0.55)],
    Tag.GPU_TABLE: [suppress("10,000 boxes", (1,), 10_000, True, limit=300, iou_threshold=0.55)],
}
