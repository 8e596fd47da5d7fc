"""Reads a lowered program, to find sums at any size without running it."""

import contextlib
import math

import jax

_FEW_TERMS = 4  # The gradient of a 2x2 maximum counts its ties, which is exact in any dtype.


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def _operations(parent):
    for region in parent.regions:
        for block in region.blocks:
            for operation in block.operations:
                yield operation.operation
                yield from _operations(operation.operation)


def sums_of_xla(lowered):
    """The sums of floats that are left to XLA, each as its operation's name and its dtype."""
    sums = []
    for operation in _operations(lowered.compiler_ir().operation):
        name = operation.name.removeprefix("stablehlo.")
        adds = any(inner.name == "stablehlo.add" for inner in _operations(operation))
        if name == "reduce" and adds:
            shape = operation.operands[0].type.shape
            terms = math.prod(shape[axis] for axis in operation.attributes["dimensions"])
            adds = terms > _FEW_TERMS and all(shape)
        if name == "scatter" and adds:
            unique = "unique_indices" in operation.attributes
            adds = not (unique and operation.attributes["unique_indices"].value)
        is_product = name in ("dot_general", "convolution")
        if is_product or (adds and name in ("reduce", "reduce_window", "scatter", "all_reduce")):
            sums.append((name, str(operation.results[0].type.element_type)))
    return [(name, dtype) for name, dtype in sums if "f" in dtype]


def narrow_sums(lowered):
    """XLA keeps a product's sum in f32 whatever its result's dtype, but no other sum."""
    return [
        (name, dtype)
        for name, dtype in sums_of_xla(lowered)
        if dtype in ("f16", "bf16") and name not in ("dot_general", "convolution")
    ]


def unordered_sums(lowered):
    """On a CPU, XLA shares out all but a scatter among its threads."""
    return [(name, dtype) for name, dtype in sums_of_xla(lowered) if name != "scatter"]
