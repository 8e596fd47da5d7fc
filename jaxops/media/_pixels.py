"""From a picture to the pixels that a model takes."""

import numpy as np

from jaxops._core.extras import require

_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def stretch(array: np.ndarray, side: int | tuple[int, int]) -> np.ndarray:
    """An antialiased bilinear resize in the array's dtype, as in transformers."""
    pillow, (h, w) = require("PIL.Image", "image"), np.broadcast_to(side, 2).tolist()
    return np.asarray(pillow.fromarray(array).resize((w, h), pillow.Resampling.BILINEAR))


def to_pixels(image: np.ndarray, side: int | tuple[int, int]) -> np.ndarray:
    """A uint8 picture at that size, normalised by ImageNet's mean and standard deviation."""
    return (stretch(image, side) / np.float32(255) - _MEAN) / _DEVIATION
