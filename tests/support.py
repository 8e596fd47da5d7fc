"""Conformance cases, and helpers that many tests use."""

import importlib
import os
import pkgutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.op import registered_ops

ROOT = Path(__file__).parent.parent
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
BATCH = 8  # In an op's first case, exactly the arrays that start with this size have a batch.
both = pytest.mark.parametrize(
    "implementation", [pytest.param("native", marks=pytest.mark.kernel), "reference"]
)


@dataclass(frozen=True)
class Normal:
    shape: tuple
    scale: float = 1.0
    mean: float = 0.0

    def draw(self, rng, dtype, leading=()):
        return (self.mean + self.scale * rng.standard_normal(leading + self.shape)).astype(dtype)


@dataclass(frozen=True)
class Flags:
    shape: tuple
    true: float = 0.7

    def draw(self, rng, dtype, leading=()):
        return rng.random(leading + self.shape) < self.true


def normal(*shape, scale=1.0, mean=0.0):
    return Normal(shape, scale, mean)


class Case:
    """One call of a public op. `oracle` takes the same arguments, as float64 NumPy arrays."""

    def __init__(self, label, function, oracle, **arguments):
        self.label, self.function, self._oracle = label, function, oracle
        self.op = function.__name__
        is_array = {
            name: any(isinstance(leaf, Normal | Flags) for leaf in jax.tree.leaves(value))
            for name, value in arguments.items()
        }
        self.options = {name: value for name, value in arguments.items() if not is_array[name]}
        self._names = [name for name in arguments if is_array[name]]
        self.arrays, self._tree = jax.tree.flatten([arguments[name] for name in self._names])
        self.packs = {}  # The operand that an argument is packed into, if it shares one.
        self.floats = [i for i, array in enumerate(self.arrays) if isinstance(array, Normal)]

    def __str__(self):
        return f"{self.op}-{self.label}"

    def count_operands(self, chosen):
        """How many of the kernel's operands hold the arrays that are `chosen`."""
        names = [
            name
            for name, value in zip(self._names, self._tree.unflatten(self.arrays), strict=True)
            for _ in jax.tree.leaves(value)
        ]
        return len({self.packs.get(name, i) for i, name in enumerate(names) if chosen[i]})

    def inputs(self, dtype="float32", seed=0):
        rng = np.random.default_rng(seed)
        return [array.draw(rng, jnp.dtype(dtype)) for array in self.arrays]

    def mixed_inputs(self, dtype):
        """The activations are in `dtype`, and the weights in f32."""
        halved = max(len(registered_ops()[self.op].same_dtype), 1)
        return self.inputs(dtype)[:halved] + self.inputs()[halved:]

    def arguments(self, arrays):
        return dict(zip(self._names, self._tree.unflatten(arrays), strict=True)) | self.options

    def using(self, implementation):
        return lambda *xs: self.function(**self.arguments(xs), implementation=implementation)

    def oracle(self, *arrays):
        return self._oracle(**self.arguments(widen(arrays)))

    def loss(self, implementation):
        """A scalar whose gradient differs for every output element, and is not constant."""

        def loss(*arrays):
            out = self.using(implementation)(*arrays)
            wide = out.astype(jnp.promote_types(out.dtype, "float32"))
            weights = np.cos(np.arange(out.size, dtype="float32")).reshape(out.shape)
            return (wide * weights + 0.1 * wide**2).sum()

        return loss

    def gradient(self, implementation):
        return jax.grad(self.loss(implementation), self.floats)


@cache  # So that all dtypes share one compiled reference.
def pull_back(case, implementation):
    def gradients(cotangent, *inputs):
        pulled = jax.vjp(case.using(implementation), *inputs)[1](cotangent)
        return [pulled[i] for i in case.floats]

    return gradients


def collect_cases():
    modules = pkgutil.iter_modules([str(ROOT / "tests/ops")], "tests.ops.")
    return [case for m in modules for case in getattr(importlib.import_module(m.name), "CASES", ())]


def first_cases(cases):
    """Each op's first case, which is small and uses all its operands."""
    return list({case.op: case for case in reversed(cases)}.values())


def widen(arrays):
    return [x if x.dtype == bool else np.asarray(x).astype("float64") for x in arrays]


def in_float64(function, *arrays):
    with jax.enable_x64():
        return jax.device_get(jax.jit(function)(*widen(arrays)))


def relative_error(got, want):
    got, want = np.asarray(got).astype("float64"), np.asarray(want).astype("float64")
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


def assert_close(got, want, tolerance=TOLERANCE["float32"]):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert relative_error(a, b) <= tolerance


def custom_calls(text, target):
    return text.count(f'custom_call_target="jaxops_{target}"')


def export_with_symbolic_batch(function, arguments, has_batch, **options):
    (batch,) = jax.export.symbolic_shape("batch")
    types = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) if is_cut else x
        for x, is_cut in zip(arguments, has_batch, strict=True)
    ]
    checks = jaxops.export_checks()
    return jax.export.export(jax.jit(function), disabled_checks=checks, **options)(*types)


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )


def output_of(code, **environment):
    result = run_python("-c", code, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def check_sharded_model(function, *inputs):
    """On both kinds of mesh, a batch split over two devices gives the same, and is not gathered."""
    want = jax.jit(function)(*inputs)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("batch",), (kind,))
        placed = jax.device_put(inputs, jax.NamedSharding(mesh, jax.P("batch")))
        with jax.set_mesh(mesh):
            compiled = jax.jit(function).lower(*placed).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*placed), want)
