"""Runs every kernel once, for a sanitizer to watch."""

import os

# Each buffer gets an allocation of its own, or an overrun would land in JAX's pool unseen.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import default_implementation
from jaxops._core.op import registered_ops
from jaxops.cli._trials import TRIALS

# f16 differs from bf16 only in its conversions.
for dtype, precision in (("float32", "highest"), ("float32", "default"), ("bfloat16", "default")):
    rng = np.random.default_rng(0)
    with default_implementation("native"), jax.default_matmul_precision(precision):
        for trial in TRIALS:
            inputs = [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in trial.shapes]
            out = jax.block_until_ready(jax.jit(trial.call)(*inputs))
            if registered_ops()[trial.op].has_backward:
                jax.block_until_ready(jax.vjp(trial.call, *inputs)[1](out))
    print(f"Ran {len(TRIALS)} cases in {dtype} at {precision} precision.")
