"""Computes a call without its kernel, over a batch and in any role.

There are two ways to: the op's reference, and its decomposition into smaller ops.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core.call import Call
from jaxops._core.sharding.placement import Placement, expand
from jaxops._core.signature import Output


@dataclass(frozen=True)
class Recipe:
    """Where the activations have a dtype named in `narrow`, the products' operands take it too."""

    in_parts: bool = False
    narrow: tuple[str, ...] = ()


EXACT = Recipe()


def run(call: Call, recipe: Recipe, *operands: Array) -> list[Array]:
    """What the primitive computes."""
    if call.role == "tangent":
        return _tangents(call, operands)
    if call.role == "backward":
        return _gradients(call, recipe, operands)
    outputs = _forward(call, recipe, *operands)
    # Where the forward kernel is not used, neither is the backward one that would read these.
    unread = [jnp.full((1,) * call.rank + x.item_shape, jnp.nan) for x in call.saved if call.saves]
    pairs = zip(unread, call.saved, strict=False)
    return outputs + [_over_whole_batch(call, operands, x.astype(o.dtype), o) for x, o in pairs]


def substitute(function: Callable, arguments: Sequence, positions: Sequence[int]) -> Callable:
    """`function` of the arguments at `positions`, with the others fixed."""

    def of_some(*values: Any) -> Any:
        given = dict(zip(positions, values, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(arguments)))

    return of_some


def _forward(call: Call, recipe: Recipe, *inputs: Array) -> list[Array]:
    if not recipe.in_parts:
        return _over_batch(partial(_by_reference, call, recipe), call.rank, inputs)
    assert call.op.decomposition
    axes = call.rank if call.op.decomposition.is_per_item else call.mapped
    return _over_axes(partial(_by_parts, call, recipe), axes, inputs)


def _tangents(call: Call, operands: Sequence[Array]) -> list[Array]:
    """Item by item, since the tangents may have batch axes that the inputs lack."""
    count = len(call.inputs)

    def of_item(*xs: Array) -> list[Array]:
        item = substitute(partial(_by_reference, call, EXACT), xs[:count], call.wrt)
        return _floats(call, jax.jvp(item, tuple(xs[i] for i in call.wrt), xs[count:])[1])

    given = [*operands[:count], *operands[call.first_linear :]]
    tangents = _over_batch(of_item, call.rank, given)
    return list(map(partial(_over_whole_batch, call, operands), tangents, call.differentiable))


def _gradients(call: Call, recipe: Recipe, operands: Sequence[Array]) -> list[Array]:
    inputs, cotangents = list(operands[: len(call.inputs)]), operands[call.first_linear :]
    whole = partial(_over_whole_batch, call, operands)
    primals = [
        expand(inputs[i].astype(result.dtype), result.shape, operands, call.rank)
        for i, result in zip(call.wrt, call.results(operands), strict=True)
    ]
    if recipe.in_parts:  # That keeps narrow dtypes, in which JAX must not sum over shared items.
        shape = call.batch(operands) + inputs[0].shape[call.rank :]
        inputs[0] = expand(inputs[0], shape, operands, call.rank)

    def forward(*xs: Array) -> list[Array]:
        return list(map(whole, _floats(call, _forward(call, recipe, *xs)), call.differentiable))

    pull_back = jax.vjp(substitute(forward, inputs, call.wrt), *primals)[1]
    return list(pull_back(list(map(whole, cotangents, call.differentiable))))


def _floats(call: Call, outputs: Sequence[Array]) -> list[Array]:
    return [x for x, kind in zip(outputs, call.outputs, strict=True) if kind in call.differentiable]


def _over_whole_batch(call: Call, operands: Sequence[Array], x: Array, kind: Output) -> Array:
    return expand(x, call.batch(operands) + kind.item_shape, operands, call.rank)


def _by_reference(call: Call, recipe: Recipe, *inputs: Array) -> list[Array]:
    """Floats are widened first, so that every sum over a broadcast is f32 in a gradient too."""
    wide = _wide_dtype(inputs)
    arrays = [x.astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in inputs]
    with replace(call.settings, implementation="reference").restored():
        return _apply(call, call.op.reference, arrays, _factor_dtype(recipe, inputs))


def _by_parts(call: Call, recipe: Recipe, *inputs: Array) -> list[Array]:
    assert call.op.decomposition
    arrays = [  # Weights lose the caller's batch axes, which are all of size 1 in them.
        x.reshape(x.shape[x.ndim - len(spec.axes) :]) if spec.is_weight else x
        for x, (_, spec) in zip(inputs, call.inputs, strict=True)
    ]
    with call.settings.restored():
        return _apply(call, call.op.decomposition.function, arrays, _factor_dtype(recipe, inputs))


def _wide_dtype(inputs: Sequence[Array]) -> Any:
    return jnp.float64 if any(x.dtype == jnp.float64 for x in inputs) else jnp.float32


def _factor_dtype(recipe: Recipe, inputs: Sequence[Array]) -> Any:
    return inputs[0].dtype if inputs[0].dtype.name in recipe.narrow else _wide_dtype(inputs)


def _apply(call: Call, function: Callable, arrays: Sequence[Array], factor_dtype: Any) -> list:
    arguments: dict[str, Any] = dict.fromkeys(call.op.signature.inputs)
    arguments |= dict(zip(call.names, arrays, strict=True)) | dict(call.options)
    if call.op.multiplies:
        arguments["factor_dtype"] = factor_dtype
    results = jax.tree.leaves(function(**arguments))
    return [x.astype(kind.dtype) for x, kind in zip(results, call.outputs, strict=True)]


def _over_batch(function: Callable, rank: int, operands: Sequence[Array]) -> list[Array]:
    placement = Placement([jax.typeof(x) for x in operands], rank)
    if not any(placement.entries):
        return _over_axes(function, rank, operands)
    # Explicit shardings cannot be typed through most reshapes, so XLA infers them instead.
    return jax.sharding.auto_axes(
        lambda *xs: _over_axes(function, rank, xs),
        axes=placement.mesh.explicit_axes,
        out_sharding=NamedSharding(placement.mesh, PartitionSpec(*placement.entries)),
    )(*operands)


def _over_axes(function: Callable, count: int, operands: Sequence[Array]) -> list[Array]:
    """Maps `function` over leading axes, along which an operand of size 1 is shared."""
    if count == 0:
        return function(*operands)

    def inner(*xs: Array) -> list[Array]:
        return _over_axes(function, count - 1, xs)

    axes = [None if x.shape[0] == 1 else 0 for x in operands]
    xs = [x.squeeze(0) if x.shape[0] == 1 else x for x in operands]
    return jax.vmap(inner, axes)(*xs) if 0 in axes else [y[None] for y in inner(*xs)]
