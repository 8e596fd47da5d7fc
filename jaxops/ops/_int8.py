"""The factors of an int8 product. Derivatives pass straight through the roundings."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int8

from jaxops._core.broadcast import widened
from jaxops._core.pytree import pytree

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


@pytree
class Int8Weight:
    """A dense layer's weight that has been rounded once: `codes` times each column's `scale`."""

    codes: Int8[Array, "k n"]
    scale: Float[Array, "n"]

    @classmethod
    def of(cls, weight: Array) -> Self:
        return cls(*_codes_and_scale(weight))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)


@jax.jit
def _codes_and_scale(weight: Array) -> tuple[Array, Array]:
    weight = widened(weight)
    peak = jnp.abs(weight).max(-2, keepdims=True, initial=0)
    codes = jnp.round(weight * jnp.where(peak > 0, 127 / peak, 0)).astype(jnp.int8)
    return codes, jnp.where(jnp.isfinite(peak), peak / 127, jnp.nan).squeeze(-2)


def as_operands(weight: Any) -> tuple[Array, Array | None]:
    """Any weight as the two operands of a dense op. Only one that is rounded has a scale."""
    return (weight.codes, weight.scale) if isinstance(weight, Int8Weight) else (weight, None)


def as_floats(weight: Any, scale: Array | None = None) -> Array:
    """Any weight, or the two operands that it was made into, as one float array."""
    weight, scale = as_operands(weight) if scale is None else (weight, scale)
    return weight if scale is None else weight.astype(scale.dtype) * scale[..., None, :]
