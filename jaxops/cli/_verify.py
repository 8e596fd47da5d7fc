"""`jaxops verify`."""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import ops
from jaxops._core import library
from jaxops._core.accuracy import TOLERANCE, relative_error
from jaxops._core.apply import registered_ops, samples_for
from jaxops._core.samples import Sample, Tag
from jaxops._core.selection import Implementation, default_implementation
from jaxops.cli._info import print_setup

# Each column's dtype, matmul precision, and greatest relative L2 error.
_COLUMNS = {
    "f32": ("float32", "highest", TOLERANCE["float32"]),
    "TF32": ("float32", "tensorfloat32", TOLERANCE["float16"]),
    "f16": ("float16", "highest", TOLERANCE["float16"]),
    "bf16": ("bfloat16", "highest", TOLERANCE["bfloat16"]),
}
_EQUAL_CODES = 0.99


def declare_verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="the ops to check; all unless given")


def program(sample: Sample, implementation: Implementation, precision: str) -> Callable:
    """From a cotangent and the sample's arrays to its result and their gradients."""
    floats = [i for i, array in enumerate(sample.arrays) if array.dtype != "bool"]

    def run(cotangent: jax.Array, *inputs: jax.Array) -> tuple:
        with default_implementation(implementation), jax.default_matmul_precision(precision):
            if Tag.FP8 in sample.tags or not jnp.issubdtype(cotangent.dtype, jnp.floating):
                return (sample.run(ops, *inputs),)
            out, pull_back = jax.vjp(partial(sample.run, ops), *inputs)
            gradients = pull_back(cotangent)
            return out, *(gradients[i] for i in floats)

    return jax.jit(run)


def arrays_for(sample: Sample, dtype: str) -> list[np.ndarray]:
    """What `program` takes."""
    out = jax.eval_shape(partial(sample.run, ops), *sample.types(dtype))
    cotangent = np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)
    return [cotangent, *sample.inputs(dtype)]


def _check(sample: Sample, device: Any, columns: list[str]) -> tuple[list[str], bool]:
    """A cell for each column, and whether all are within their limits."""
    reference, cells, passed = program(sample, "reference", "highest"), [], True
    for dtype, precision, limit in map(_COLUMNS.__getitem__, columns):
        inputs = arrays_for(sample, dtype)
        wide = [x.astype("f4") if jnp.issubdtype(x.dtype, jnp.floating) else x for x in inputs]
        with jax.default_device(device):
            got, want = program(sample, "native", precision)(*inputs), reference(*wide)
        if Tag.FP8 in sample.tags:
            equal = np.mean(np.asarray(got[0]).astype("f4") == np.asarray(want[0]).astype("f4"))
            cell, is_right = f"{equal:.2%}", bool(equal >= _EQUAL_CODES)
        else:
            forward, *gradients = map(relative_error, got, want)
            cell = f"{forward:.0e} / {np.max(gradients, initial=0):.0e}"
            is_right = all(error <= limit for error in (forward, *gradients))  # NaN is not.
        cells.append(cell if is_right else f"{cell} FAILED")
        passed &= is_right
    return cells, passed


def _print_row(op: str, case: str, cells: list[str]) -> None:
    print(f"| {op:26} | {case:20} |", *(f"{cell:13} |" for cell in cells), flush=True)


def _failures_on(device: Any, samples: list[Sample]) -> int:
    platform = library.platform_of(device)
    print(f"\nOn {device.device_kind}:{device.id} ({platform}):\n")
    native = library.LIBRARIES.get(platform)
    if native is None:
        print("There are no kernels for it; every op runs as plain JAX.")
        return 0
    if problem := native.problem():
        print(problem)
        return len(samples)
    columns = [name for name in _COLUMNS if name != "TF32" or native.kind == "gpu"]
    _print_row("Op", "Case", columns)
    _print_row("-" * 26, "-" * 20, ["-" * 13] * len(columns))
    failures = 0
    for sample in samples:
        try:
            cells, passed = _check(sample, device, columns)
        except NotImplementedError:  # As a GPU has none for int8.
            cells, passed = ["no kernel"], True
        except RuntimeError as error:
            cells, passed = [f"FAILED: {' '.join(str(error).split())}"], False
        _print_row(sample.op, sample.label, cells)
        failures += not passed
    return failures


def verify(arguments: argparse.Namespace) -> None:
    """Check every kernel and gradient against its reference, on this machine's devices."""
    known = list(registered_ops())
    if unknown := [name for name in arguments.ops if name not in known]:
        raise ValueError(f"There is no op {unknown[0]!r}; there are {', '.join(known)}.")
    devices = [device for device in jax.local_devices() if device.platform != "cpu"]
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        devices.append(jax.local_devices(backend="cpu")[0])

    print_setup()
    limits = ", ".join(f"{name} {limit:.0e}" for name, (*_, limit) in _COLUMNS.items())
    print(f"\nRelative L2 error of the result / of the worst gradient. Limits: {limits}.")
    print(f"For FP8, the share of equal codes, which must be at least {_EQUAL_CODES:.0%}.")
    samples = [each for each in samples_for(Tag.VERIFY) if each.op in (arguments.ops or known)]
    if failures := sum(_failures_on(device, samples) for device in devices):
        raise RuntimeError(f"{failures} of {len(samples) * len(devices)} cases failed.")
    print("\nAll cases passed.")
