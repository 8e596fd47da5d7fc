"""Adaptive average pooling."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature
from jaxops.ops._math import map_sizes
from jaxops.ops._samples import pool as samples


def _pool_rows(x: Array, size: int) -> Array:
    """Means along the first axis."""
    if size == 0:
        return x[:0]
    if len(x) % size == 0:
        return x.reshape(size, len(x) // size, *x.shape[1:]).mean(1)
    edges = np.arange(size + 1, dtype="i8") * len(x)
    first, end = edges[:-1, None] // size, -(-edges[1:, None] // size)
    rows = first + np.arange((end - first).max())
    terms = jnp.where((rows < end)[..., None, None], x[np.minimum(rows, end - 1)], 0)
    return terms.sum(1) / (end - first)[..., None].astype(x.dtype)


def _reference(x: Array, rows: int, columns: int, planar: bool) -> Array:
    x = jnp.moveaxis(x, 0, -1) if planar else x
    return _pool_rows(_pool_rows(x, rows).swapaxes(0, 1), columns).swapaxes(0, 1)


def _sizes(sizes: Mapping[str, int], rows: int, columns: int, planar: bool) -> dict[str, int]:
    h, w, c = map_sizes(sizes, planar)
    if (rows and not h) or (columns and not w):
        raise ValueError(f"`x` is of size {(h, w)}, so there is nothing to average.")
    return {"y": rows, "x": columns, "o": c}


_adaptive_avg_pool = define_op(
    Op(
        "adaptive_avg_pool",
        Signature({"x": "*b h w c"}, "*b y x o", derive=_sizes),
        _reference,
        samples.POOL,
    )
)


def adaptive_avg_pool(
    x: Float[Array, "*b h w c"],
    size: int | tuple[int, int],
    *,
    planar: bool = False,
    implementation: Implementation = None,
) -> Float[Array, "*b y x c"]:
    """Resizes a map by taking means, as PyTorch's `adaptive_avg_pool2d` does.

    From `a` to `b` along an axis, output `i` covers `floor(i a / b)` up to `ceil((i + 1) a / b)`.

    Args:
      size: (height, width), which may be larger than the map's.
      planar: Whether `x` is `[*b, c, h, w]`. The output has its channels last either way.
    """
    op = "adaptive_avg_pool"
    rows, columns = options.pair(op, "size", size, 0)
    planar = options.flag(op, "planar", planar)
    return _adaptive_avg_pool(
        x, rows=rows, columns=columns, planar=planar, implementation=implementation
    )
