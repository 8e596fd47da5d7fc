"""The factors of an int8 product, as floats. Derivatives pass straight through the roundings."""

import jax.numpy as jnp
from jax import Array, lax

MOST_TERMS = 2**17  # `kMostInt8Terms` in ffi/ops/dense/op.h.


def _on_grid(x: Array, origin: Array | float, span: Array, steps: int) -> Array:
    inverse = jnp.where(span > 0, steps / span, 0)
    rounded = origin + jnp.round((x - origin) * inverse) * (span / steps)
    return lax.stop_gradient(rounded) + (x - lax.stop_gradient(x))


def round_row(x: Array) -> Array:
    """To 256 even levels, from its least value to its largest."""
    return _on_grid(x, x.min(), x.max() - x.min(), 255) if x.size else x


def round_columns(weight: Array) -> Array:
    """Each to 255 even levels around zero."""
    return _on_grid(weight, 0.0, jnp.abs(weight).max(0, keepdims=True, initial=0), 127)
