import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ops
from jaxops._core import op
from tests.support import assert_close, output_of


def test_an_op_with_only_a_reference_runs_and_transforms(monkeypatch):
    monkeypatch.setattr(op, "_REGISTRY", {})
    power = op.define_op(
        "power",
        inputs={"x": "*b c", "gain": "c"},
        output="*b c",
        reference=lambda x, gain, n: gain * x**n,
    )
    x, gains = jnp.array([[1.0, 2.0]]), jnp.array([[1.0, 1.0], [2.0, 3.0]])
    slopes = jax.vmap(lambda g: jax.grad(lambda x: power(x, g, n=3, implementation=None).sum())(x))
    assert slopes(gains).tolist() == [[[3, 12]], [[6, 36]]]
    with pytest.raises(NotImplementedError, match="power: there is no native kernel for cpu"):
        power(x, gains[0], n=3, implementation="native")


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
