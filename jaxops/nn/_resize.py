"""PyTorch's resizes, with half-pixel centres."""

import jax
import numpy as np
from jax import Array

from jaxops._core.broadcast import widened


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    t = np.minimum(np.abs(distance), 2)
    return np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))


def bicubic_matrix(source: int, target: int, antialias: bool = False) -> np.ndarray:
    """`[target, source]`, with a = -0.75 and indices clamped at the edges.

    With `antialias`, a is -0.5, the filter widens as the map shrinks, and the weights inside the
    map are scaled to a sum of 1.
    """
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    if antialias:
        weights = _cubic((centres[:, None] - np.arange(source)) / max(source / target, 1), -0.5)
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    matrix = np.zeros((target, source), np.float32)
    places = np.arange(target)[:, None], taps.clip(0, source - 1)
    np.add.at(matrix, places, _cubic(centres[:, None] - taps, -0.75))
    return matrix


def bilinear(x: Array, size: tuple[int, int]) -> Array:
    """Resizes `[*b, h, w, c]`, with no antialiasing."""
    shape = (*x.shape[:-3], *size, x.shape[-1])
    return jax.image.resize(widened(x), shape, "bilinear", antialias=False).astype(x.dtype)
