"""`define_op`: from an op's record to a function that behaves like any in JAX."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops._core import primitives, reference
from jaxops._core.call import Call, Settings
from jaxops._core.op import Op
from jaxops._core.samples import Sample, Tag
from jaxops._core.selection import Implementation, resolve
from jaxops._core.sharding import splitting
from jaxops._core.sharding.placement import align
from jaxops._core.signature import FP8

_REGISTRY: dict[str, Op] = {}


def registered_ops() -> Mapping[str, Op]:
    return dict(sorted(_REGISTRY.items()))


def samples_for(tag: Tag) -> list[Sample]:
    """Those of every op that have the tag."""
    return [sample for op in registered_ops().values() for sample in op.samples_for(tag)]


def define_op(op: Op) -> Callable[..., Any]:
    """Registers an op, and returns `function(*arrays, implementation, **options)`.

    Options are static ints, tuples of them, bools and floats, and reach the kernel as attributes.
    Several outputs are returned as a tuple.
    """
    if op.name in _REGISTRY:
        raise ValueError(f"An op named {op.name!r} exists already.")
    _REGISTRY[op.name] = op

    def traced(arrays: tuple, options: tuple, choice: Implementation, may_split: bool) -> Any:
        run = partial(_apply, op, options, choice)
        if not (op.splits and may_split):
            return run(*arrays)
        call = _describe(op, arrays, options, choice)  # So that errors quote the caller's shapes.
        specs = [dict(call.inputs).get(name) for name in op.signature.inputs]
        (output,) = call.outputs
        return splitting.split(run, arrays, specs, output.spec, op.splits, choice == "reference")

    # Compiled, so that an eager call neither repeats the checks nor copies weights to reshape them.
    traced.__name__ = op.name
    compiled = jax.jit(traced, static_argnums=(1, 2, 3), inline=True)

    def function(*arrays: Any, implementation: Implementation, **options: Any) -> Any:
        checked = op.signature.as_operands(op.name, arrays)
        return compiled(checked, tuple(options.items()), resolve(implementation), splitting.is_on())

    return function


def _describe(op: Op, given: tuple, options: tuple, implementation: Implementation) -> Call:
    arrays = {n: x for n, x in zip(op.signature.inputs, given, strict=True) if x is not None}
    bound = op.signature.bind(op.name, arrays, dict(options))
    doubles = [name for name, x in arrays.items() if x.dtype == jnp.float64]
    if doubles and implementation == "native":
        raise TypeError(
            f"{op.name}: the native kernel takes float32, float16 and bfloat16, but "
            f"`{doubles[0]}` is float64. Cast it, or leave `implementation` unset."
        )
    settings = Settings.current("reference" if doubles else implementation)
    return Call(op, bound.inputs, options, bound.outputs, bound.saved, bound.rank, settings)


def _apply(op: Op, options: tuple, implementation: Implementation, *given: Any) -> Any:
    call = _describe(op, given, options, implementation)
    arrays = [x for x in given if x is not None]
    function: Callable[..., list[Array]] = partial(_compute, call)
    if any(x.dtype == FP8 for x in (*arrays, *call.outputs)):
        guarded = jax.custom_jvp(function)
        guarded.defjvp(partial(_jvp_beside_fp8, call), symbolic_zeros=True)
        function = guarded
    results = function(*arrays)
    return results[0] if len(results) == 1 else tuple(results)


def _compute(call: Call, *arrays: Array) -> list[Array]:
    operands = [
        lax.expand_dims(x, range(call.rank + len(spec.axes) - x.ndim))
        for x, (_, spec) in zip(arrays, call.inputs, strict=True)
    ]
    if call.settings.implementation == "reference":
        return reference.run(call, reference.EXACT, *align(operands, call.rank))
    return primitives.bind(call, operands)


def _jvp_beside_fp8(call: Call, primals: tuple, tangents: tuple) -> tuple:
    """JAX gives a derivative its array's dtype, and FP8 keeps next to nothing of a gradient."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    is_cast = call.op.name == "to_fp8"  # That is differentiated as JAX's own casts are.
    gives_fp8 = any(x.dtype == FP8 for x in call.outputs)
    if (gives_fp8 and not is_cast) or any(primals[i].dtype == FP8 for i in moving):
        raise TypeError(
            f"{call.op.name}: a derivative through an FP8 map or FP8 weights would be rounded to "
            'FP8. Keep them in float32 to train: an "fp8" layer still rounds as it does with FP8.'
        )
    function = reference.substitute(partial(_compute, call), primals, moving)
    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])
