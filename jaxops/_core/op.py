"""`define_op`: from a signature and a reference to a function that behaves like any in JAX."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops._core import primitives, splitting
from jaxops._core.placement import align, with_whole_items
from jaxops._core.plan import Composition, Declaration, Output, Plan, Preference, substitute
from jaxops._core.selection import Implementation, default_implementation, resolve
from jaxops._core.signature import FLOAT_NAMES, FP8, Spec, describe, match

_REGISTRY: dict[str, Declaration] = {}


def registered_ops() -> Mapping[str, Declaration]:
    return _REGISTRY


def define_op(
    name: str,
    *,
    inputs: Mapping[str, str],
    output: str | Mapping[str, str],
    reference: Callable[..., Any],
    derive: Callable[..., Mapping[str, int]] | None = None,
    optional: tuple[str, ...] = (),
    dtypes: Mapping[str, tuple[str, ...]] | None = None,
    result_dtypes: Callable[..., Mapping[str, Any]] | None = None,
    same_dtype: tuple[str, ...] = (),
    has_backward: bool = False,
    saved: Mapping[str, str] | None = None,
    backward_limits: Mapping[str, Preference] | None = None,
    prefer_reference: Mapping[str, Preference] | None = None,
    factors: tuple[str, ...] = (),
    factor_dtype: Callable[..., Any] | None = None,
    gpu_workspace: Callable[..., int] | None = None,
    composition: Composition | None = None,
    splits: str | None = None,
) -> Callable[..., Any]:
    """Declares an op, and returns `call(*arrays, implementation, **options)`.

    Args:
      name: Also the name of its kernel, where a library has one.
      inputs: Each array's axes, as a `Spec`. The first gives the output its batch and dtype.
      output: The output's axes, or those of each by name. Several are returned as a tuple.
      reference: Computes one item, with no batch axes. It takes arrays and options by name. Floats
        come as f32, or f64 if any is; an array left out is `None`.
      derive: Takes the axis sizes and the options. Returns the sizes of the axes that follow from
        them, and raises `ValueError` for what the signature cannot express.
      optional: The inputs that may be `None`.
      dtypes: The names of the dtypes that an input may have, where those are not the usual floats.
      result_dtypes: Takes the inputs' types and the options by name. Returns the dtype of each
        output that this call makes, by name.
      same_dtype: Inputs that must have one dtype.
      has_backward: Whether a kernel `<name>_backward` gives the gradients.
      saved: The axes of f32 arrays that the forward kernel leaves for that one, which then takes
        the output too.
      backward_limits: What that kernel does not take on a "cpu" or "gpu", even as "native".
      prefer_reference: Why the default on a "cpu" or "gpu" is the reference, and not the kernel.
      factors: Inputs that a GPU rounds to the first one's dtype, for its matrix cores. Where the
        default there is the reference, that gets them so too, and should use `in_dtype_of_weight`.
      factor_dtype: Chooses another dtype for those. It takes what `gpu_workspace` does.
      gpu_workspace: The floats per item that a GPU kernel needs besides its results. It takes the
        role, "forward" or "backward", and then the inputs' types and the options by name.
      composition: The op as smaller ones, for its derivatives and past its kernel's limits.
      splits: An axis of the output, and of some inputs, whose parts are independent. Devices may
        then share it out as they do the batch.

    Options are static ints, tuples of them, bools and floats, and reach the kernel as attributes.
    """
    if name in _REGISTRY:
        raise ValueError(f"An op named {name!r} exists already.")
    specs = {key: Spec.parse(text) for key, text in inputs.items()}
    outputs = {"out": output} if isinstance(output, str) else output
    op = _REGISTRY[name] = Declaration(
        name,
        specs,
        {key: Spec.parse(text) for key, text in outputs.items()},
        reference,
        derive,
        optional,
        dtypes or {},
        result_dtypes,
        same_dtype,
        has_backward,
        {key: Spec.parse(text) for key, text in (saved or {}).items()},
        backward_limits or {},
        prefer_reference or {},
        factors,
        factor_dtype,
        gpu_workspace,
        composition,
        splits,
    )

    # Compiled, so that an eager call neither repeats the checks nor copies weights to reshape them.
    def apply(
        arrays: tuple, options: tuple, implementation: Implementation, may_split: bool
    ) -> Any:
        run = partial(_apply, op, options, implementation)
        if not (splits and may_split):
            return run(*arrays)
        _plan(op, _by_name(op, arrays), options, False)  # So that errors quote the caller's shapes.
        is_plain = implementation == "reference"
        return splitting.split(run, arrays, [*specs.values()], op.outputs["out"], splits, is_plain)

    apply.__name__ = name
    compiled = jax.jit(apply, static_argnums=(1, 2, 3), inline=True)

    def call(*arrays: Any, implementation: Implementation, **options: Any) -> Any:
        checked = tuple(map(partial(_as_operand, op), specs, arrays))
        return compiled(checked, tuple(options.items()), resolve(implementation), splitting.is_on())

    return call


def _as_operand(op: Declaration, name: str, value: Any) -> Any:
    if value is None and name in op.optional:
        return None
    return as_typed(op.name, name, value, op.dtypes.get(name, FLOAT_NAMES))


def as_typed(op: str, name: str, value: Any, dtypes: tuple[str, ...]) -> Any:
    value = as_array(op, name, value)
    if str(value.dtype) not in dtypes:
        choice = "one of " * (len(dtypes) > 1) + ", ".join(dtypes)
        raise TypeError(f"{op}: `{name}` must be {choice}; got {value.dtype}.")
    return value


def as_array(op: str, name: str, value: Any) -> Any:
    """Takes what `jax.numpy` takes: arrays and scalars, but not lists."""
    if isinstance(value, bool | int | float | complex):
        return jnp.asarray(value)
    if not isinstance(value, Array | np.ndarray | np.generic):
        raise TypeError(f"{op}: `{name}` must be an array, got {type(value).__name__}.")
    return value


def _plan(op: Declaration, arrays: Mapping[str, Any], options: tuple, strict: bool) -> Plan:
    batch, sizes = match(op.name, op.inputs, arrays)
    alike = [name for name in op.same_dtype if name in arrays]
    if len({arrays[name].dtype for name in alike}) > 1:
        got = ", ".join(f"`{name}` is {describe(arrays[name])}" for name in alike)
        raise TypeError(f"{op.name}: these must have one dtype, but {got}.")
    if op.derive:
        try:
            sizes |= op.derive(sizes, **dict(options))
        except ValueError as error:
            raise ValueError(f"{op.name}: {error}") from None
    dtypes: Mapping[str, Any] = dict.fromkeys(op.outputs, next(iter(arrays.values())).dtype)
    if op.result_dtypes:
        dtypes = op.result_dtypes(**arrays, **dict(options))
    outputs = tuple(
        Output(name, op.outputs[name].shape(sizes), jnp.dtype(dtype))
        for name, dtype in dtypes.items()
    )
    saved = tuple(Output(name, x.shape(sizes), jnp.dtype("f4")) for name, x in op.saved.items())
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return Plan(op, tuple(arrays), options, outputs, saved, len(batch), strict, precision)


def _by_name(op: Declaration, given: tuple) -> dict[str, Any]:
    return {name: x for name, x in zip(op.inputs, given, strict=True) if x is not None}


def _apply(op: Declaration, options: tuple, implementation: Implementation, *given: Any) -> Any:
    arrays = _by_name(op, given)
    plan = _plan(op, arrays, options, implementation == "native")
    doubles = [name for name, x in arrays.items() if x.dtype == jnp.float64]
    if doubles and plan.strict:
        raise TypeError(
            f"{op.name}: the native kernel takes float32, float16 and bfloat16, but "
            f"`{doubles[0]}` is float64. Cast it, or leave `implementation` unset."
        )
    is_plain = bool(doubles) or implementation == "reference"

    def whole(*values: Array | None) -> Any:
        operands = [
            jnp.expand_dims(x, range(plan.rank + len(spec.axes) - x.ndim))
            for spec, x in zip(op.inputs.values(), values, strict=True)
            if x is not None
        ]
        results = (
            plan.reference(*align(operands, plan.rank))
            if is_plain
            else primitives.bind(plan, operands)
        )
        return results[0] if len(results) == 1 else tuple(results)

    def in_parts(*values: Array | None) -> Array:
        assert op.composition
        ranks = (len(spec.axes) for spec in op.inputs.values())
        items = [
            x if x is None else with_whole_items(x, n) for x, n in zip(values, ranks, strict=True)
        ]
        # A derivative may be traced later, outside the caller's contexts.
        with (
            jax.default_matmul_precision(plan.precision),
            default_implementation(implementation),
            splitting.suspended(),
        ):
            return op.composition.function(*items, **dict(options))

    function = differentiated = whole
    if op.composition and not is_plain:
        differentiated = in_parts
        function = in_parts if op.composition.beyond_kernel(**arrays, **dict(options)) else whole
    has_fp8 = any(x.dtype == FP8 for x in (*arrays.values(), *plan.outputs))
    if function is differentiated and not has_fp8:
        return function(*given)
    custom = jax.custom_jvp(function)
    custom.defjvp(partial(_jvp_of_moving, plan, differentiated), symbolic_zeros=True)
    return custom(*given)


def _jvp_of_moving(plan: Plan, function: Callable, primals: tuple, tangents: tuple) -> tuple:
    """Leaves out the tangents that are zero, so that no kernel works out their gradients."""
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero | None)]
    # JAX gives a derivative its array's dtype, and FP8 keeps next to nothing of a gradient.
    # `to_fp8` is a cast, and is differentiated as JAX's own casts are.
    gives_fp8 = any(x.dtype == FP8 for x in plan.outputs) and plan.op.name != "to_fp8"
    if gives_fp8 or any(primals[i].dtype == FP8 for i in moving):
        raise TypeError(
            f"{plan.op.name}: a derivative through an FP8 map or FP8 weights would be rounded to "
            'FP8. Keep them in float32 to train: an "fp8" layer still rounds as it does with FP8.'
        )
    return jax.jvp(
        substitute(function, primals, moving),
        [primals[i] for i in moving],
        [tangents[i] for i in moving],
    )
