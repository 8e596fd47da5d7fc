"""Offsets past 2**31. Run with `pytest -m huge`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ops
from jaxops._core.accuracy import TOLERANCE
from tests.ops import oracles
from tests.support import assert_close

pytestmark = pytest.mark.huge
ROWS = 2**23 + 4096  # Of 256 elements each.
rng = np.random.default_rng(0)
WEIGHT, VECTOR = rng.standard_normal((256, 4), "f4"), rng.standard_normal(256, "f4")
CALLS = {
    "linear": lambda f, x: f(x, WEIGHT),
    "layer_norm": lambda f, x: f(x, VECTOR, VECTOR),
    "window_partition": lambda f, x: f(x.reshape(-1, 64, 256), 4),
    "max_pool2": lambda f, x: f(x.reshape(-1, 64, 256)),
    "conv2d": lambda f, x: f(x.reshape(-1, 64, 256), WEIGHT[None, None], stride=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_last_elements_are_right(name):
    tail = rng.standard_normal((256, 256)).astype("f2")
    x = jax.jit(lambda t: jnp.pad(t, [(ROWS - 256, 0), (0, 0)]))(tail)
    got = jax.jit(lambda x: CALLS[name](getattr(ops, name), x))(x)
    want = CALLS[name](getattr(oracles, name), tail.astype("f8"))
    assert x.size > 2**31
    assert_close(np.asarray(got)[-len(want) :], want, TOLERANCE["float16"])
