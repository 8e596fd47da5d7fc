"""Usage: exercise DTYPE PRECISION [--rehearse]. Runs every kernel once, for a sanitizer."""

import os

# Each buffer gets an allocation of its own, or an overrun would land in JAX's pool unseen.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"

import sys
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxops._core.apply import registered_ops, samples_for
from jaxops._core.samples import Sample, Tag
from jaxops.cli._verify import arrays_for, program

dtype, precision, *rehearses = sys.argv[1:]


def prepare(sample: Sample) -> tuple | None:
    arrays = arrays_for(sample, dtype)
    try:
        return program(sample, "native", precision).lower(*arrays).compile(), arrays
    except NotImplementedError:  # A GPU has no kernel for int8.
        return None


# Those that a default can take come first, in case the time runs out.
samples = sorted(samples_for(Tag.VERIFY), key=lambda x: not registered_ops()[x.op].gpu_gain)
samples = samples[:1] if rehearses else samples
with ThreadPoolExecutor(4) as pool:
    for sample, prepared in zip(samples, pool.map(prepare, samples), strict=True):
        if prepared:
            jax.block_until_ready(prepared[0](*prepared[1]))
            print(f"- Ran {sample} in {dtype} at {precision} precision.")
