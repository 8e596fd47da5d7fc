"""Dense layers, with the norm before and the activation and residual after fused in."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops._core import options, ordering
from jaxops._core.apply import define_op
from jaxops._core.op import Op, Rule
from jaxops._core.selection import Implementation
from jaxops._core.signature import FLOAT_NAMES, Signature, as_typed
from jaxops.ops import _int8
from jaxops.ops._math import ACTIVATIONS, Activation, activate, activation_code, normalize, plus
from jaxops.ops._norm import bias_or_zeros
from jaxops.ops._products import WITHOUT_MATRIX_UNITS, multiply
from jaxops.ops._samples import dense as samples

Norm: TypeAlias = tuple[Float[Array, "k"], Float[Array, "k"] | None]


def _product(x: Array, weight: Array, scale: Array | None, int8: bool, factor_dtype: Any) -> Array:
    if int8:
        rounded = _int8.round_around_zero(weight, 0) if scale is None else weight
        return _int8.round_within_range(x) @ _int8.as_floats(rounded, scale)
    return multiply(jnp.matmul, x, weight, factor_dtype)


def _linear_reference(
    x: Array,
    weight: Array,
    scale: Array | None,
    bias: Array | None,
    norm_scale: Array | None,
    norm_bias: Array | None,
    residual: Array | None,
    activation: int,
    eps: float,
    int8: bool,
    factor_dtype: Any,
) -> Array:
    product = _product(normalize(x, norm_scale, norm_bias, eps), weight, scale, int8, factor_dtype)
    return plus(activate(plus(product, bias), activation), residual)


def _mlp_reference(
    x: Array,
    weight1: Array,
    scale1: Array | None,
    bias1: Array | None,
    weight2: Array,
    scale2: Array | None,
    bias2: Array | None,
    residual: Array | None,
    **first_layer: Any,
) -> Array:
    hidden = _linear_reference(x, weight1, scale1, bias1, residual=None, **first_layer)
    product = _product(hidden, weight2, scale2, first_layer["int8"], first_layer["factor_dtype"])
    return plus(plus(product, bias2), residual)


def _check_terms(sizes: Mapping[str, int], int8: bool, **_: Any) -> dict[str, int]:
    _int8.check_terms(int8, max(sizes["k"], sizes.get("m", 0)))
    return {}


def _is_bare_and_thin(x: Any, weight: Any, is_differentiated: bool, **others: Any) -> bool:
    """Where there is little to fuse, and too little arithmetic to repay the kernel's overheads.

    Under a gradient the kernels stay, since only their sums do not follow the thread count.
    """
    is_fused = others["activation"] or others["int8"] or "norm_scale" in others
    if is_fused or is_differentiated or not x.dtype == weight.dtype == "float32":
        return False
    rows, inputs, size = math.prod(x.shape[:-1]), x.shape[-1], math.prod(weight.shape[-2:])
    tall = rows >= 1024 and inputs <= 64 and size <= 2**12
    short = size >= 2**16 and (rows == 1 or (rows <= 8 and size < 2**18))
    return tall or short


def _fuses_too_little(weight: Any, activation: int, **others: Any) -> bool:
    """Counts a row's elements. The vendor's product takes a bias, ReLU and a residual itself."""
    inputs, outputs = weight.shape[-2:]
    needed = inputs + outputs * (1 + ("residual" in others))
    is_smooth = list(ACTIVATIONS)[activation] not in (None, "relu")
    return 2 * inputs * ("norm_scale" in others) + 2 * outputs * is_smooth < needed


def _has_wide_rows(weight1: Any, weight2: Any, dtype: Any, **_: Any) -> bool:
    widest, hidden = max(weight1.shape[-2], weight2.shape[-1]), weight1.shape[-1]
    return widest > min(hidden, 64 if dtype == "float32" else 96)


_UNDER_A_GRADIENT = Rule(
    "gpu",
    "under a gradient, for which the backward kernel stores as much as plain JAX does",
    lambda is_differentiated, **_: is_differentiated,
)
_FLOATS_OR_CODES = (*FLOAT_NAMES, "int8")
_FUSED = {"norm_scale": "k", "norm_bias": "k", "residual": "*#b n"}

_linear = define_op(
    Op(
        "linear",
        Signature(
            {"x": "*b k", "weight": "k n", "scale": "n", "bias": "n", **_FUSED},
            "*b n",
            optional=("scale", "bias", *_FUSED),
            dtypes={"weight": _FLOATS_OR_CODES},
            derive=_check_terms,
        ),
        _linear_reference,
        samples.LINEAR,
        rules=[
            Rule(
                "cpu",
                "for a thin f32 product with no norm, activation or gradient: 1,024 rows or more "
                "by a weight of at most 64 inputs and 2^12 elements, up to 8 rows by one of 2^16 "
                "to 2^18, or one row by a larger one",
                _is_bare_and_thin,
            ),
            WITHOUT_MATRIX_UNITS,
            _UNDER_A_GRADIENT,
            Rule(
                "gpu",
                "beyond 2^16 weights, where the vendor's tuned product outweighs any fusion",
                lambda weight, **_: math.prod(weight.shape[-2:]) > 2**16,
            ),
            Rule(
                "gpu",
                "where the passes of a norm and of GELU or SiLU would not double the bytes moved",
                _fuses_too_little,
            ),
        ],
        gpu_gain="since it spares the passes of the norm and the activation",
        multiplies=True,
        gpu_factors=("weight",),
    )
)

_mlp = define_op(
    Op(
        "mlp",
        Signature(
            {
                "x": "*b k",
                "weight1": "k m",
                "scale1": "m",
                "bias1": "m",
                "weight2": "m n",
                "scale2": "n",
                "bias2": "n",
                **_FUSED,
            },
            "*b n",
            optional=("scale1", "bias1", "scale2", "bias2", *_FUSED),
            dtypes=dict.fromkeys(("weight1", "weight2"), _FLOATS_OR_CODES),
            derive=_check_terms,
        ),
        _mlp_reference,
        samples.MLP,
        rules=[
            WITHOUT_MATRIX_UNITS,
            _UNDER_A_GRADIENT,
            Rule(
                "gpu",
                "beyond 96 inputs or outputs (64 in f32), where too few rows share a reading of "
                "the weights, or with fewer hidden channels than either",
                _has_wide_rows,
            ),
        ],
        gpu_gain="since it never stores the hidden layer",
        multiplies=True,
        gpu_factors=("weight1", "weight2"),
    )
)


def _scale_and_bias(op: str, norm: Norm | None) -> tuple[Array | None, Array | None]:
    if norm is None:
        return None, None
    scale, bias = options.two(op, "norm", norm)
    if scale is None:
        raise TypeError(f"{op}: `norm` must be (scale, bias), but its scale is None.")
    return scale, bias_or_zeros(op, scale, bias)


def _weight_and_scale(op: str, name: str, weight: Any, int8: bool) -> tuple[Array, Array | None]:
    if not isinstance(weight, _int8.Int8Weight):
        return as_typed(op, name, weight, FLOAT_NAMES), None
    if not options.flag(op, "int8", int8):
        raise ValueError(f"{op}: `{name}` comes from `nn.pack_int8`, so it needs `int8=True`.")
    return _int8.as_operands(weight)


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
      activation: "gelu" (the erf form), "gelu_tanh" (the default of `jax.nn.gelu`), "relu",
        "silu" or none.
      norm: The (scale, bias) of a layer norm over `k`, whose bias may be `None`.
      eps: That norm's epsilon.
      residual: Added last. Its batch axes broadcast to those of `x`.
      int8: Rounds each row of inputs and each column of `weight` to 8 bits, on a scale of its own.
        That is faster on a CPU, and changes the product by about 1%. A GPU has no kernel for it.
    """
    return _linear(
        x,
        *_weight_and_scale("linear", "weight", weight, int8),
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
        *_weight_and_scale("mlp", "weight1", weight1, int8),
        bias1,
        *_weight_and_scale("mlp", "weight2", weight2, int8),
        bias2,
        *_scale_and_bias("mlp", norm),
        residual,
        activation=activation_code("mlp", activation),
        eps=options.real("mlp", "eps", eps, 0),
        int8=options.flag("mlp", "int8", int8),
        implementation=implementation,
    )
