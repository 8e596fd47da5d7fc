"""Where a point lies among a map's pixels, and what each of them weighs, for the references.

ffi/common/sampler.h is its counterpart in the kernels. What does not count is left out by
selection, so that no NaN leaks from it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# In the order of the enums in ffi/common/sampler.h.
MODES = ("nearest", "bilinear", "bicubic")
PADDINGS = ("zeros", "border", "reflection")
# Within these, f32 tells the pixels of a side apart and int32 counts all of them.
LONGEST_SIDE, MOST_PIXELS = 2**22, 2**29

_FAR, _CUBIC = 2.0**23, -0.75


class Taps(NamedTuple):
    """Each field has the points' shape, and then an axis of their taps."""

    pixels: Array  # 0 where the tap does not count.
    counts: Array
    weights: Array


def check_map(name: str, sides: Sequence[int]) -> None:
    if max(sides) > LONGEST_SIDE or math.prod(sides) > MOST_PIXELS:
        raise ValueError(f"`{name}` may have 2^22 pixels a side and 2^29 in all, got {sides}.")


def computed_once(coordinate: Array) -> Array:
    """The same values, if they are under 2^24.

    XLA repeats cheap arithmetic in each of its users, and may round it differently there. A point's
    cell and its place in that cell could then be a whole pixel apart. It counts a remainder as too
    dear to repeat, whereas on a CPU it sees through an optimization barrier.
    """
    return lax.rem(coordinate, jnp.full_like(coordinate, 2**24))


def rounded_product(coordinate: Array, scale: Any) -> Array:
    """Clipping keeps XLA from fusing the product with a sum that follows, as the kernels do not."""
    return computed_once(jnp.clip(coordinate * scale, -_FAR, _FAR))


def _clamped(x: Array, low: Any, high: Any) -> Array:
    """Unlike `jnp.clip`, it has no slope at either end, as in PyTorch."""
    return jnp.where(x > low, jnp.where(x < high, x, high), low)


def _reflected(x: Array, size: int, margin: float) -> Array:
    """Into the range between two mirrors, which stand `margin` beyond the outer pixels' centres."""
    period = 2 * (size - 1 + 2 * margin)
    if period <= 0:
        return jnp.zeros_like(x)
    x = lax.rem(jnp.abs(x + margin), jnp.full_like(x, period))
    return jnp.where(2 * x < period, x, period - x) - margin


def taps_along(
    x: Array, size: Any, mode: str = "bilinear", padding: str = "zeros", margin: float = 0.5
) -> Taps:
    """The taps of `x`, in pixels, along an axis of `size`, as in PyTorch. A NaN has none."""
    is_number, size = ~jnp.isnan(x), np.asarray(size, x.dtype)
    x = _clamped(x, -_FAR, _FAR)
    if padding == "reflection":
        x = _reflected(x, int(size), margin)
    if padding != "zeros":
        reach = int(mode == "bicubic")  # A cubic's taps are padded one by one.
        x = _clamped(x, np.asarray(-reach, x.dtype), np.asarray(size - 1 + reach, x.dtype))
    x = computed_once(x)
    low = jnp.round(x) if mode == "nearest" else jnp.floor(x)
    share, weights = x - low, [jnp.ones_like(x)]
    if mode == "bilinear":
        weights = [1 - share, share]
    if mode == "bicubic":
        near = [((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1 for t in (share, 1 - share)]
        far = [_CUBIC * t * (1 - t) * (1 - t) for t in (share, 1 - share)]
        weights = [far[0], *near, far[1]]
    pixels = jnp.stack([low + (i - (mode == "bicubic")) for i in range(len(weights))], -1)
    if mode == "bicubic" and padding == "reflection":
        pixels = _reflected(pixels, int(size), margin)
    size = size[..., None] if size.ndim else size
    if mode == "bicubic" and padding != "zeros":
        pixels = jnp.clip(pixels, 0, np.asarray(size - 1, x.dtype))
    counts = is_number[..., None] & (pixels >= 0) & (pixels < size)
    return Taps(jnp.where(counts, pixels, 0).astype("i4"), counts, jnp.stack(weights, -1))


def interpolate(read: Any, axes: Sequence[Taps], factor: Array | None = None) -> Array:
    """The weighted sum over the taps of all `axes`. `read` takes a pixel along each of those."""
    total: Any = 0
    for chosen in itertools.product(*(range(axis.pixels.shape[-1]) for axis in axes)):
        taps = [Taps(*(x[..., i] for x in axis)) for axis, i in zip(axes, chosen, strict=True)]
        counts, weight = taps[0].counts, taps[0].weights
        for tap in taps[1:]:
            counts, weight = counts & tap.counts, weight * tap.weights
        if factor is not None:
            weight = jnp.where(counts, weight, 0) * jnp.where(counts, factor, 0)
        values = jnp.where(counts[..., None], read(*(tap.pixels for tap in taps)), 0)
        total = total + jnp.where(counts, weight, 0)[..., None] * values
    return total
