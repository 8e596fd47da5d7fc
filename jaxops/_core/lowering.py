"""Lowers a primitive to what `dispatch` chooses: its custom call, smaller ops or plain JAX."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops._core import dispatch, kernels, library, ordering, reference
from jaxops._core.call import Call
from jaxops._core.device import Device
from jaxops._core.sharding import partitioning
from jaxops._core.sharding.placement import Placement


def lower(
    primitive: Primitive, platform: str | None, ctx: Any, *values: Any, call: Call
) -> Sequence[Any]:
    def inline(function: Callable[..., list[Array]], *first: Any) -> Sequence[Any]:
        return mlir.lower_fun(partial(function, *first))(ctx, *values)

    # XLA may refuse to record a GPU call that launches nothing.
    is_empty = platform != "cpu" and not any(aval.size for aval in ctx.avals_out)
    if call.role == "tangent" or is_empty:
        return inline(reference.run, call, reference.EXACT)
    device = Device.of(platform or "/".join(ctx.platforms or ctx.module_context.platforms))
    choice, native = dispatch.choose(call, ctx.avals_in, device).choice, device.library
    call = replace(call, chosen=(device.platform, choice))
    is_backward = call.role == "backward"
    orders_sums = is_backward and native is library.CPU and not library.CPU.problem()

    placement = Placement(ctx.avals_in, call.rank)
    if placement.mesh.explicit_axes and (choice != "plain" or orders_sums):
        return inline(_on_each_shard, primitive, call, placement)

    recipe: reference.Recipe | None = dispatch.recipe_for(choice, device)
    if native and choice == "kernel":
        recipe = dispatch.backward_recipe(call, ctx.avals_in, native) if is_backward else None
    # Ordering merges axes, which XLA could do on an automatic mesh only by gathering them.
    if recipe and orders_sums and partitioning.free_devices(ctx) == 1:
        return inline(ordering.ordered, partial(reference.run, call, recipe))
    if recipe:
        return inline(reference.run, call, recipe)

    assert native
    if native.kind == "gpu" and call.workspace is None:
        return inline(_with_gpu_buffers, primitive, call, native)
    attributes = {name: _typed(x) for name, x in kernels.attributes(call, native).items()}
    target = library.target_name(kernels.name_of(call))
    return partitioning.custom_call(ctx, values, target, attributes, call)


def _typed(attribute: int | float | str) -> Any:
    if isinstance(attribute, str):
        return attribute
    return np.float32(attribute) if isinstance(attribute, float) else np.int64(attribute)


def _with_gpu_buffers(
    primitive: Primitive, call: Call, native: library.Library, *operands: Array
) -> list[Array]:
    """A GPU kernel casts nothing and allocates nothing."""
    workspace = kernels.ask(call, operands, native).workspace
    cast = kernels.prepared(call, native, *operands)
    results = primitive.bind(*cast, call=replace(call, workspace=workspace))
    return results[:-1] if workspace else results


def _on_each_shard(
    primitive: Primitive, call: Call, placement: Placement, *operands: Array
) -> list[Array]:
    def local(*parts: Array) -> list[Array]:
        results = primitive.bind(*parts, call=call)
        if call.role != "backward":
            return results
        return [
            lax.psum(result, placement.axes_along(summed))
            for result, summed in zip(results, call.summed, strict=True)
        ]

    return placement.on_each_shard(local, operands, call.results(operands), check_vma=False)
