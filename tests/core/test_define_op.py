import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ops
from jaxops._core import apply
from jaxops._core.op import Decomposition, Op
from jaxops._core.signature import Signature
from tests.support import assert_close, custom_calls, output_of


@pytest.fixture
def define(monkeypatch):
    monkeypatch.setattr(apply, "_REGISTRY", {})
    return lambda *record, **more: apply.define_op(Op(*record, samples={}, **more))


def test_an_op_with_only_a_reference_runs_and_transforms(define):
    signature = Signature({"x": "*b c", "gain": "c"}, "*b c")
    power = define("power", signature, lambda x, gain, n: gain * x**n)
    x, gains = jnp.array([[1.0, 2.0]]), jnp.array([[1.0, 1.0], [2.0, 3.0]])
    slopes = jax.vmap(lambda g: jax.grad(lambda x: power(x, g, n=3, implementation=None).sum())(x))
    assert slopes(gains).tolist() == [[[3, 12]], [[6, 36]]]
    with pytest.raises(NotImplementedError, match="power: there is no CPU kernel"):
        power(x, gains[0], n=3, implementation="native")


def test_an_op_with_a_decomposition_runs_on_other_ops_kernels(define):
    parts = Decomposition(lambda x: ops.softmax(-x))
    softmin = define(
        "softmin",
        Signature({"x": "*b c"}, "*b c"),
        lambda x: jax.nn.softmax(-x),
        decomposition=parts,
    )
    x = np.log(np.float32([[1, 3]]))
    compiled = jax.jit(lambda x: softmin(x, implementation="native")).lower(x).compile()
    assert custom_calls(compiled.as_text(), "softmax") == 1
    assert_close(compiled(x), np.array([[0.75, 0.25]]))


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_an_op_with_an_integer_result_and_any_number_of_axes(define, implementation):
    def reference(x, axes):
        flat = x.reshape(-1, x.shape[-1])
        return flat.argmax(0), flat.max(0)

    signature = Signature(
        {"x": "*b *s c"},
        {"place": "*b c", "peak": "*b c"},
        ranks=lambda axes, **_: {"s": axes},
        result_dtypes=lambda x, **_: {"place": "int32", "peak": x.dtype},
    )
    peaks = partial(define("peaks", signature, reference), implementation=implementation)
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5), "f4")
    for axes, flat in ((1, x), (2, x.reshape(2, 12, 5)), (3, x.reshape(24, 5))):
        place, peak = peaks(x, axes=axes)
        assert (place.dtype, place.tolist()) == ("int32", flat.argmax(-2).tolist())
        assert peak.tolist() == flat.max(-2).tolist()
    is_peak = x == x.max(2, keepdims=True)
    slopes = jax.vmap(jax.grad(lambda x: peaks(x, axes=1)[1].sum()))(x)
    np.testing.assert_array_equal(slopes, is_peak)
    moved = jax.jvp(partial(peaks, axes=1), [x], [2 * x])[1]
    assert (moved[0].dtype, moved[1].tolist()) == (jax.dtypes.float0, (2 * x.max(2)).tolist())
    with pytest.raises(ValueError, match="at least 5 axes but has 4"):
        peaks(x, axes=4)


def test_a_shape_error_gives_both_sizes_and_the_remedy():
    with pytest.raises(ValueError, match="linear") as error:
        ops.linear(np.ones((2, 3, 4), "f2"), np.ones((5, 6), "f4"))
    assert str(error.value).splitlines()[:7] == [
        "linear: axis `k` is 4 in `x` but 5 in `weight`.",
        "",
        "  argument  expected  got",
        "  x         (*b k)    f16[2,3,4]",
        "  weight    (k n)     f32[5,6]  <--",
        "",
        "Pass `weight` of shape (4, 6).",
    ]


def test_many_calls_at_once_do_not_starve_the_pool():
    x = np.random.default_rng(0).standard_normal((24, 400, 128), "f4")
    weight = np.eye(128, dtype="f4")
    many = jax.jit(lambda x: jnp.stack([ops.linear(item, weight) for item in x]))
    with ThreadPoolExecutor(4) as callers:
        for result in callers.map(lambda _: np.asarray(many(x)), range(20)):
            assert_close(result, x)


LIMITED = """
import resource, jax, numpy as np, jaxops
x = jax.numpy.ones(2**26, "float16")  # Its row needs 256 MiB of f32 scratch.
run = jax.jit(jaxops.ops.softmax).lower(x).compile()
run(x).block_until_ready()
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 220 * 2**20, -1))
try:
    run(x).block_until_ready()
except (jax.errors.JaxRuntimeError, ValueError) as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_failed_allocation_is_an_exception():
    assert "jaxops softmax: out of memory" in output_of(LIMITED, MALLOC_ARENA_MAX="1")
