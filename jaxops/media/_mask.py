"""From a mask file to its labels.

A mask holds either *labels*, where each value is an object, or one object with *soft* edges, from
smoothing or from lossy compression, where the values in between mean nothing. Labels fill areas,
whereas a soft edge has many values that fill none.
"""

import os
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxops.media._picture import read_raster, to_picture
from jaxops.media._raster import Raster, naming

_LEAST_SOFT_VALUES = 3  # Halving a mask's size makes this many between black and white.
_LEAST_CONTRAST = 32  # Below this, the ringing of a lossy file is as strong as its object.
_NEAR = 0.2  # Of the object's brightness: how far a colour may stray and still be the same.
_FLAT_SIDE = 7  # Of the least area that counts as filled in a soft mask. Its edges are thinner.
_PAINTED = 0.9  # The share of a drawn mask that is in its two colours. A photo has far less.


def read_mask(path: str | os.PathLike) -> Int[np.ndarray, "h w"]:
    """Reads a mask file as upright int32 labels, where 0 is the background.

    A palette gives its indices, a grey file its values, and colours are numbered from 1. The one
    object of a black-and-white, soft-edged or lossy file is 1. Transparent parts are background.
    """
    with open(path, "rb") as file, naming(path):
        return np.ascontiguousarray(_labels(read_raster(file)), np.int32)


def _labels(raster: Raster) -> np.ndarray:
    alpha = raster.alpha
    visible = None if alpha is None or alpha.min() > alpha.max() / 2 else alpha > alpha.max() / 2
    values = _values(raster)
    if visible is not None:
        values = np.where(visible[..., None], values, 0).astype(values.dtype)
    codes = _codes(values)
    if raster.lossy or _is_soft(values, codes):
        is_cut_out = visible is not None and not _is_painted(codes[visible])
        return visible if visible is not None and is_cut_out else _threshold(values)
    if raster.palette is not None and _has_label_indices(raster, codes, visible):
        return raster.samples[..., 0] if visible is None else raster.samples[..., 0] * visible
    if not codes.any():  # The object may be black, on a transparent background.
        return codes if visible is None else visible
    if values.shape[2] == 3:
        return np.searchsorted(np.union1d(0, codes), codes)
    if codes.min() < 0 or codes.max() > np.iinfo(np.int32).max:
        raise ValueError(f"its labels run from {codes.min()} to {codes.max()}, not from 0 to 2^31")
    return codes > 0 if np.isin(codes, (0, _white(values))).all() else codes


def _values(raster: Raster) -> np.ndarray:
    """Integers `[h, w, 1]` if the mask is grey, and otherwise 8-bit RGB."""
    values = raster.samples
    if values.dtype.kind == "f" and (abs(values) < 2**62).all() and (values % 1 == 0).all():
        values = values.astype(np.int64)
    is_grey = raster.model in ("L", "RGB") and (values == values[..., :1]).all()
    if is_grey and values.dtype.kind in "biu":
        return values[..., :1].view(np.uint8) if values.dtype == bool else values[..., :1]
    plain = replace(raster, alpha=None, profile=None, white_is_zero=False)
    colours = to_picture(plain)
    return colours[..., :1] if (colours == colours[..., :1]).all() else colours


def _white(values: np.ndarray) -> int:
    return np.iinfo(values.dtype).max


def _codes(values: np.ndarray) -> np.ndarray:
    """One number for each pixel. Colours are in the order of the usual palette's first seven."""
    if values.shape[2] == 1:
        return values[..., 0]
    return values @ np.array([1, 2**8, 2**16], np.int32)


def _is_soft(values: np.ndarray, codes: np.ndarray) -> bool:
    brightest = values.max()
    if brightest < (128 if values.itemsize == 1 else _white(values)):  # Small numbers are labels.
        return False
    corner, neighbours = codes[:-1, :-1], (codes[1:, 1:], codes[:-1, 1:], codes[1:, :-1])
    filling = np.unique(corner[np.all([corner == other for other in neighbours], 0)])
    # A dot or a scribble fills no area either, but it touches only the background.
    touches = np.any([(corner != other) & (other != 0) for other in neighbours], 0)
    return len(np.setdiff1d(corner[touches], [0, *filling])) >= max(
        _LEAST_SOFT_VALUES, len(filling)
    )


def _is_painted(codes: np.ndarray) -> bool:
    """Whether nearly all are black or of one other colour."""
    counts = np.unique_counts(codes[codes > 0]).counts
    return counts.max(initial=0) + (codes == 0).sum() >= _PAINTED * codes.size


def _has_label_indices(raster: Raster, codes: np.ndarray, visible: np.ndarray | None) -> bool:
    """Programs that shrink files order a palette as they like, and may put black anywhere."""
    is_zero = raster.samples[..., 0] == 0
    if visible is not None:
        return not (is_zero & visible).any()
    is_black = codes == 0
    return not is_black.any() or (is_zero & is_black).any() or is_black.all()


def _threshold(values: np.ndarray) -> np.ndarray:
    """The one object of a soft mask, whose edge is at half of its brightness."""
    from scipy import ndimage  # Slow to import, and only some masks need it.

    values = values if values.itemsize == 1 else (values / _white(values) * 255).astype(np.uint8)
    brightness = values.max(2)
    if not (peak := int(brightness.max())):
        return brightness
    if peak < _LEAST_CONTRAST:
        raise ValueError(
            "it is nearly black, and lossy compression does not keep such values. Save it as PNG"
        )
    level = np.median(brightness[brightness > peak / 2])
    inside = brightness > level / 2
    colour = np.median(values[inside], 0).astype(np.int16)
    is_other = (brightness > _NEAR * level) & (abs(values - colour).max(2) > _NEAR * level)
    highest, lowest = (
        extreme(brightness, _FLAT_SIDE)
        for extreme in (ndimage.maximum_filter, ndimage.minimum_filter)
    )
    is_flat = highest - lowest < _NEAR * level / 2
    if (is_flat & ndimage.minimum_filter(is_other, _FLAT_SIDE)).any():
        raise ValueError(
            "it has several colours that blend into one another, as a photo or a lossy file does, "
            "so its objects are unclear. Save the mask as PNG, without smoothing"
        )
    return inside
