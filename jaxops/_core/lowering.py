"""Lowers a primitive to its custom call or to its reference."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._core import library, ordering, partitioning
from jaxops._core.placement import Placement
from jaxops._core.plan import Plan


def lower(
    primitive: Primitive, platform: str | None, ctx: Any, *values: Any, plan: Plan
) -> Sequence[Any]:
    backward = plan.role == "backward"
    kernel = plan.op.name + "_backward" * backward
    platform = platform or "/".join(ctx.platforms or ctx.module_context.platforms)
    kind = library.LIBRARIES[platform].kind if platform in library.LIBRARIES else ""
    preference = plan.preference(kind, ctx.avals_in)
    instead = preference.instead if preference and plan.role != "tangent" else None
    placement = Placement(ctx.avals_in, plan.rank)
    is_plain = (
        plan.role == "tangent"
        or not (plan.op.has_backward if backward else plan.op.has_kernel)
        or preference
        or not library.has_kernel(kernel, platform, required=plan.strict)
        # XLA may refuse to record a call that launches nothing.
        or (kind == "gpu" and not any(aval.size for aval in ctx.avals_out))
    )
    has_sums_to_order = backward and kind == "cpu" and not library.CPU.problem()
    if placement.mesh.explicit_axes and (instead or has_sums_to_order or not is_plain):
        return mlir.lower_fun(partial(_on_each_shard, primitive, plan, placement))(ctx, *values)
    if is_plain:
        # An op with a `factor_dtype` rounds its own factors.
        on_gpu = kind == "gpu" and plan.role == "forward" and not plan.op.factor_dtype
        function = replace(plan, on_gpu=on_gpu, instead=instead).reference
        # Ordering merges axes, which XLA could do on an automatic mesh only by gathering them.
        if has_sums_to_order and partitioning.free_devices(ctx) == 1:
            function = partial(ordering.ordered, function)
        return mlir.lower_fun(function)(ctx, *values)
    if kind == "gpu" and not plan.on_gpu:
        return mlir.lower_fun(partial(_with_gpu_buffers, primitive, plan))(ctx, *values)

    results = [plan.names[i] for i in plan.wrt] if backward else [o.name for o in plan.made]
    attributes = {
        "version": library.VERSION,
        "operands": ",".join(
            [*plan.names, *(o.name for o in plan.kept), *["cotangent"] * backward]
        ),
        "results": ",".join(results + ["workspace"] * bool(plan.workspace)),
        **{name: _attribute(value) for name, value in plan.options},
    }
    if kind == "gpu":
        attributes["allow_tf32"] = np.int64(_allows_tf32(plan.precision))
    return partitioning.custom_call(ctx, values, library.target_name(kernel), attributes, plan)


def _attribute(option: Any) -> Any:
    if isinstance(option, tuple):  # As text, which can be hashed and so be a primitive's parameter.
        return ",".join(map(str, option))
    return np.float32(option) if isinstance(option, float) else np.int64(option)


def _allows_tf32(precision: str | None) -> bool:
    """False for "highest", and for the dot algorithms that keep more bits than TF32 does."""
    return not re.fullmatch(r"highest|float32|F(32|64)_.*|.*_X\d", precision or "")


def _with_gpu_buffers(primitive: Primitive, plan: Plan, *operands: Array) -> list[Array]:
    """A GPU kernel takes its factors in one dtype, and allocates nothing."""
    size = plan.op.gpu_workspace
    workspace = size(plan.role, **plan.arguments(operands)) if size else 0
    plan = replace(plan, strict=True, on_gpu=True, workspace=workspace)
    results = primitive.bind(*plan.narrowed(operands), plan=plan)
    return results[:-1] if workspace else results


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
