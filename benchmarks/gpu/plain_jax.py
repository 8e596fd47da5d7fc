"""The ops as a JAX user would write them: products in the activations' dtype."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import ops
from jaxops._core.choices import Choices, applying
from jaxops._core.device import Device
from jaxops.ops._math import ACTIVATIONS, partition, pool_cells, unpartition


def layer_norm(x: Any, scale: Any, bias: Any, eps: float = 1e-6) -> Any:
    return (jax.nn.standardize(x.astype("f4"), epsilon=eps) * scale + bias).astype(x.dtype)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    activation: Any = None,
    norm: Any = None,
    eps: float = 1e-6,
    residual: Any = None,
    int8: bool = False,
) -> Any:
    assert not int8
    y = (x if norm is None else layer_norm(x, *norm, eps)) @ weight.astype(x.dtype)
    y = ACTIVATIONS[activation](y if bias is None else y + bias.astype(x.dtype))
    return y if residual is None else y + residual


def mlp(
    x: Any, weight1: Any, bias1: Any, weight2: Any, bias2: Any, residual: Any, **first: Any
) -> Any:
    hidden = linear(x, weight1, bias1, **{"activation": "gelu"} | first)
    return linear(hidden, weight2, bias2, residual=residual)


def conv2d(
    x: Any,
    kernel: Any,
    bias: Any = None,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    position: Any = 0.0,
) -> Any:
    y = lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    return (y + (0.0 if bias is None else bias) + position).astype(x.dtype)


def patch_embed(pixels: Any, kernel: Any, bias: Any = None, **options: Any) -> Any:
    return conv2d(pixels, kernel, bias, **{"stride": 4, "padding": 3} | options)


def attention(
    implementation: Any, q: Any, k: Any, v: Any, key_valid: Any = None, **options: Any
) -> Any:
    if key_valid is not None:
        options["mask"] = jnp.asarray(key_valid)[..., None, None, :]
    if q.shape[-1] == v.shape[-1]:
        return jax.nn.dot_product_attention(q, k, v, **options, implementation=implementation)
    if implementation == "cudnn":
        raise NotImplementedError("JAX gives cuDNN only values that are as wide as the keys.")
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k, preferred_element_type="f4")
    weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5, where=options.pop("mask", None))
    assert not options
    return jnp.einsum("...hqk,...khe->...qhe", weights.astype(v.dtype), v)


def window_attention(
    implementation: Any,
    qkv: Any,
    window: Any,
    pad: Any = None,
    pool_queries: bool = False,
    int8: bool = False,
) -> Any:
    assert not int8
    rows, columns = (window, window) if isinstance(window, int) else window
    windows = lax.collapse(jax.vmap(lambda x: partition(x, rows, columns, pad))(qkv), 0, 2)
    q, k, v = jnp.moveaxis(windows, 3, 0)
    q = jax.vmap(pool_cells)(q) if pool_queries else q
    out = attention(implementation, *(lax.collapse(x, 1, 3) for x in (q, k, v)))
    size = [n // (1 + pool_queries) for n in qkv.shape[1:3]]
    return jax.vmap(lambda x: unpartition(x, *size))(out.reshape(len(qkv), -1, *q.shape[1:]))


class _AlwaysPlain(Choices):
    def _look_up(self, *_: Any) -> str:
        return "plain"


def without_kernels(function: Callable) -> Callable:
    """Its ops are their references, with products in the activations' dtype."""

    def run(*arguments: Any, **options: Any) -> Any:
        with applying(_AlwaysPlain(Device.default(), {})):
            return function(*arguments, **options)

    return run


def _as_an_op(function: Callable) -> Callable:
    """It takes an `implementation`, which layers pass on."""
    return lambda *arguments, implementation=None, **options: function(*arguments, **options)


def namespace(implementation: Any) -> SimpleNamespace:
    """A stand-in for `jaxops.ops`, whose attention is JAX's "xla" or "cudnn"."""
    # The other ops' references are already what one would write.
    others = {name: without_kernels(getattr(ops, name)) for name in ops.__all__}
    own = {
        "layer_norm": layer_norm,
        "linear": linear,
        "mlp": mlp,
        "conv2d": conv2d,
        "patch_embed": patch_embed,
        "attention": partial(attention, implementation),
        "window_attention": partial(window_attention, implementation),
    }
    return SimpleNamespace(**others | {name: _as_an_op(function) for name, function in own.items()})
