import jax
import numpy as np
import pytest

import jaxops
from jaxops import ops
from jaxops._core import kernels, library
from jaxops._core.samples import BATCH
from tests.conformance import every_op
from tests.support import assert_close, export_with_symbolic_batch, pull_back


@every_op
def test_a_symbolic_batch(case):
    """One program gives the result and the gradients, at two batch sizes."""
    inputs = case.inputs()
    has_batch = [len(x) == BATCH for x in inputs]

    def run(*xs):
        out = case.using(None)(*xs)
        return out, pull_back(case, None)(out, *xs)

    exported = export_with_symbolic_batch(run, inputs, has_batch)
    assert_close(exported.call(*inputs), jax.jit(run)(*inputs))
    one = [x[:1] if cut else x for x, cut in zip(inputs, has_batch, strict=True)]
    assert_close(exported.call(*one)[0], case.oracle(*one))


@pytest.mark.parametrize("implementation", ["native", "reference"])
@every_op
def test_a_symbolic_axis_of_vmap(case, implementation):
    first, *rest = case.inputs()
    losses = jax.vmap(case.loss(implementation), [0] + [None] * len(rest))
    function = jax.grad(lambda *xs: losses(*xs).sum(), case.floats)
    exported = export_with_symbolic_batch(
        function, [first[None], *rest], [True] + [False] * len(rest)
    )
    assert str(exported.out_avals[0].shape[0]) == "batch"


def test_a_symbolic_batch_that_is_sharded():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("d"))
    shape = jax.export.symbolic_shape("2 * batch, 5, 2, 4")
    function = jax.jit(lambda q: ops.attention(q, q, q), in_shardings=sharding)
    export = jax.export.export(function, disabled_checks=jaxops.export_checks())
    exported = export(jax.ShapeDtypeStruct(shape, "f4", sharding=sharding))
    q = np.random.default_rng(0).standard_normal((6, 5, 2, 4), "f4")
    assert_close(exported.call(jax.device_put(q, sharding)), ops.attention(q, q, q))


def test_a_program_from_another_version_is_refused(monkeypatch):
    x, version = np.ones((2, 3), "f4"), library.VERSION
    monkeypatch.setattr(library, "VERSION", "9.8.7")
    monkeypatch.setattr(kernels, "ask", lambda *_: kernels.Answer())  # As that version's would.
    exported = export_with_symbolic_batch(lambda x: ops.softmax(x), [x], [True])
    monkeypatch.undo()
    jax.clear_caches()
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=rf"with jaxops 9\.8\.7, .* jaxops {version}"
    ):
        jax.block_until_ready(exported.call(x))


def test_a_call_of_the_first_release_is_refused():
    """That release put no version in its calls."""
    x = np.ones((2, 3), "f4")
    call = jax.ffi.ffi_call("jaxops_softmax", jax.ShapeDtypeStruct(x.shape, x.dtype))
    with pytest.raises(jax.errors.JaxRuntimeError, match=rf"0\.1\.0, .* jaxops {library.VERSION}"):
        jax.block_until_ready(call(x, operands="x", results="out", batch_rank=np.int64(1)))
