"""Rounding to FP8, and to f16 on the way there.

The roundings keep their argument's dtype, and derivatives pass straight through them. They are not
written as casts, since XLA may drop a cast to a narrower type and back.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import FLOAT_NAMES, FP8, Signature, as_array
from jaxops.ops._samples import fp8 as samples

WITH_FP8 = (*FLOAT_NAMES, FP8.name)
_LARGEST = 448.0


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _round(x: Array, mantissa_bits: int, least_normal: float) -> Array:
    step = least_normal / 2**mantissa_bits
    normal = lax.reduce_precision(x, 5, mantissa_bits)  # It would flush the subnormals.
    return jnp.where(jnp.abs(x) < least_normal, jnp.round(x * (1 / step)) * step, normal)


_round.defjvp(lambda bits, least, x, t: (_round(x[0], bits, least), t[0]))


def round_to_f16(x: Array) -> Array:
    return _round(x, 10, 2.0**-14)


def clip(x: Array, bound: float) -> Array:
    """Unlike with `jnp.clip`, a value that has been rounded to the bound keeps its whole slope."""
    return jnp.where(x > bound, bound, jnp.where(x < -bound, -bound, x))


def round_to_fp8(x: Array) -> Array:
    return _round(clip(round_to_f16(x), _LARGEST), 3, 2.0**-6)


_to_fp8 = define_op(
    Op(
        "to_fp8",
        Signature(
            {"x": "*b c"}, "*b c", dtypes={"x": WITH_FP8}, result_dtypes=lambda x: {"out": FP8}
        ),
        round_to_fp8,
        samples.TO_FP8,
    )
)


def to_fp8(x: Float[Array, "*b"], *, implementation: Implementation = None) -> Float[Array, "*b"]:
    """Rounds to `float8_e4m3fn`, and saturates at ±448 where a cast would give NaN.

    It rounds to the nearest even f16 first, and that to the nearest even FP8. Subnormals and NaN
    are kept. The derivative is 1 within ±448, and 0 beyond.
    """
    x = as_array("to_fp8", "x", x)
    if x.ndim < 2:  # A vector's only axis is its batch, and may be sharded.
        return _to_fp8(x[..., None], implementation=implementation)[..., 0]
    return _to_fp8(x, implementation=implementation)
