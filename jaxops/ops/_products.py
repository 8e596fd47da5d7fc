"""Matrix products for the references, with operands in the dtype that a user's own code has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._core.op import Rule

WITHOUT_MATRIX_UNITS = Rule(
    "gpu",
    "on a chip whose matrix instructions the kernel cannot use",
    lambda device, dtype, **_: not device.has_matrix_units(dtype),
)


def multiply(product: Callable[[Array, Array], Array], a: Array, b: Array, dtype: Any) -> Array:
    """`product(a, b)` in `dtype`, and then in that of `a` again. XLA keeps its sums in f32."""
    return product(a.astype(dtype), b.astype(dtype)).astype(a.dtype)


def wide_einsum(subscripts: str, a: Array, b: Array, dtype: Any) -> Array:
    """As `multiply`, but the result is never rounded, as scores and coordinates must not be."""
    if dtype == a.dtype:
        return jnp.einsum(subscripts, a, b)
    return _into_f32(subscripts, a.astype(dtype), b.astype(dtype))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _into_f32(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


@partial(_into_f32.defjvp, symbolic_zeros=True)
def _into_f32_jvp(subscripts: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """JAX's own rule would multiply the f32 cotangent as it is, at the speed of f32."""
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    moving = [pair for pair in pairs if not any(isinstance(x, SymbolicZero) for x in pair)]
    terms = [jnp.einsum(subscripts, *pair).astype(jnp.float32) for pair in moving]
    return _into_f32(subscripts, *primals), sum(terms[1:], terms[0])
