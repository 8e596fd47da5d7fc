"""Lowers a primitive to its custom call or to its reference."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._core import library, partitioning
from jaxops._core.placement import Placement
from jaxops._core.plan import Plan

PLATFORMS = ("cpu",)  # Those with a library. Every other takes the reference.


def _uses_kernel(plan: Plan, kernel: str, platform: str, avals: Sequence[Any]) -> bool:
    if plan.role == "tangent":
        return False
    preference = None if plan.strict else plan.op.prefer_reference.get(platform)
    inputs = dict(zip(plan.names, avals, strict=False))
    if preference and (preference.when is None or preference.when(**inputs, **dict(plan.options))):
        return False
    return library.has_kernel(kernel, platform, required=plan.strict)


def lower(
    primitive: Primitive, platform: str | None, ctx: Any, *values: Any, plan: Plan
) -> Sequence[Any]:
    kernel = plan.op.name + "_backward" * (plan.role == "backward")
    platform = platform or "/".join(ctx.platforms or ctx.module_context.platforms)
    if not _uses_kernel(plan, kernel, platform, ctx.avals_in):
        return mlir.lower_fun(plan.reference)(ctx, *values)

    placement = Placement(ctx.avals_in, plan.rank)
    if placement.mesh.explicit_axes:
        return mlir.lower_fun(partial(_on_each_shard, primitive, plan, placement))(ctx, *values)

    backward = plan.role == "backward"
    attributes = {
        "operands": ",".join(plan.names + ("cotangent",) * backward),
        "results": ",".join(plan.names[i] for i in plan.wrt) if backward else "out",
        **{k: np.float32(v) if isinstance(v, float) else np.int64(v) for k, v in plan.options},
    }
    return partitioning.custom_call(ctx, values, library.target_name(kernel), attributes, plan)


def _on_each_shard(
    primitive: Primitive, plan: Plan, placement: Placement, *operands: Array
) -> list[Array]:
    """With explicit shardings, types say which part each device holds, so it runs on that."""

    def local(*parts: Array) -> list[Array]:
        results = primitive.bind(*parts, plan=plan)
        if plan.role != "backward":
            return results
        return [
            lax.psum(result, placement.axes_along(summed))
            for result, summed in zip(results, plan.summed, strict=True)
        ]

    return jax.shard_map(
        local,
        mesh=placement.mesh,
        in_specs=tuple(placement.spec(x.shape) for x in operands),
        out_specs=[placement.spec(result.shape) for result in plan.results(operands)],
        axis_names=set(placement.mesh.explicit_axes),
        check_vma=False,
    )(*operands)
