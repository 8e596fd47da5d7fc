"""`jaxops verify`."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import library
from jaxops._core.selection import Implementation, default_implementation
from jaxops.cli._info import print_setup
from jaxops.cli._trials import CPU_TRIALS, TRIALS, Trial

# Each column's dtype, matmul precision, and greatest relative L2 error.
_COLUMNS = {
    "f32": ("float32", "highest", 1e-5),
    "TF32": ("float32", "tensorfloat32", 2e-3),
    "f16": ("float16", "highest", 2e-3),
    "bf16": ("bfloat16", "highest", 2e-2),
}
_EQUAL_CODES = 0.99


def declare_verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="the ops to check; all unless given")


def _program(trial: Trial, implementation: Implementation, precision: str) -> Callable:
    def run(cotangent: jax.Array, *inputs: jax.Array) -> tuple:
        with default_implementation(implementation), jax.default_matmul_precision(precision):
            if trial.gives_fp8:
                return (trial.call(*inputs),)
            out, pull_back = jax.vjp(trial.call, *inputs)
            return out, *pull_back(cotangent)

    return jax.jit(run)


def _error(got: Any, want: Any) -> float:
    got, want = np.asarray(got).astype("f8"), np.asarray(want).astype("f8")
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) + 1e-30))


def _check(trial: Trial, device: Any, columns: list[str]) -> tuple[list[str], bool]:
    """A cell for each column, and whether all are within their limits."""
    out = jax.eval_shape(trial.call, *(jax.ShapeDtypeStruct(s, "f4") for s in trial.shapes))
    rng = np.random.default_rng(0)
    values = [rng.standard_normal(shape) for shape in (out.shape, *trial.shapes)]
    reference, cells, passed = _program(trial, "reference", "highest"), [], True
    for dtype, precision, limit in map(_COLUMNS.__getitem__, columns):
        inputs = [x.astype(jnp.dtype(dtype)) for x in values]
        got = _program(trial, "native", precision)(*jax.device_put(inputs, device))
        want = reference(*jax.device_put([x.astype("f4") for x in inputs], device))
        if trial.gives_fp8:
            equal = np.mean(np.asarray(got[0]).astype("f4") == np.asarray(want[0]))
            cell, is_right = f"{equal:.2%}", bool(equal >= _EQUAL_CODES)
        else:
            forward, *gradients = map(_error, got, want)
            cell = f"{forward:.0e} / {np.max(gradients):.0e}"
            is_right = all(error <= limit for error in (forward, *gradients))  # NaN is not.
        cells.append(cell if is_right else f"{cell} FAILED")
        passed &= is_right
    return cells, passed


def _print_row(op: str, case: str, cells: list[str]) -> None:
    print(f"| {op:26} | {case:20} |", *(f"{cell:13} |" for cell in cells), flush=True)


def _failures_on(device: Any, trials: list[Trial]) -> int:
    platform = library.platform_of(device)
    print(f"\nOn {device.device_kind}:{device.id} ({platform}):\n")
    native = library.LIBRARIES.get(platform)
    if native is None:
        print("There are no kernels for it; every op runs as plain JAX.")
        return 0
    if problem := native.problem():
        print(problem)
        return len(trials)
    columns = [name for name in _COLUMNS if name != "TF32" or native.kind == "gpu"]
    _print_row("Op", "Case", columns)
    _print_row("-" * 26, "-" * 20, ["-" * 13] * len(columns))
    failures = 0
    for trial in trials:
        try:
            cells, passed = _check(trial, device, columns)
        except RuntimeError as error:
            cells, passed = [f"FAILED: {' '.join(str(error).split())}"], False
        _print_row(trial.op, trial.label, cells)
        failures += not passed
    return failures


def verify(arguments: argparse.Namespace) -> None:
    """Check every kernel and gradient against its reference, on this machine's devices."""
    known = sorted({trial.op for trial in TRIALS})
    if unknown := [name for name in arguments.ops if name not in known]:
        raise ValueError(f"There is no op {unknown[0]!r}; there are {', '.join(known)}.")
    devices = [device for device in jax.local_devices() if device.platform != "cpu"]
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        devices.append(jax.local_devices(backend="cpu")[0])

    print_setup()
    limits = ", ".join(f"{name} {limit:.0e}" for name, (*_, limit) in _COLUMNS.items())
    print(f"\nRelative L2 error of the result / of the worst gradient. Limits: {limits}.")
    print(f"For FP8, the share of equal codes, which must be at least {_EQUAL_CODES:.0%}.")
    failures = count = 0
    for device in devices:
        every = TRIALS + CPU_TRIALS * (device.platform == "cpu")
        trials = [trial for trial in every if trial.op in (arguments.ops or known)]
        failures, count = failures + _failures_on(device, trials), count + len(trials)
    if failures:
        raise RuntimeError(f"{failures} of {count} cases failed.")
    print("\nAll cases passed.")
