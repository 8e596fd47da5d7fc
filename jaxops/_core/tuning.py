"""`jaxops.tune`: measures which implementation of each call is the fastest on this device."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import choices, dispatch, kernels, primitives, reference
from jaxops._core.accuracy import TOLERANCE, relative_error
from jaxops._core.call import Call
from jaxops._core.choices import Choices, Measurement
from jaxops._core.device import Device
from jaxops._core.op import Choice
from jaxops._core.signature import FP8
from jaxops._core.timing import race

_MARGIN = 1.05  # Only a candidate that is this many times as fast overrules the rule of thumb.
_HOPELESS = 2.0  # A candidate that is this many times as slow at first is timed no further.
_SLACK = 10  # On the ops' tolerances, since the reference here is f32 and the sums may be long.
# For results that a rounding can make jump: codes of 8 bits, and gradients beside a kink.
_COARSE_TOLERANCE = 5e-2
_race = partial(race, is_warm=True, turn=0.02, pause=0)

Types = Sequence[jax.ShapeDtypeStruct]
Table = Mapping[str, Measurement]


def tune(function: Callable, /, *args: Any, **kwargs: Any) -> Choices:
    """Times each op that `function(*args, **kwargs)` calls, in every way that it can run.

    Each call is timed by itself on the default device, on random arrays of its shapes, and with its
    gradients if `function` takes them. A candidate is first compared with the reference. If a
    choice changes, `function` itself is jitted and run, to confirm the gain. Arguments that are not
    arrays are static.

    Returns:
      The table, to use as a context or to `save`. Inside `with choices:`, it extends that one.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    _check_arguments(leaves)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Array | np.ndarray | np.generic)]
    arrays = [leaves[i] for i in places]

    def of_leaves(*values: Any) -> Any:
        positional, named = jax.tree.unflatten(tree, values)
        return function(*positional, **named)

    def lowered(table: Choices) -> Any:
        with choices.applying(table):
            return jax.jit(reference.substitute(of_leaves, leaves, places)).lower(*arrays)

    device, outer = Device.default(), choices.entered()
    earlier = outer._measurements if outer is not None and outer._device == device else {}
    tables = _worth_trying(device, earlier, _measure_all(lowered, device, earlier))
    if len(tables) == 1:
        return tables[0]
    arrays = jax.device_put(arrays)
    programs = {table: partial(lowered(table).compile(), *arrays) for table in tables}
    seconds = _race(programs, 15, patience=5, is_warm=False)
    return min(tables, key=seconds.__getitem__)


def _check_arguments(leaves: Sequence[Any]) -> None:
    made_here = jnp.add(0, 0)  # Under `jit` this is a tracer, even if no argument is.
    if any(isinstance(x, jax.core.Tracer) for x in (*leaves, made_here)):
        raise RuntimeError(
            "`jaxops.tune` runs programs, so it cannot be called inside `jit`, `grad` or `vmap`. "
            "Pass it the whole function instead."
        )
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
        raise TypeError("`jaxops.tune` runs the function, so it needs arrays and not their types.")


def _measure_all(lower: Callable[[Choices], Any], device: Device, earlier: Table) -> Table:
    """Lowering a function looks up each of its calls in the table, which is how they are found."""
    measured, seen = dict(earlier), set(earlier)
    while True:  # A call that goes over to smaller ops brings new calls.
        lower(recorder := _Recorder(device, measured))
        if not (new := [key for key in recorder.calls if key not in seen]):
            return measured
        for key in reversed(new):  # The parts of a call come after it, and are timed before it.
            if measurement := _measure(*recorder.calls[key], Choices(device, measured)):
                measured[key] = measurement
        seen.update(new)


def _worth_trying(device: Device, earlier: Table, measured: Table) -> list[Choices]:
    """The tables with no new change, with those that keep XLA's fusions, and with all of them.

    By itself a kernel may beat plain JAX that XLA would have fused into its neighbours. And a call
    may be timed unlike it runs: in forward mode, or as one item of a `vmap` around its gradient.
    """

    def undoing(rules: Sequence[str]) -> Choices:
        undone = {
            key: replace(each, choice=each.rule)
            for key, each in measured.items()
            if key not in earlier and each.rule in rules and each.rule in each.seconds
        }
        return Choices(device, {**measured, **undone})

    return list(dict.fromkeys(map(undoing, (["kernel", "parts", "plain"], ["plain"], []))))


class _Recorder(Choices):
    """A table that notes what it is asked. It equals no other, so no cache skips the asking."""

    def __init__(self, device: Device, measurements: Table) -> None:
        super().__init__(device, measurements)
        self.calls: dict[str, tuple[Call, Types]] = {}

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def _look_up(self, call: Any, operands: Sequence[Any], device: Device) -> Choice | None:
        if device == self._device:
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
            self.calls.setdefault(call.describe(operands), (call, types))
        return super()._look_up(call, operands, device)


