"""Emits a custom call that XLA can split along batch axes, however it chooses to shard them.

XLA's batch partitioner cuts the leading axes of *every* operand and result alike. Cutting a shared
operand's axis of size 1 would leave most devices with padding, and wrong results. So such an axis
is broadcast to one copy per device, of which a kernel reads the first that it is given, and a
weight gradient comes back as one partial sum per device.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh

from jaxops._core.call import Call
from jaxops._core.sharding.placement import Placement
from jaxops._core.signature import Shape
from jaxops._core.symbolic import is_known


def custom_call(
    ctx: Any, values: Sequence[Any], target: str, attributes: Mapping[str, Any], call: Call
) -> Sequence[Any]:
    devices = free_devices(ctx)
    sizes = [aval.size for aval in (*ctx.avals_in, *ctx.avals_out)]
    if devices == 1 or call.rank == 0 or not is_known(*sizes) or 0 in sizes:
        rule = jax.ffi.ffi_lowering(target)
        return rule(ctx, *values, batch_rank=np.int64(call.rank), **attributes)
    emit = partial(_split_call_p.bind, target=target, attributes=tuple(attributes.items()))
    return mlir.lower_fun(partial(_with_copies, emit, call, devices))(ctx, *values)


def free_devices(ctx: Any) -> int:
    """The number of devices over which XLA may still split the call."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = cast(Mesh, context.mesh).shape
        return math.prod(n for k, n in sizes.items() if k not in context.manual_axes)
    return 1


def _groups(call: Call, batch: Shape, shapes: Sequence[Shape]) -> list[list[int]]:
    """Runs of batch axes that can become one, so that a weight is copied along few of them.

    Only the first axis of a run splits without moving data. Any axis from `vmap` may be the
    sharded one, and so may the caller's first, so each of those starts a run.
    """
    groups: list[list[int]] = []
    for axis in (axis for axis, size in enumerate(batch) if size != 1):
        last = groups[-1][-1] if groups else -1
        if last >= call.mapped and all((s[axis] == 1) == (s[last] == 1) for s in shapes):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def _with_copies(emit: Any, call: Call, devices: int, *operands: Array) -> list[Array]:
    results = call.results(operands)
    batch = call.batch(operands)
    groups = _groups(call, batch, [x.shape for x in operands] + [r.shape for r in results])

    def merge(shape: Shape) -> Shape:
        return tuple(math.prod(shape[axis] for axis in group) for group in groups)

    sizes = merge(batch)
    # An uneven split pads a device's part with arbitrary values, which must not enter a sum.
    lengths = [
        size + -size % devices
        if size > devices and any(merge(result.shape)[axis] == 1 for result in results)
        else size
        for axis, size in enumerate(sizes)
    ]

    def widen(shape: Shape) -> Shape:
        pairs = zip(merge(shape), lengths, strict=True)
        return (*(min(n, devices) if size == 1 else n for size, n in pairs), *shape[call.rank :])

    def spread(x: Array) -> Array:
        target, merged = widen(x.shape), x.reshape(merge(x.shape) + x.shape[call.rank :])
        pairs = zip(merged.shape, target, strict=True)
        padded = jnp.pad(merged, [(0, 0 if size == 1 else full - size) for size, full in pairs])
        return jnp.broadcast_to(padded, target)

    def collect(x: Array, result: jax.ShapeDtypeStruct) -> Array:
        merged = merge(result.shape)
        if partial_sums := [axis for axis, size in enumerate(merged) if size == 1]:
            x = x.sum(partial_sums, keepdims=True)
        return x[tuple(slice(size) for size in merged)].reshape(result.shape)

    wide = tuple(jax.ShapeDtypeStruct(widen(result.shape), result.dtype) for result in results)
    outputs = emit(*map(spread, operands), results=wide, batch=tuple(lengths))
    return [collect(x, result) for x, result in zip(outputs, results, strict=True)]


def _sharding_rule(operands: Sequence[Shape], results: Sequence[Shape], batch: Shape) -> str:
    """A Shardy rule that ties each batch axis of all the buffers, and leaves other axes apart."""
    letters = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    factors: dict[str, int] = {}

    def factor(size: int) -> str:
        factors[name := next(letters)] = size
        return name

    tied: list[dict[int, str]] = []
    for axis, size in enumerate(batch):
        copies = min(shape[axis] for shape in (*operands, *results))
        if copies < size and size % copies == 0:
            major = factor(copies)
            tied.append({copies: major, size: major + factor(size // copies)})
        else:
            tied.append({size: factor(size)})

    def mappings(shapes: Sequence[Shape]) -> str:
        rows = [
            [(tied[i].get(n) if i < len(tied) else None) or factor(n) for i, n in enumerate(shape)]
            for shape in shapes
        ]
        return ", ".join(f"[{', '.join(row)}]" for row in rows)

    arrow = f"({mappings(operands)})->({mappings(results)})"
    listed = ", ".join(f"{name}={size}" for name, size in factors.items())
    return f"#sdy.op_sharding_rule<{arrow} {{{listed}}}, custom>"


def _lower_split_call(
    ctx: Any, *values: Any, target: str, attributes: tuple, results: tuple, batch: Shape
) -> Sequence[Any]:
    rule = _sharding_rule([a.shape for a in ctx.avals_in], [r.shape for r in results], batch)
    hints = {  # With either one missing, XLA gathers the operands.
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(batch))}),
        "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
    }
    emit = jax.ffi.ffi_lowering(target, extra_attributes=hints)
    return emit(ctx, *values, batch_rank=np.int64(len(batch)), **dict(attributes))


# Bound only while lowering, so it needs no other rule.
_split_call_p = Primitive("jaxops_split_call")
_split_call_p.multiple_results = True
_split_call_p.def_abstract_eval(
    lambda *avals, results, **_: [Placement(avals, 0).aval(result) for result in results]
)
mlir.register_lowering(_split_call_p, _lower_split_call)
