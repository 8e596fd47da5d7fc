"""Where the processor has bf16 dot products, bf16 activations have their factors rounded."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ops
from jaxops._core.library import CPU

pytestmark = [
    pytest.mark.any_jax,
    pytest.mark.kernel,
    pytest.mark.skipif(
        "JAXOPS_EMULATED" in os.environ or jax.default_backend() != "cpu", reason="a CPU kernel"
    ),
]


def has_dot_products():
    if CPU.variant == "neon" and os.uname().machine == "x86_64":  # Under qemu.
        return "QEMU_CPU" not in os.environ
    flags = Path("/proc/cpuinfo").read_text().split()
    found = {"avx512": "avx512_bf16" in flags and "amx_bf16" not in flags, "neon": "bf16" in flags}
    return CPU.variant == "wide" or found.get(CPU.variant, False)


@pytest.mark.parametrize("pairs", [1, 300])
def test_weights_are_rounded_and_sums_are_not(pairs):
    # In bf16, 1 + 2^-10 is 1. The sum passes 256 on its way, where bf16 would lose the last term.
    weight = np.repeat([1 + 2**-10, 0.25, -1], [pairs, 1, pairs]).astype("f4")[:, None]
    x = jnp.ones((13, len(weight)), "bfloat16")
    got = ops.linear(
        x, weight * np.float32([1, 4]), np.float32([-0.25, 0]), implementation="native"
    )
    excess = 0 if has_dot_products() else pairs * 2**-10
    want = np.float32([excess, 1 + 4 * excess]).astype(jnp.bfloat16)
    np.testing.assert_array_equal(got, np.broadcast_to(want, got.shape))