def _measure(call: Call, types: Types, table: Choices) -> Measurement | None:
    """`None` if there is nothing to choose, or too little memory to check the candidates."""
    device = table._device
    assert device.library
    possible = dispatch.candidates(call, types, kernels.ask(call, types, device.library))
    if len(possible) == 1 or not all(x.size for x in types):
        return None
    rule = dispatch.choose(
        replace(call, settings=replace(call.settings, table=None)), types, device
    )
    programs = _checked(
        replace(call, settings=replace(call.settings, table=table)), possible, types
    )
    if not programs:
        return None
    seconds = _race(programs, 1)
    close = {
        c: run for c, run in programs.items() if seconds[c] < _HOPELESS * min(seconds.values())
    }
    if len(close) > 1:
        seconds |= _race(close, 15, patience=3)
    best = min(seconds, key=seconds.__getitem__)
    is_clear = rule.choice not in seconds or seconds[rule.choice] > _MARGIN * seconds[best]
    return Measurement(best if is_clear else rule.choice, rule.choice, seconds)


def _checked(call: Call, possible: list[Choice], types: Types) -> dict[Choice, Callable]:
    """A compiled program for each candidate that gives the reference's result."""
    operands, platform = _random_operands(call, types), Device.default().platform
    cotangents = _random_cotangents(call, types) if call.wrt else []

    def compiled(forward: Callable[..., list[Array]]) -> tuple[Callable, Any] | None:
        try:
            program = partial(jax.jit(partial(_both_passes, call, forward)), operands, cotangents)
            return program, jax.device_get(program())
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return None

    exact = replace(call, settings=replace(call.settings, precision="highest"))
    if not (wanted := compiled(partial(reference.run, exact, reference.EXACT))):
        return {}
    programs = {}
    for choice in possible:
        pinned = replace(call, wrt=(), chosen=(platform, choice))
        if not (got := compiled(lambda *xs, pinned=pinned: primitives.bind(pinned, xs))):
            continue
        if _agrees(call, types, got[1], wanted[1]):
            programs[choice] = got[0]
        else:
            warnings.warn(
                f"{call.describe(types)} differs from its reference as {choice!r}, so that is not "
                "chosen. Run `jaxops verify`, and report what it prints.",
                RuntimeWarning,
                stacklevel=4,
            )
    return programs


def _both_passes(call: Call, forward: Callable, operands: list, cotangents: list) -> tuple:
    """The outputs, and the gradients if the call has any."""
    if not call.wrt:
        return forward(*operands), ()
    function = reference.substitute(forward, operands, call.wrt)
    outputs, pull_back = jax.vjp(function, *(operands[i] for i in call.wrt))
    return outputs, pull_back(cotangents)


def _random_cotangents(call: Call, types: Types) -> list:
    """They are small and have both signs, so that a weight's gradient stays within f16's range."""
    rng = np.random.default_rng(1)
    return [
        jax.device_put((rng.standard_normal(x.shape, "f4") / 4).astype(x.dtype))
        if output in call.differentiable
        else np.zeros(x.shape, jax.dtypes.float0)
        for x, output in zip(call.results(types), call.outputs, strict=True)
    ]


def _random_operands(call: Call, types: Types) -> list[Array]:
    rng = np.random.default_rng(0)
    arrays = {name: _random(rng, types[i], call.is_weight(i)) for i, name in enumerate(call.names)}
    if call.op.make_valid:
        arrays |= call.op.make_valid(**arrays, **dict(call.options))
    return jax.device_put(list(arrays.values()))


def _random(rng: np.random.Generator, kind: jax.ShapeDtypeStruct, is_weight: bool) -> np.ndarray:
    """Activations lie within (0, 1), as coordinates must. Matrices keep them near that size."""
    if not jnp.issubdtype(kind.dtype, jnp.floating):
        return (rng.random(kind.shape) < 0.9).astype(kind.dtype)
    if is_weight and sum(size > 1 for size in kind.shape) > 1:
        return (rng.standard_normal(kind.shape, "f4") / 16).astype(kind.dtype)
    return (0.05 + 0.9 * rng.random(kind.shape, "f4")).astype(kind.dtype)


def _agrees(call: Call, types: Types, got: tuple, want: tuple) -> bool:
    limits = [TOLERANCE.get(x.dtype.name, 0) for x in types]
    if call.op.multiplies and Device.default().platform != "cpu":
        limits.append(TOLERANCE["float16"])  # TF32.
    is_coded = call.op.is_coded(**call.arguments(types)) or FP8 in (x.dtype for x in call.outputs)
    coarse = max(_COARSE_TOLERANCE, _SLACK * max(limits))
    errors = [list(map(relative_error, *pair)) for pair in zip(got, want, strict=True)]
    limit = coarse if is_coded else _SLACK * max(limits)
    return all(error <= limit for error in errors[0]) and all(e <= coarse for e in errors[1])
