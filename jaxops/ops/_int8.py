"""The factors of an int8 product, as floats. Derivatives pass straight through the roundings."""

import jax.numpy as jnp
from jax import Array, lax

_MOST_TERMS = 2**17  # Their sum fits 32 bits.


def check_terms(int8: bool, terms: int) -> None:
    if int8 and terms > _MOST_TERMS:
        raise ValueError(f"with `int8`, a product has at most {_MOST_TERMS} terms; got {terms}.")


def _on_grid(x: Array, origin: Array | float, span: Array, steps: int) -> Array:
    inverse = jnp.where(span > 0, steps / span, 0)
    rounded = origin + jnp.round((x - origin) * inverse) * (span / steps)
    return lax.stop_gradient(rounded) + (x - lax.stop_gradient(x))


def round_within_range(x: Array) -> Array:
    """Along the last axis, to 256 even levels from the least value to the largest."""
    if not x.size:
        return x
    least = x.min(-1, keepdims=True)
    return _on_grid(x, least, x.max(-1, keepdims=True) - least, 255)


def round_around_zero(x: Array, axis: int) -> Array:
    """Along `axis`, to 255 even levels."""
    return _on_grid(x, 0.0, jnp.abs(x).max(axis, keepdims=True, initial=0), 127)
