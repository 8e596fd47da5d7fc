"""Broadcasting whose gradient is summed in f32, and on a CPU in a fixed order.

JAX's own sums that gradient in the array's dtype, where a few hundred bf16 terms are enough to
lose most of it. It does so for the axes of `vmap` too, along which an array is shared unseen.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import primitives
from jaxops._core.selection import resolve


def widened(x: Array) -> Array:
    """`x` in f32, unless it is f64."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def broadcast_against(x: Array, other: Array) -> Array:
    """`widened(x)`, with the shape that `x + other` has."""
    x, rank = widened(jnp.asarray(x)), max(x.ndim, other.ndim)
    x, other = (jnp.expand_dims(each, range(rank - each.ndim)) for each in (x, other))
    if x.dtype == jnp.float64 or resolve(None) == "reference":
        return jnp.broadcast_arrays(x, other)[0]
    return primitives.bind(primitives.broadcast_call(rank), [lax.stop_gradient(other), x])[0]


def broadcast_to(x: Array, shape: tuple[int, ...]) -> Array:
    """`widened(x)`, broadcast against `shape`."""
    return broadcast_against(x, jnp.zeros(shape, bool))


def _pair(x: Array, other: Array) -> list[Array]:
    wide = broadcast_against(x, other), broadcast_against(other, x)
    dtype = jnp.float64 if jnp.float64 in (x.dtype, other.dtype) else jnp.float32
    return [each.astype(dtype) for each in wide]


def added(x: Array, term: Array | None) -> Array:
    """`x + term`, in the dtype of `x`. A term of `None` is left out."""
    return x if term is None else jnp.add(*_pair(x, term)).astype(x.dtype)


def scaled(x: Array, factor: Array) -> Array:
    """`x * factor`, in the dtype of `x`."""
    return jnp.multiply(*_pair(x, factor)).astype(x.dtype)
