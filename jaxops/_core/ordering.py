"""Gives the sums in a plain-JAX gradient an order that follows from the shapes alone.

On a CPU, XLA cuts a reduction or a matrix product into one part for each thread, so the last bits
of the result follow the thread count. Here a function is traced, and replayed with each such sum
handed to the `linear` kernels, whose order is fixed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from jaxops._core.sharding.placement import varying_alike
from jaxops._core.symbolic import is_known, typical

_FEW_TERMS = 16  # Up to this many are simply added one after another.
# The primitives that call a nested program once, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr"}

_linear: Callable[[Array, Array], Array]


def multiply_with(linear: Callable[[Array, Array], Array]) -> None:
    """Takes the kernel from `jaxops.ops`, which this layer cannot import."""
    global _linear
    _linear = linear


def ordered(function: Callable[..., list[Array]], *operands: Array) -> list[Array]:
    """`function(*operands)`, with the same bits at any thread count."""
    return _replay(jax.make_jaxpr(function)(*operands), operands)


def _replay(program: Any, operands: Sequence[Array]) -> list[Array]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    values |= zip(jaxpr.invars, operands, strict=True)

    def read(variables: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        values |= zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True)
    return read(jaxpr.outvars)


def _apply(equation: Any, inputs: list[Array]) -> list[Array]:
    primitive, parameters = equation.primitive, equation.params
    if primitive.name in _CALLS:
        return _replay(parameters[_CALLS[primitive.name]], inputs)
    if primitive in (lax.reduce_sum_p, lax.dot_general_p) and all(x.size for x in inputs):
        out = equation.outvars[0].aval
        if jnp.issubdtype(out.dtype, jnp.floating):
            wide = [x.astype("f4") for x in inputs]
            if primitive is lax.reduce_sum_p:
                total = _sum(wide[0], parameters["axes"])
            else:
                total = _product(wide[0], wide[1], parameters["dimension_numbers"])
            return [total.reshape(out.shape).astype(out.dtype)]
    results = primitive.bind(*inputs, **parameters)
    return results if primitive.multiple_results else [results]


def _others(x: Array, *axes: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def _size(x: Array, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _grouped(x: Array, *groups: Sequence[int]) -> Array:
    """`x` with one axis for each group of its axes."""
    order = [axis for group in groups for axis in group]
    return x.transpose(order).reshape([_size(x, group) for group in groups])


def _sum(x: Array, axes: Sequence[int]) -> Array:
    terms = _size(x, axes)
    if is_known(terms) and terms <= _FEW_TERMS:
        return reduce(jnp.add, _grouped(x, axes, _others(x, *axes)))
    ones = jnp.ones([x.shape[axis] for axis in axes], x.dtype)
    if x.ndim - 1 in axes:  # Either way, the kernel then reads `x` along its rows.
        return _product(x, ones, ((axes, range(len(axes))), ((), ())))
    return _product(ones, x, ((range(len(axes)), axes), ((), ())))


def _product(a: Array, b: Array, dimension_numbers: Any) -> Array:
    """`lax.dot_general`, as `[batch, rows, columns]`."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    rows = _others(a, *a_summed, *a_batch)
    right = _grouped(b, b_batch, b_summed, _others(b, *b_summed, *b_batch))
    if typical(_size(a, rows)) >= typical(_size(a, a_summed)):
        return jax.vmap(_linear)(_grouped(a, a_batch, rows, a_summed), right)
    return jax.vmap(_transposed_product)(_grouped(a, a_batch, a_summed, rows), right)


def _transposed_product(a: Array, b: Array) -> Array:
    """`a.T @ b`, as a weight's gradient: that kernel shares out a long sum among the threads."""
    # Under `shard_map`, the gradient of a weight that all devices share would be summed over them.
    a, weight, b = varying_alike([a, jnp.zeros((a.shape[1], b.shape[1]), a.dtype), b])
    return jax.vjp(partial(_linear, a), weight)[1](b)[0]
