"""The primitives of an op, with their batching and derivative rules.

Under a derivative, the choice of kernel is made at once, for both passes. If it is smaller ops, or
plain JAX that has products, then JAX differentiates those as it would a user's own code.

Otherwise the JVP binds the op's *tangent* primitive, which is linear in the tangents. Forward mode
runs that as the reference's JVP, and reverse mode transposes it into the *backward* primitive. Only
the op's inputs are kept for that, and what its signature has as `saved`. Derivatives of those two
primitives, and so all higher ones, come from the reference.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops._core import dispatch, library, lowering, reference
from jaxops._core.call import Call, Settings
from jaxops._core.device import Device
from jaxops._core.op import Op
from jaxops._core.reference import substitute
from jaxops._core.sharding.placement import Placement, align
from jaxops._core.signature import Output, Shape, Signature, Spec

_NONE = jax.dtypes.float0  # The type of a mask's or an integer's tangent.


@cache
def _primitive(op: str, role: str) -> Primitive:
    primitive = Primitive(f"jaxops_{op}" if role == "forward" else f"jaxops_{op}_{role}")
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    mlir.register_lowering(primitive, partial(lowering.lower, primitive, None))
    for platform in library.LIBRARIES:
        mlir.register_lowering(primitive, partial(lowering.lower, primitive, platform), platform)
    return primitive


def bind(call: Call, operands: Sequence[Array]) -> list[Array]:
    return _primitive(call.op.name, call.role).bind(*align(operands, call.rank), call=call)


def _abstract_eval(*avals: Any, call: Call) -> list:
    placement = Placement(avals, call.rank)
    return [placement.aval(result) for result in call.results(avals)]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple:
    moved = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    summed = tuple((False, *axes) for axes in call.summed)
    results = bind(replace(call, rank=call.rank + 1, mapped=call.mapped + 1, summed=summed), moved)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple:
    wrt = tuple(
        i
        for i, t in enumerate(tangents)
        if type(t) is not ad.Zero
        and t.dtype != _NONE
        and not len(call.names) <= i < call.first_linear
    )
    moving = [tangents[i] for i in wrt]
    if not wrt or not call.differentiable:
        results = bind(call, primals)
        return results, _zeros(results)
    if call.role == "forward":
        return _jvp_of_forward(replace(call, wrt=wrt), primals, moving)
    exact = substitute(partial(reference.run, call, reference.EXACT), primals, wrt)
    return bind(call, primals), jax.jvp(exact, [primals[i] for i in wrt], moving)[1]


def _jvp_of_forward(call: Call, primals: Sequence[Array], moving: list[Array]) -> tuple:
    device = Device.default()
    choice = dispatch.choose(call, primals, device).choice
    if choice == "parts" or (choice == "plain" and call.op.multiplies):
        recipe = dispatch.recipe_for(choice, device)
        function = substitute(partial(_without_kernel, call, recipe), primals, call.wrt)
        return jax.jvp(function, [primals[i] for i in call.wrt], moving)
    call = replace(call, chosen=(device.platform, choice))
    results = bind(replace(call, saves=bool(call.saved)), primals)
    linear = replace(call, role="tangent", saves=False)
    moved = bind(linear, [*primals, *results[: len(linear.kept)], *moving])
    results, tangents = results[: len(call.made)], dict(zip(linear.made, moved, strict=True))
    return results, list(map(tangents.get, call.made, _zeros(results)))


def _without_kernel(call: Call, recipe: reference.Recipe, *operands: Array) -> list[Array]:
    function = partial(reference.run, call, recipe)
    placement = Placement([jax.typeof(x) for x in operands], call.rank)
    if recipe.in_parts and placement.mesh.explicit_axes:
        return placement.on_each_shard(function, operands, call.results(operands), check_vma=True)
    return function(*operands)


def _zeros(results: Sequence[Array]) -> list:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    avals = [operands[i].aval for i in linear]
    if all(type(cotangent) is ad.Zero or cotangent.size == 0 for cotangent in cotangents):
        return [None] * len(operands)
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    if call.role == "tangent" and linear[0] >= call.first_linear:
        wrt = tuple(call.wrt[i - call.first_linear] for i in linear)
        known = [*operands[: call.first_linear], *cotangents]
        gradients = _backward(replace(call, wrt=wrt), known, avals)
    else:
        transposed = jax.linear_transpose(
            substitute(partial(reference.run, call, reference.EXACT), operands, linear), *avals
        )
        gradients = transposed(cotangents)
    by_position = dict(zip(linear, gradients, strict=True))
    return [by_position.get(i) for i in range(len(operands))]


def _backward(call: Call, operands: Sequence[Array], avals: Sequence) -> list[Array]:
    """Gradients of types `avals`. Only those of weights come summed over the batch."""
    summed = tuple(
        tuple(call.is_weight(i) and size == 1 for size in aval.shape[: call.rank])
        for i, aval in zip(call.wrt, avals, strict=True)
    )
    results = bind(replace(call, role="backward", summed=summed), operands)
    return [
        (x if x.shape == aval.shape else _sum_to(aval.shape, x)).astype(aval.dtype)
        for x, aval in zip(results, avals, strict=True)
    ]


def _sum_to(shape: Shape, gradient: Array) -> Array:
    """The gradient of an operand of that shape, which was broadcast."""
    operand, wide = jnp.zeros(shape, "f4"), gradient.astype("f4")
    call = replace(broadcast_call(len(shape)), wrt=(1,))
    return _backward(call, [wide, operand, wide], [operand])[0]


_BROADCAST = Op("broadcast", Signature({}, {}), lambda other, x: x, samples={})


def broadcast_call(rank: int) -> Call:
    """Broadcasts `x` against `other`, as an op on scalars whose every axis is a batch axis.

    `x` counts as a weight, so its gradient is summed as any weight's is.
    """
    batched, shared = Spec("*b", ()), Spec("", ())
    out = Output("out", batched, (), jnp.dtype("f4"))
    return Call(_BROADCAST, (("other", batched), ("x", shared)), (), (out,), (), rank, Settings())
