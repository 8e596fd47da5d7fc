"""Conformance cases, and helpers that many tests use."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import ops
from jaxops._core.accuracy import TOLERANCE, relative_error
from jaxops._core.apply import registered_ops
from jaxops._core.device import Device
from jaxops._core.samples import Random
from jaxops.ops._samples.window import joined
from tests.ops import oracles, window_oracles

ROOT = Path(__file__).parent.parent
both = pytest.mark.parametrize(
    "implementation", [pytest.param("native", marks=pytest.mark.kernel), "reference"]
)
# The operand that each of these arguments of `window_block` is packed into.
_PACKED = dict.fromkeys(("norm1", "norm2"), "vectors")
_PACKED |= dict.fromkeys(("expand", "qkv", "projection", "up", "down"), "matrices")


class Case:
    """A sample, and the oracle of its op's name, which takes float64 NumPy arrays."""

    def __init__(self, sample):
        self.sample, self.op, self.arrays = sample, sample.op, sample.arrays
        self.inputs, self.arguments = sample.inputs, sample.with_arrays
        self.floats = [i for i, x in enumerate(self.arrays) if x.dtype != "bool" and not x.is_fixed]
        kernels = Device.default().library.kernels
        self.has_kernel, self.has_backward = (self.op + end in kernels for end in ("", "_backward"))

    def __str__(self):
        return str(self.sample)

    def count_operands(self, chosen):
        """How many of the kernel's operands hold the arrays that are `chosen`."""
        names = [
            name
            for name, value in self.sample.arguments.items()
            for leaf in jax.tree.leaves(value)
            if isinstance(leaf, Random)
        ]
        packed = _PACKED if self.op == "window_block" else {}
        return len({packed.get(name, i) for i, name in enumerate(names) if chosen[i]})

    def mixed_inputs(self, dtype):
        """The activations are in `dtype`, and the weights in f32."""
        halved = max(len(registered_ops()[self.op].signature.same_dtype), 1)
        return self.inputs(dtype)[:halved] + self.inputs()[halved:]

    def using(self, implementation):
        """An op that has no kernel here runs its default. Integer results are made floats."""
        choice = None if implementation == "native" and not self.has_kernel else implementation

        def function(*arrays):
            out = self.sample.run(ops, *arrays, implementation=choice)
            return out.astype(arrays[0].dtype) if jnp.issubdtype(out.dtype, jnp.integer) else out

        return function

    def oracle(self, *arrays):
        oracle = getattr(oracles, self.op, None) or getattr(window_oracles, self.op)
        return joined(oracle(**self.arguments(widen(arrays))), np)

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


def as_case(make_sample):
    return lambda *arguments, **options: Case(make_sample(*arguments, **options))


@cache  # So that all dtypes share one compiled reference.
def pull_back(case, implementation):
    def gradients(cotangent, *inputs):
        pulled = jax.vjp(case.using(implementation), *inputs)[1](cotangent)
        return [pulled[i] for i in case.floats]

    return gradients


def widen(arrays):
    return [x if x.dtype == bool else np.asarray(x).astype("float64") for x in arrays]


def in_float64(function, *arrays):
    with jax.enable_x64():
        return jax.device_get(jax.jit(function)(*widen(arrays)))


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
