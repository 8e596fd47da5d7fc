"""The primitives of an op, with their batching and derivative rules.

The JVP of an op binds its *tangent* primitive, which is linear in the tangents. Forward mode runs
that as the reference's JVP. Reverse mode transposes it into the *backward* primitive, which is a
kernel where the op has one, and the reference's VJP otherwise. Only the op's inputs are saved, and
what it declares as `saved`. Derivatives of those two primitives, so all higher ones, come from the
reference.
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

from jaxops._core import library, lowering
from jaxops._core.placement import Placement, align
from jaxops._core.plan import Plan, broadcast_plan, substitute
from jaxops._core.signature import Shape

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


def bind(plan: Plan, operands: Sequence[Array]) -> list[Array]:
    return _primitive(plan.op.name, plan.role).bind(*align(operands, plan.rank), plan=plan)


def _abstract_eval(*avals: Any, plan: Plan) -> list:
    placement = Placement(avals, plan.rank)
    return [placement.aval(result) for result in plan.results(avals)]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, plan: Plan) -> tuple:
    moved = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    summed = tuple((False, *axes) for axes in plan.summed)
    results = bind(replace(plan, rank=plan.rank + 1, mapped=plan.mapped + 1, summed=summed), moved)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, plan: Plan) -> tuple:
    wrt = tuple(
        i
        for i, t in enumerate(tangents)
        if type(t) is not ad.Zero
        and t.dtype != _NONE
        and not len(plan.names) <= i < plan.first_linear
    )
    moving = [tangents[i] for i in wrt]
    if not wrt:
        results = bind(plan, primals)
        return results, _zeros(results)
    if plan.role == "forward":
        results = bind(replace(plan, saves=bool(plan.saved)), primals)
        linear = replace(plan, role="tangent", wrt=wrt, saves=False)
        moved = bind(linear, [*primals, *results[: len(linear.kept)], *moving])
        results = results[: len(plan.made)]
        return results, moved + _zeros(results[len(moved) :])
    reference = substitute(plan.reference, primals, wrt)
    return bind(plan, primals), jax.jvp(reference, [primals[i] for i in wrt], moving)[1]


def _zeros(results: Sequence[Array]) -> list:
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _transpose(cotangents: Sequence[Any], *operands: Any, plan: Plan) -> list:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    avals = [operands[i].aval for i in linear]
    if all(type(cotangent) is ad.Zero or cotangent.size == 0 for cotangent in cotangents):
        return [None] * len(operands)
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    if plan.role == "tangent" and linear[0] >= plan.first_linear:
        wrt = tuple(plan.wrt[i - plan.first_linear] for i in linear)
        known = [*operands[: plan.first_linear], *cotangents]
        gradients = _backward(replace(plan, wrt=wrt), known, avals)
    else:
        transposed = jax.linear_transpose(substitute(plan.reference, operands, linear), *avals)
        gradients = transposed(cotangents)
    by_position = dict(zip(linear, gradients, strict=True))
    return [by_position.get(i) for i in range(len(operands))]


def _backward(plan: Plan, operands: Sequence[Array], avals: Sequence) -> list[Array]:
    """Gradients of types `avals`. Only those of weights come summed over the batch."""
    summed = tuple(
        tuple(plan.is_weight(i) and size == 1 for size in aval.shape[: plan.rank])
        for i, aval in zip(plan.wrt, avals, strict=True)
    )
    results = bind(replace(plan, role="backward", summed=summed), operands)
    return [
        (x if x.shape == aval.shape else _sum_to(aval.shape, x)).astype(aval.dtype)
        for x, aval in zip(results, avals, strict=True)
    ]


def _sum_to(shape: Shape, gradient: Array) -> Array:
    """The gradient of an operand of that shape, which was broadcast."""
    operand, wide = jnp.zeros(shape, "f4"), gradient.astype("f4")
    plan = replace(broadcast_plan(len(shape)), wrt=(1,))
    return _backward(plan, [wide, operand, wide], [operand])[0]
