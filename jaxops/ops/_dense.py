"""Dense layers, with the norm before and the activation and residual after fused in."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops._core import options, ordering
from jaxops._core.op import define_op
from jaxops._core.plan import Preference
from jaxops._core.selection import Implementation
from jaxops.ops import _int8
from jaxops.ops._math import (
    Activation,
    activate,
    activation_code,
    in_dtype_of_weight,
    normalize,
    partial_sum_floats,
    plus,
    row_floats,
)

Norm: TypeAlias = tuple[Float[Array, "k"], Float[Array, "k"]]

_WIDEST_GPU_MLP = 192  # The last of `MlpWidths` in ffi/gpu/instances.h.


def _product(x: Array, weight: Array, int8: bool) -> Array:
    if int8:
        return _int8.round_within_range(x) @ _int8.round_around_zero(weight.astype(x.dtype), 0)
    return in_dtype_of_weight(jnp.matmul, x, weight)


def _linear_reference(
    x: Array,
    weight: Array,
    bias: Array | None,
    norm_scale: Array | None,
    norm_bias: Array | None,
    residual: Array | None,
    activation: int,
    eps: float,
    int8: bool,
) -> Array:
    product = _product(normalize(x, norm_scale, norm_bias, eps), weight, int8)
    return plus(activate(plus(product, bias), activation), residual)


def _mlp_reference(
    x: Array,
    weight1: Array,
    bias1: Array | None,
    weight2: Array,
    bias2: Array | None,
    residual: Array | None,
    **first_layer: Any,
) -> Array:
    hidden = _linear_reference(x, weight1, bias1, residual=None, **first_layer)
    return plus(plus(_product(hidden, weight2, first_layer["int8"]), bias2), residual)


def _check_terms(sizes: Mapping[str, int], int8: bool, **_: Any) -> dict[str, int]:
    _int8.check_terms(int8, max(sizes["k"], sizes.get("m", 0)))
    return {}


def _is_bare_and_thin(x: Any, weight: Any, activation: int, **others: Any) -> bool:
    """Where there is little to fuse, and too little arithmetic to repay the kernel's overheads."""
    if (
        not x.dtype == weight.dtype == "float32"
        or activation
        or others["int8"]
        or "norm_scale" in others
    ):
        return False
    rows, inputs, size = math.prod(x.shape[:-1]), x.shape[-1], math.prod(weight.shape[-2:])
    tall = rows >= 1024 and inputs <= 64 and size <= 2**12
    short = size >= 2**16 and (rows == 1 or (rows <= 8 and size < 2**18))
    return tall or short


def _is_large(weight: Any, **_: Any) -> bool:
    """Where a product may be bound by its arithmetic, and not by the traffic that fusing saves."""
    return math.prod(weight.shape[-2:]) > 2**16


def _is_too_wide_to_fuse(x: Any, weight2: Any, **_: Any) -> bool:
    return max(x.shape[-1], weight2.shape[-1]) > _WIDEST_GPU_MLP


def _linear_workspace(role: str, x: Any, weight: Any, activation: int, **others: Any) -> int:
    """See ffi/ops/dense/gpu_backward.cu."""
    if role == "forward":
        return 0
    k, n = weight.shape[-2:]
    for_norm = row_floats(k, x.dtype) + 2 * row_floats(k, "f4") if "norm_scale" in others else 0
    for_activation = row_floats(n, x.dtype) if activation else 0
    return for_norm + for_activation + partial_sum_floats(math.prod(x.shape[:-1]), k, n)


def _mlp_workspace(role: str, x: Any, weight1: Any, weight2: Any, **others: Any) -> int:
    hidden = row_floats(weight2.shape[-2], x.dtype)
    if role == "forward":
        return hidden if _is_too_wide_to_fuse(x, weight2) else 0
    return hidden + _linear_workspace(role, x, weight1, **others | {"activation": 0})


_FUSED = {"norm_scale": "k", "norm_bias": "k", "residual": "*#b n"}
_INT8 = Preference("in int8", lambda int8, **_: int8)
_SHARED: dict[str, Any] = {
    "output": "*b n",
    "derive": _check_terms,
    "has_backward": True,
    "backward_limits": {"cpu": _INT8, "gpu": _INT8},
}

