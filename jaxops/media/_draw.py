"""Draws masks over a picture, and features as one."""

import numpy as np
from jaxtyping import Bool, Float, UInt8
from numpy.typing import ArrayLike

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


def overlay(image: ArrayLike, masks: Bool[np.ndarray, "*n h w"]) -> UInt8[np.ndarray, "h w 3"]:
    """A copy of a uint8 picture with each mask tinted and outlined in its own colour."""
    result, masks = as_picture(image).copy(), np.asarray(masks)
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
