"""Rotary position embedding."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.op import define_op
from jaxops._core.selection import Implementation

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
    "rope",
    inputs={"x": "*b r d", "cos": "t d", "sin": "t d"},
    output="*b r d",
    derive=_rope_sizes,
    reference=_rope_reference,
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
      implementation: "native" (never falls back), "reference", or the best.
    """
    rows = (
        _ALL_ROWS if rotated is None else options.integer("rope", "rotated", rotated, 0, _ALL_ROWS)
    )
    return _rope(x, cos, sin, rotated=rows, implementation=implementation)
