"""Sine positions, and pyramids as sequences."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from jaxops._core import options
from jaxops._core.signature import as_array, as_typed


def paired_rates(count: int, temperature: float = 10_000.0) -> np.ndarray:
    """Angular rates that fall from 1, each twice."""
    return temperature ** (-(np.arange(count) // 2 * 2) / count)


def _by_row_and_column(down: np.ndarray, across: np.ndarray) -> list[Array]:
    """A table by row and one by column, each as `[h, w, c]`."""
    shape = len(down), len(across), down.shape[1]
    tables = down[:, None], across[None]
    return [jnp.broadcast_to(jnp.asarray(table, jnp.float32), shape) for table in tables]


def sine_positions(
    size: int | tuple[int, int],
    channels: int,
    *,
    valid: Bool[Array, "*b h w"] | None = None,
    temperature: float = 10_000.0,
    centred: bool = False,
) -> Float[Array, "*b h w c"]:
    """DETR's position encoding of a map, in f32. Its first half is of the row.

    Along each axis, pixel `i` of `n` is at the angle `2 pi (i + 1) / n`. Even channels are sines of
    that angle, and odd ones cosines, at rates that fall from 1 towards `1 / temperature`.

    Args:
      size: The map's (height, width).
      channels: A multiple of 4.
      valid: False for padding, which is left out of `i` and `n`.
      temperature: Grounding DINO has 20.
      centred: Whether the angle is `2 pi (i + 0.5) / n`, as in Deformable DETR.
    """
    name = "sine_positions"
    size = options.pair(name, "size", size, 0)
    if options.integer(name, "channels", channels, 4) % 4:
        raise ValueError(f"{name}: `channels` must be a multiple of 4, got {channels}.")
    rates = (
        2 * np.pi * paired_rates(channels // 2, options.real(name, "temperature", temperature, 1))
    )
    is_odd, back = np.arange(channels // 2) % 2 == 1, 0.5 * options.flag(name, "centred", centred)

    if valid is None:
        down, across = (((np.arange(n) + 1 - back) / (n + 1e-6))[:, None] * rates for n in size)
        tables = (np.where(is_odd, np.cos(x), np.sin(x)) for x in (down, across))
        return jnp.concatenate(_by_row_and_column(*tables), -1)

    valid = as_typed(name, "valid", valid, ("bool",))
    if valid.shape[-2:] != size:
        raise ValueError(f"{name}: `valid` must be [*b, {size[0]}, {size[1]}], got {valid.shape}.")
    leading, halves = (None,) * valid.ndim, []
    for axis in (-2, -1):
        counts = jnp.cumsum(valid, axis, "f4")
        turns = (counts - back) / (jnp.sum(valid, axis, "f4", keepdims=True) + 1e-6)
        angles = turns[..., None] * rates.astype("f4")[leading]
        halves.append(jnp.where(is_odd[leading], jnp.cos(angles), jnp.sin(angles)))
    return jnp.concatenate(halves, -1)


def flatten_pyramid(
    maps: Sequence[Shaped[Array, "*b h w c"]],
) -> tuple[Shaped[Array, "*b s c"], tuple[tuple[int, int], ...]]:
    """The levels as one sequence, and their shapes, as the deformable blocks take both.

    Boolean maps are masks `[*b, h, w]`, which have no channels, and give a `source_mask`.
    """
    name = "flatten_pyramid"
    if not isinstance(maps, Sequence) or not maps:
        raise TypeError(f"{name}: `maps` must be a list of at least one array.")
    levels = [jnp.asarray(as_array(name, "maps", x)) for x in maps]
    axis = levels[0].ndim - (2 if levels[0].dtype == bool else 3)
    rest = {(x.dtype, x.ndim, *x.shape[:axis], *x.shape[axis + 2 :]) for x in levels}
    if axis < 0 or len(rest) > 1:
        found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in levels)
        raise ValueError(f"{name}: `maps` must differ only in height and width, got {found}.")
    shapes = tuple((x.shape[axis], x.shape[axis + 1]) for x in levels)
    return jnp.concatenate([lax.collapse(x, axis, axis + 2) for x in levels], axis), shapes
