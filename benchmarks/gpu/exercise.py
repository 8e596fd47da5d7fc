"""Runs every kernel once, for a sanitizer to watch."""

import os

# Each buffer gets an allocation of its own, or an overrun would land in JAX's pool unseen.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"

import contextlib

import jax

from jaxops._core.apply import samples_for
from jaxops._core.samples import Tag
from jaxops.cli._verify import arrays_for, program

# f16 differs from bf16 only in its conversions.
for dtype, precision in (("float32", "highest"), ("float32", "default"), ("bfloat16", "default")):
    count = 0
    for sample in samples_for(Tag.VERIFY):
        with contextlib.suppress(NotImplementedError):  # A GPU has no kernel for int8.
            jax.block_until_ready(program(sample, "native", precision)(*arrays_for(sample, dtype)))
            count += 1
    print(f"Ran {count} cases in {dtype} at {precision} precision.")
