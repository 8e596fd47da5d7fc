"""Normalisations of the last axis."""

import math
from typing import Any

import jax
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.op import define_op
from jaxops._core.selection import Implementation
from jaxops.ops._math import ACTIVATIONS, normalize, partial_sum_floats, row_floats


def _layer_norm_reference(x: Array, scale: Array, bias: Array, eps: float, gelu: bool) -> Array:
    return ACTIVATIONS["gelu" if gelu else None](normalize(x, scale, bias, eps))


def _workspace(role: str, x: Any, gelu: bool, **_: Any) -> int:
    """See ffi/ops/norm/gpu_backward.cu."""
    if role == "forward":
        return 0
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    return (1 + gelu) * row_floats(width, "f4") + partial_sum_floats(rows, 1, width)


_layer_norm = define_op(
    "layer_norm",
    inputs={"x": "*b c", "scale": "c", "bias": "c"},
    output="*b c",
    reference=_layer_norm_reference,
    has_backward=True,
    gpu_workspace=_workspace,
)

_softmax = define_op("softmax", inputs={"x": "*b c"}, output="*b c", reference=jax.nn.softmax)


def layer_norm(
    x: Float[Array, "*b c"],
    scale: Float[Array, "c"],
    bias: Float[Array, "c"],
    *,
    eps: float = 1e-6,
    gelu: bool = False,
    implementation: Implementation = None,
) -> Float[Array, "*b c"]:
    """Computes `(x - mean) / sqrt(variance + eps) * scale + bias` over the last axis.

    The variance is the biased one. With `gelu`, the erf form of GELU follows.
    """
    return _layer_norm(
        x,
        scale,
        bias,
        eps=options.real("layer_norm", "eps", eps, 0),
        gelu=options.flag("layer_norm", "gelu", gelu),
        implementation=implementation,
    )


def softmax(
    x: Float[Array, "*b c"], *, implementation: Implementation = None
) -> Float[Array, "*b c"]:
    """Softmax over the last axis. A row that is all -inf gives NaN, as `jax.nn.softmax` does."""
    return _softmax(x, implementation=implementation)
