"""Matrix products for the references, with operands in the dtype that a user's own code has."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._core.op import Rule

WITHOUT_MATRIX_UNITS = Rule(
    "gpu",
    "where the chip has no matrix instruction for the kernel's products",
    lambda device, dtype, allows_tf32, **_: not device.has_matrix_units(dtype, allows_tf32),
)

Product: TypeAlias = Callable[[Array, Array], Array]


def multiply(product: Product, a: Array, b: Array, dtype: Any) -> Array:
    """`product(a, b)` in `dtype`, and then in that of `a` again. XLA keeps its sums in f32."""
    if dtype == a.dtype:
        return product(a, b.astype(dtype))
    return _narrowed(product, product, dtype, a, b)


def wide_einsum(subscripts: str, a: Array, b: Array, dtype: Any) -> Array:
    """As `multiply`, but the result is never rounded, as scores and coordinates must not be."""
    product = partial(jnp.einsum, subscripts)
    if dtype == a.dtype:
        return product(a, b)
    return _narrowed(partial(product, preferred_element_type=a.dtype), product, dtype, a, b)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _narrowed(forward: Product, product: Product, dtype: Any, a: Array, b: Array) -> Array:
    return forward(a.astype(dtype), b.astype(dtype)).astype(a.dtype)


@partial(_narrowed.defjvp, symbolic_zeros=True)
def _narrowed_jvp(
    forward: Product, product: Product, dtype: Any, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    """After an f32 result, JAX's own rule would multiply the cotangent at the speed of f32.

    Only the gradient of `b` in f16 is such a product. It sums over all rows of a batch, and so
    would often pass f16's range.
    """
    out = _narrowed(forward, product, dtype, *primals)
    (a, b), (da, db), terms = (x.astype(dtype) for x in primals), tangents, []
    if not isinstance(da, SymbolicZero):
        terms.append(product(da.astype(dtype), b).astype(out.dtype))
    if not isinstance(db, SymbolicZero):
        summed = out.dtype if dtype == jnp.float16 else dtype
        terms.append(product(a.astype(summed), db.astype(summed)).astype(out.dtype))
    return out, sum(terms[1:], terms[0])
