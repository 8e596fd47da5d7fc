"""Normalisations of the last axis."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, as_array
from jaxops.ops._math import ACTIVATIONS, normalize
from jaxops.ops._samples import norm as samples


def _layer_norm_reference(x: Array, scale: Array, bias: Array, eps: float, gelu: bool) -> Array:
    return ACTIVATIONS["gelu" if gelu else None](normalize(x, scale, bias, eps))


_layer_norm = define_op(
    Op(
        "layer_norm",
        Signature({"x": "*b c", "scale": "c", "bias": "c"}, "*b c"),
        _layer_norm_reference,
        samples.LAYER_NORM,
    )
)

_softmax = define_op(
    Op("softmax", Signature({"x": "*b c"}, "*b c"), jax.nn.softmax, samples.SOFTMAX)
)


def bias_or_zeros(op: str, scale: Array, bias: Array | None) -> Any:
    """A norm's bias. The kernels always add one, since that costs them nothing."""
    return np.zeros(as_array(op, "scale", scale).shape, np.float32) if bias is None else bias


def layer_norm(
    x: Float[Array, "*b c"],
    scale: Float[Array, "c"],
    bias: Float[Array, "c"] | None = None,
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
        bias_or_zeros("layer_norm", scale, bias),
        eps=options.real("layer_norm", "eps", eps, 0),
        gelu=options.flag("layer_norm", "gelu", gelu),
        implementation=implementation,
    )


def softmax(
    x: Float[Array, "*b c"], *, implementation: Implementation = None
) -> Float[Array, "*b c"]:
    """Softmax over the last axis. A row that is all -inf gives NaN, as `jax.nn.softmax` does."""
    return _softmax(x, implementation=implementation)
