"""Rotary position embedding."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature
from jaxops.ops._math import map_sizes
from jaxops.ops._samples import rope as samples

_ALL_ROWS = 2**63 - 1


def _rope_reference(x: Array, cos: Array, sin: Array, rotated: int) -> Array:
    count, width = min(rotated, len(x)), x.shape[1]
    cos, sin = (jnp.tile(table, (-(-count // len(table)), 1))[:count] for table in (cos, sin))
    pairs = x[:count].reshape(count, width // 2, 2)
    turned = jnp.stack([-pairs[..., 1], pairs[..., 0]], -1).reshape(count, width)
    return jnp.concatenate([x[:count] * cos + turned * sin, x[count:]])


def _rope_sizes(sizes: Mapping[str, int], rotated: int) -> dict[str, int]:
    if sizes["d"] % 2:
        raise ValueError(f"the last axis of `x` must be even, got {sizes['d']}.")
    if sizes["t"] == 0:
        raise ValueError("`cos` and `sin` must have at least 1 row, got 0.")
    return {}


_rope = define_op(
    Op(
        "rope",
        Signature({"x": "*b r d", "cos": "t d", "sin": "t d"}, "*b r d", derive=_rope_sizes),
        _rope_reference,
        samples.ROPE,
    )
)


def rope(
    x: Float[Array, "*b r d"],
    cos: Float[Array, "t d"],
    sin: Float[Array, "t d"],
    *,
    rotated: int | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*b r d"]:
    """Rotates each pair of neighbouring channels; row `r` uses row `r % t` of the tables.

    For even `j`, `y[j] = x[j] cos[j] - x[j+1] sin[j]` and
    `y[j+1] = x[j+1] cos[j+1] + x[j] sin[j+1]`.

    Args:
      rotated: How many leading rows to rotate, all unless given. The others are copied.
    """
    rows = (
        _ALL_ROWS if rotated is None else options.integer("rope", "rotated", rotated, 0, _ALL_ROWS)
    )
    return _rope(x, cos, sin, rotated=rows, implementation=implementation)


def _rope2d_reference(x: Array, periods: Array, heads: int, planar: bool) -> Array:
    x = jnp.moveaxis(x, 0, -1) if planar else x
    h, w, _ = x.shape
    centres = ((2 * np.arange(n) + 1 - n) / max(n, 1) for n in (h, w))
    down, across = (2 * np.pi * c.astype(x.dtype)[:, None] / periods[None] for c in centres)

    def table(function: Callable[[Array], Array]) -> Array:
        halves = jnp.broadcast_arrays(function(down)[:, None], function(across)[None])
        return jnp.concatenate(halves, -1)[:, :, None]

    cos, sin = table(jnp.cos), table(jnp.sin)
    a, b = jnp.split(x.reshape(h, w, heads, 4 * len(periods)), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def _rope2d_sizes(sizes: Mapping[str, int], heads: int, planar: bool) -> dict[str, int]:
    h, w, c = map_sizes(sizes, planar)
    if c != 4 * heads * sizes["f"]:
        raise ValueError(
            f"`x` must have 4 channels for each of the {heads} `heads` and {sizes['f']} `periods`, "
            f"so {4 * heads * sizes['f']}, but has {c}."
        )
    return {"y": h, "x": w, "o": c}


_rope2d = define_op(
    Op(
        "rope2d",
        Signature({"x": "*b h w c", "periods": "f"}, "*b y x o", derive=_rope2d_sizes),
        _rope2d_reference,
        samples.ROPE2D,
    )
)


def rope2d(
    x: Float[Array, "*b h w c"],
    periods: Float[Array, "f"],
    *,
    heads: int,
    planar: bool = False,
    implementation: Implementation = None,
) -> Float[Array, "*b h w c"]:
    """Axial rotary embedding of a map whose sides span [-1, 1], as in DINOv3 and NAF.

    A head has `4 f` channels, and channel `i` pairs with `i + 2 f`. The first `f` pairs turn by
    `2 pi y / periods`, and the others by `2 pi x / periods`, at the pixel's centre.

    Args:
      planar: Whether `x` is `[*b, c, h, w]`. The output has its channels last either way.
    """
    return _rope2d(
        x,
        periods,
        heads=options.integer("rope2d", "heads", heads, 1),
        planar=options.flag("rope2d", "planar", planar),
        implementation=implementation,
    )
