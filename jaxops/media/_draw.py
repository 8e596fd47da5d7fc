"""Draws masks and boxes over a picture, and features as one."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, UInt8
from numpy.typing import ArrayLike

from jaxops._core.extras import require
from jaxops.media._picture import as_picture

_COLOURS = np.array([(0, 140, 255), (255, 70, 70), (40, 200, 90), (255, 200, 0), (190, 80, 255)])


def _outline(mask: np.ndarray, width: int) -> np.ndarray:
    """The pixels of `mask` that have one outside it `width` away along a row or column."""
    inner = mask.copy()
    inner[width:] &= mask[:-width]
    inner[:-width] &= mask[width:]
    inner[:, width:] &= mask[:, :-width]
    inner[:, :-width] &= mask[:, width:]
    return mask & ~inner


def colour(number: int) -> np.ndarray:
    return _COLOURS[number % len(_COLOURS)].astype(np.uint8)


def overlay(
    image: ArrayLike, masks: Bool[np.ndarray, "*n h w"], colours: Sequence[int] | None = None
) -> UInt8[np.ndarray, "h w 3"]:
    """A copy of a uint8 picture with each mask tinted and outlined in its own colour.

    Args:
      colours: A number for each mask, in place of its index, so that it can keep its colour while
        others come and go.
    """
    result, masks = as_picture(image).copy(), np.asarray(masks)
    size = result.shape[:2]
    if masks.dtype != bool or masks.shape[-2:] != size:
        raise ValueError(
            f"`masks` must be booleans of the picture's shape {size}, "
            f"got {masks.dtype} of shape {masks.shape}."
        )
    masks = masks.reshape(-1, *size)
    numbers = range(len(masks)) if colours is None else colours
    if len(numbers) != len(masks):
        raise ValueError(f"There are {len(masks)} masks but {len(numbers)} colours.")
    for own, mask in zip(map(colour, numbers), masks, strict=True):
        np.copyto(result, result // 2 + own // 2, where=mask[..., None])
        np.copyto(result, own, where=_outline(mask, 1 + max(size) // 500)[..., None])
    return result


def draw_boxes(
    image: ArrayLike,
    boxes: Float[np.ndarray, "n 4"],
    labels: Sequence[str],
    scores: Float[np.ndarray, "n"] | None = None,
) -> UInt8[np.ndarray, "h w 3"]:
    """A copy of a uint8 picture with a captioned frame around each box, coloured by its label."""
    image, boxes = as_picture(image), np.asarray(boxes, np.float64)
    counts = {len(labels), len(labels if scores is None else scores)}
    if {(count, 4) for count in counts} != {boxes.shape} or not np.isfinite(boxes).all():
        raise ValueError(
            f"`boxes` must be finite and [n, 4], with a label and any score for each; got shape "
            f"{boxes.shape} and {len(labels)} labels."
        )
    canvas, width = require("PIL.Image", "image").fromarray(image), 2 + max(image.shape) // 500
    pen, kinds = require("PIL.ImageDraw", "image").Draw(canvas), sorted(set(labels))
    font = require("PIL.ImageFont", "image").load_default(6 * width)
    corners = np.sort(boxes.clip(0, image.shape[1::-1] * 2).reshape(-1, 2, 2), 1).reshape(-1, 4)
    for index in reversed(range(len(boxes))):  # The best box is drawn last, on top.
        (x0, y0, x1, y1), own = corners[index], tuple(colour(kinds.index(labels[index])).tolist())
        caption = labels[index] if scores is None else f"{labels[index]} {scores[index]:.2f}"
        pen.rectangle((x0, y0, x1, y1), outline=own, width=width)
        _, _, right, bottom = pen.textbbox((x0 + width, y0), caption, font)
        pen.rectangle((x0, y0, right + width, bottom + width), fill=own)
        pen.text((x0 + width, y0), caption, "black", font)
    return np.array(canvas)


def feature_pictures(*maps: Float[np.ndarray, "h w c"]) -> list[UInt8[np.ndarray, "h w 3"]]:
    """Each map's first three principal components as colours. The first map defines them."""
    tokens = np.asarray(maps[0], np.float64).reshape(-1, maps[0].shape[-1])
    centred = tokens - tokens.mean(0)
    axes = np.zeros((tokens.shape[1], 3), np.float32)
    found = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :3]
    # An axis's sign is arbitrary, so it is chosen.
    axes[:, : found.shape[1]] = found * np.sign(found[abs(found).argmax(0), range(found.shape[1])])
    low, high = np.percentile(tokens @ axes, [1, 99], 0)
    colours = (
        (np.asarray(x, np.float32) @ axes - low) / np.maximum(high - low, 1e-30) for x in maps
    )
    return [(255 * x.clip(0, 1)).round().astype(np.uint8) for x in colours]