_linear = define_op(
    "linear",
    inputs={"x": "*b k", "weight": "k n", "bias": "n", **_FUSED},
    optional=("bias", *_FUSED),
    reference=_linear_reference,
    prefer_reference={
        "cpu": Preference("for some thin f32 products", _is_bare_and_thin, forward_only=True),
        "gpu": Preference(
            "for large weights, and in int8", lambda int8, **o: int8 or _is_large(**o)
        ),
    },
    factors=("weight",),
    gpu_workspace=_linear_workspace,
    **_SHARED,
)

_mlp = define_op(
    "mlp",
    inputs={"x": "*b k", "weight1": "k m", "bias1": "m", "weight2": "m n", "bias2": "n", **_FUSED},
    optional=("bias1", "bias2", *_FUSED),
    reference=_mlp_reference,
    prefer_reference={
        "gpu": Preference(
            f"beyond {_WIDEST_GPU_MLP} channels, and in int8",
            lambda int8, **o: int8 or _is_too_wide_to_fuse(**o),
        )
    },
    factors=("weight1", "weight2"),
    gpu_workspace=_mlp_workspace,
    **_SHARED,
)


def _scale_and_bias(op: str, norm: Norm | None) -> tuple[Array | None, Array | None]:
    if norm is None:
        return None, None
    scale, bias = options.two(op, "norm", norm)
    if scale is None or bias is None:
        raise TypeError(f"{op}: `norm` must be two arrays, (scale, bias), but holds None.")
    return scale, bias


def linear(
    x: Float[Array, "*b k"],
    weight: Float[Array, "k n"],
    bias: Float[Array, "n"] | None = None,
    *,
    activation: Activation = None,
    norm: Norm | None = None,
    eps: float = 1e-6,
    residual: Float[Array, "*#b n"] | None = None,
    int8: bool = False,
    implementation: Implementation = None,
) -> Float[Array, "*b n"]:
    """Computes `activation(layer_norm(x) @ weight + bias) + residual` in one pass.

    Args:
      activation: "gelu" (the erf form), "relu", "silu" or none.
      norm: The (scale, bias) of a layer norm over `k`. Without it, `x` is used as it is.
      eps: That norm's epsilon.
      residual: Added last. Its batch axes broadcast to those of `x`.
      int8: Rounds each row of inputs and each column of `weight` to 8 bits, on a scale of its own.
        That is faster on a CPU, and changes the product by about 1%. A GPU has no kernel for it.
      implementation: "native" (never falls back), "reference", or the best.
    """
    return _linear(
        x,
        weight,
        bias,
        *_scale_and_bias("linear", norm),
        residual,
        activation=activation_code("linear", activation),
        eps=options.real("linear", "eps", eps, 0),
        int8=options.flag("linear", "int8", int8),
        implementation=implementation,
    )


ordering.multiply_with(partial(linear, implementation="native"))


def mlp(
    x: Float[Array, "*b k"],
    weight1: Float[Array, "k m"],
    bias1: Float[Array, "m"] | None,
    weight2: Float[Array, "m n"],
    bias2: Float[Array, "n"] | None,
    *,
    activation: Activation = "gelu",
    norm: Norm | None = None,
    eps: float = 1e-6,
    residual: Float[Array, "*#b n"] | None = None,
    int8: bool = False,
    implementation: Implementation = None,
) -> Float[Array, "*b n"]:
    """Computes `activation(layer_norm(x) @ weight1 + bias1) @ weight2 + bias2 + residual`.

    The hidden layer is never stored, except on a GPU: while the gradient is worked out, or if `k`
    or `n` is over 192. The keywords are those of `linear`; a pre-norm MLP is
    `mlp(x, ..., norm=(scale, bias), residual=x)`.
    """
    return _mlp(
        x,
        weight1,
        bias1,
        weight2,
        bias2,
        *_scale_and_bias("mlp", norm),
        residual,
        activation=activation_code("mlp", activation),
        eps=options.real("mlp", "eps", eps, 0),
        int8=options.flag("mlp", "int8", int8),
        implementation=implementation,
    )
