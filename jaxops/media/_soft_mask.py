"""Masks with soft edges, from smoothing or from lossy compression.

Such a mask holds one object, and the values between it and black mean nothing. In a mask of labels,
each value is an object. Labels fill areas, whereas a soft edge has values that fill none.

`values` are integers `[h, w, 1]`, or 8-bit RGB.
"""

import numpy as np

_LEAST_CONTRAST = 32  # Smaller numbers are labels, and a lossy file's ringing is as strong.
_LEAST_SOFT_VALUES = 3  # Halving a mask's size makes this many between black and white.
_LEAST_PHOTO_VALUES = 8
# The share of a photo's pixels that differ from a neighbour, at least. A field of tiny cells may
# reach the lower one, but it is not cut out.
_BUSY, _BUSY_IF_CUT_OUT = 0.6, 0.3
_NEAR = 0.2  # Of the object's brightness: how far a colour may stray and still be the same.
_FLAT_SIDE = 7  # Of the least area that counts as filled in a soft mask. Its edges are thinner.


def as_codes(values: np.ndarray) -> np.ndarray:
    """One number for each pixel. Colours are in the order of the usual palette's first seven."""
    if values.shape[2] == 1:
        return values[..., 0]
    return values @ np.array([1, 2**8, 2**16], np.int32)


def is_soft(values: np.ndarray, has_transparency: bool = False) -> bool:
    """A photo counts as soft too."""
    codes = as_codes(values)
    corner, neighbours = codes[:-1, :-1], (codes[1:, 1:], codes[:-1, 1:], codes[1:, :-1])
    is_object = corner != 0
    fills = is_object & np.all([corner == other for other in neighbours], 0)
    # A dot or a scribble fills no area either, but it touches only the background.
    touches = is_object & np.any([(corner != other) & (other != 0) for other in neighbours], 0)
    filling, touching = np.unique(corner[fills]), np.unique(corner[touches])
    busy = _BUSY_IF_CUT_OUT if has_transparency else _BUSY
    if len(touching) >= _LEAST_PHOTO_VALUES and touches.sum() > busy * is_object.sum():
        return True
    thin = np.setdiff1d(touching, filling)
    if not len(thin) or values.max() < _LEAST_CONTRAST:
        return False
    # A smoothed box has only one or two shades of its colour.
    are_shades = len(filling) == 1 and (values <= values[:-1, :-1][fills][0]).all()
    return bool(are_shades) or len(thin) >= max(_LEAST_SOFT_VALUES, len(filling))


def threshold(values: np.ndarray) -> np.ndarray:
    """The one object of a soft mask, whose edge is at half of its brightness."""
    from scipy import ndimage  # Slow to import, and only some masks need it.

    values = (
        values if values.itemsize == 1 else (values.clip(0) / values.max() * 255).astype(np.uint8)
    )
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
