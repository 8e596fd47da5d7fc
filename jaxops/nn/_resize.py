"""PyTorch's resizes, with half-pixel centres and no antialiasing."""

import jax
import numpy as np
from jax import Array

from jaxops._core.broadcast import widened


def bicubic_matrix(source: int, target: int) -> np.ndarray:
    """`[target, source]`, with a = -0.75 and indices clamped at the edges."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t, a = np.abs(centres[:, None] - taps), -0.75
    weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))
    matrix = np.zeros((target, source), np.float32)
    np.add.at(matrix, (np.arange(target)[:, None], taps.clip(0, source - 1)), weights)
    return matrix


def bilinear(x: Array, size: tuple[int, int]) -> Array:
    """Resizes `[*b, h, w, c]`."""
    shape = (*x.shape[:-3], *size, x.shape[-1])
    return jax.image.resize(widened(x), shape, "bilinear", antialias=False).astype(x.dtype)
