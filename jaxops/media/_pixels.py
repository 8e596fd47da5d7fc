"""From a picture to the pixels that a model takes."""

import numpy as np

from jaxops._core.extras import require

_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def stretch(array: np.ndarray, side: int | tuple[int, int]) -> np.ndarray:
    """An antialiased bilinear resize in the array's dtype, as in transformers."""
    pillow, (h, w) = require("PIL.Image", "image"), np.broadcast_to(side, 2).tolist()
    return np.asarray(pillow.fromarray(array).resize((w, h), pillow.Resampling.BILINEAR))


def bilinear_taps(
    source: int, target: int, span: slice = slice(None)
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a `span` of a resized axis: the two pixels that each mixes, and the second's share."""
    centres = ((np.arange(*span.indices(target)) + 0.5) * source / target - 0.5).clip(0, source - 1)
    below = centres.astype(np.intp)
    return below, np.minimum(below + 1, source - 1), (centres - below).astype(np.float32)


def _sampled(image: np.ndarray, side: int | tuple[int, int]) -> np.ndarray:
    """A bilinear resize without antialiasing, in f32."""
    top, bottom, t = bilinear_taps(image.shape[0], np.broadcast_to(side, 2)[0])
    left, right, s = bilinear_taps(image.shape[1], np.broadcast_to(side, 2)[1])
    upper, lower = (
        image[np.ix_(rows, left)] * (1 - s[:, None]) + image[np.ix_(rows, right)] * s[:, None]
        for rows in (top, bottom)
    )
    return upper + (lower - upper) * t[:, None, None]


def to_pixels(image: np.ndarray, side: int | tuple[int, int], antialias: bool = True) -> np.ndarray:
    """A uint8 picture at that size, normalised by ImageNet's mean and standard deviation."""
    resized = stretch(image, side) if antialias else _sampled(image, side)
    return (resized / np.float32(255) - _MEAN) / _DEVIATION
