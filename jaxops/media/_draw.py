"""Draws masks over a picture."""

import numpy as np
from jaxtyping import Bool, UInt8
from numpy.typing import ArrayLike

from jaxops.models.sam2._pictures import check_image

_COLOURS = np.array([(0, 140, 255), (255, 70, 70), (40, 200, 90), (255, 200, 0), (190, 80, 255)])


def _outline(mask: np.ndarray, width: int) -> np.ndarray:
    """The pixels of `mask` that have one outside it `width` away along a row or column."""
    inner = mask.copy()
    inner[width:] &= mask[:-width]
    inner[:-width] &= mask[width:]
    inner[:, width:] &= mask[:, :-width]
    inner[:, :-width] &= mask[:, width:]
    return mask & ~inner


def overlay(image: ArrayLike, masks: Bool[np.ndarray, "*n h w"]) -> UInt8[np.ndarray, "h w 3"]:
    """A copy of a uint8 picture with each mask tinted and outlined in its own colour."""
    result, masks = check_image(image).copy(), np.asarray(masks)
    size = result.shape[:2]
    if masks.dtype != bool or masks.shape[-2:] != size:
        raise ValueError(
            f"`masks` must be booleans of the picture's shape {size}, "
            f"got {masks.dtype} of shape {masks.shape}."
        )
    for index, mask in enumerate(masks.reshape(-1, *size)):
        colour = _COLOURS[index % len(_COLOURS)].astype(np.uint8)
        np.copyto(result, result // 2 + colour // 2, where=mask[..., None])
        np.copyto(result, colour, where=_outline(mask, 1 + max(size) // 500)[..., None])
    return result
