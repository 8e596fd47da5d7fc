"""Cuts a map into offset windows and joins them again, in plain JAX."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxops.ops._math import partition, unpartition


class Grid:
    """Windows of side `n` on a map of `size`, from `offset` (x, y) tokens before its edge.

    A traced offset gets as many windows as the largest would need. Sizes and offsets are divided by
    `cell` for a coarser map.
    """

    def __init__(self, size: tuple[int, ...], n: int, offset: Any, cell: int) -> None:
        self.size, self.n, self.offset = size, n, (offset[1], offset[0])
        self.most = [each if isinstance(each, int) else n - cell for each in self.offset]
        self.extent = [-(-(s + most) // n) * n for s, most in zip(size, self.most, strict=True)]

    def _slice(self, x: Array, starts: list, sizes: Any) -> Array:
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            take = lax.slice_in_dim if isinstance(start, int) else lax.dynamic_slice_in_dim
            x = take(x, start, start + size if isinstance(start, int) else size, axis=axis)
        return x

    def pad(self, x: Array, mode: Literal["reflect", "constant"], cell: int = 1) -> Array:
        """The map, out to the windows' edges."""
        margins = [
            (most // cell, (extent - size) // cell)
            for most, extent, size in zip(self.most, self.extent, self.size, strict=True)
        ]
        starts = [(most - at) // cell for most, at in zip(self.most, self.offset, strict=True)]
        x = jnp.pad(x, margins + [(0, 0)] * (x.ndim - 2), mode)
        return self._slice(x, starts, [extent // cell for extent in self.extent])

    def crop(self, x: Array, cell: int = 1) -> Array:
        """The inverse of `pad`."""
        return self._slice(x, [at // cell for at in self.offset], [s // cell for s in self.size])

    def cut(self, x: Array) -> Array:
        """A padded map as `[windows, n, n, ...]`."""
        return partition(x, self.n, self.n)

    def join(self, windows: Array, cell: int = 1) -> Array:
        """The map that `[windows, tokens, ...]` cover."""
        side = self.n // cell
        squares = windows.reshape(len(windows), side, side, *windows.shape[2:])
        return self.crop(unpartition(squares, *(extent // cell for extent in self.extent)), cell)

    def within(self, unit: int) -> Array:
        """`[windows, tokens]`: true in the map, once its sides are rounded up to `unit`."""
        places = (jnp.arange(e) - at for e, at in zip(self.extent, self.offset, strict=True))
        y, x = ((i >= 0) & (i < s + -s % unit) for i, s in zip(places, self.size, strict=True))
        return lax.collapse(self.cut(y[:, None] & x[None]), 1)

    def keys(self) -> Array:
        """The tokens that Swin attends to. A window that has none of them, and so no output, keeps
        all, to stay finite."""
        keep = self.within(self.n)
        return keep | ~keep.any(1, keepdims=True)
