"""The stages before and after a window block, each by itself.

With `fp8`, which is the default if the map or a weight is FP8, they round as an "fp8" layer does.
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.op import Rule
from jaxops._core.selection import Implementation
from jaxops._core.signature import FP8, as_array
from jaxops.ops._samples import window as samples
from jaxops.ops._window.declare import check, declare, pack
from jaxops.ops._window.layout import FP8_KIND, L2, Layout, Pair

_FINE, _COARSE = "*b h w c", "*b y x low"
_TILE = 8  # The side of the squares that the kernel takes.


def _has_nothing_to_round(dtype: Any, kind: int, is_differentiated: bool, **_: Any) -> bool:
    """Under a gradient the kernels stay, since only their sums are in a fixed order."""
    return dtype == "float32" and kind != FP8_KIND and not is_differentiated


_IN_F32 = Rule(
    "cpu",
    "in f32 with no gradient, where the kernel's transposes cost more than it fuses",
    _has_nothing_to_round,
)
_ONE_PRODUCT = Rule(
    "gpu",
    "under a gradient or without FP8, where it is little more than one product",
    lambda kind, is_differentiated, **_: kind != FP8_KIND or is_differentiated,
)
_stage = partial(
    declare,
    rules=[_IN_F32, _ONE_PRODUCT],
    gpu_gain="for FP8, since plain JAX holds those values in f32",
)
_patch_merge = _stage("patch_merge", {"x": _FINE}, ("merged",), samples.PATCH_MERGE)
_patch_expand = _stage(
    "patch_expand", {"coarse": _COARSE, "x": _FINE}, ("out",), samples.PATCH_EXPAND, ("x",)
)
_token_embed = _stage("token_embed", {"x": _FINE}, ("out",), samples.TOKEN_EMBED)


def _kind(op: str, fp8: bool | None, x: Array, weight: Array) -> int:
    if fp8 is None:
        fp8 = FP8 in (x.dtype, as_array(op, "weight", weight).dtype)
    if not options.flag(op, "fp8", fp8) and x.dtype == FP8:
        raise TypeError(f"{op}: `x` is FP8, so `fp8` cannot be False.")
    return FP8_KIND if fp8 else L2


def _run(op: Callable, maps: tuple, pairs: dict[str, Pair], layout: Layout, choice: Any) -> Array:
    packed = pack(layout, None, pairs)[:2]
    return op(
        *maps, *packed, shift=(0, 0), round_output=False, implementation=choice, **asdict(layout)
    )


def patch_merge(
    x: Float[Array, "*b h w c"],
    weight: Float[Array, "4*c m"],
    bias: Float[Array, "m"] | None = None,
    *,
    fp8: bool | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*b h/2 w/2 m"]:
    """Joins each 2x2 cell's tokens, in row order, and applies a dense layer.

    Args:
      fp8: Whether to round the factors to FP8, and the result too, after a clip to ±6.28125. True
        unless given if `x` or `weight` is FP8.
    """
    op = "patch_merge"
    c = check(op, x=(as_array(op, "x", x), _FINE))["c"]
    weight = as_array(op, "weight", weight)
    m = check(op, weight=(weight, f"{4 * c} m"), bias=(bias, "m"))["m"]
    layout = Layout(_kind(op, fp8, x, weight), _TILE, c, c, merged=m)
    return _run(_patch_merge, (x,), {"merge": (weight, bias)}, layout, implementation)


def patch_expand(
    x: Float[Array, "*b h w low"],
    skip: Float[Array, "*b 2*h 2*w c"] | None,
    weight: Float[Array, "low 4*c"],
    bias: Float[Array, "4*c"] | None = None,
    *,
    fp8: bool | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*b 2*h 2*w c"]:
    """Makes a 2x2 cell of each token, in row order, with a dense layer, and adds `skip` if given.

    Args:
      fp8: Whether to round the factors and their product to FP8, and the sum to f16. True unless
        given if `x` or `weight` is FP8. An FP8 `x` gives an f16 result.
    """
    op = "patch_expand"
    x, weight = as_array(op, "x", x), as_array(op, "weight", weight)
    sizes = check(op, x=(x, _COARSE), weight=(weight, "low 4c"), bias=(bias, "4c"))
    c, rest = divmod(sizes["4c"], 4)
    if rest:
        raise ValueError(f"{op}: `weight` must have 4 * c outputs, got {sizes['4c']}.")
    check(op, x=(x, _COARSE), skip=(skip, f"*b {2 * sizes['y']} {2 * sizes['x']} {c}"))
    if skip is not None and skip.dtype != x.dtype:
        raise TypeError(f"{op}: `skip` must have the dtype of `x`, {x.dtype}, got {skip.dtype}.")
    layout = Layout(_kind(op, fp8, x, weight), _TILE, c, c, low=sizes["low"])
    return _run(_patch_expand, (x, skip), {"expand": (weight, bias)}, layout, implementation)


def token_embed(
    x: Float[Array, "*b h w features"],
    weight: Float[Array, "features e"],
    bias: Float[Array, "e"] | None = None,
    *,
    second: Pair | None = None,
    fp8: bool | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*b h w c"]:
    """Computes `relu(x @ weight + bias)` for each token of a map.

    Args:
      second: The (weight, bias) of one more layer, with no activation after it.
      fp8: Whether to round the factors to FP8, and the result to f16. True unless given if `x` or
        `weight` is FP8. An FP8 `x` gives an f16 result.
    """
    op = "token_embed"
    x, weight = as_array(op, "x", x), as_array(op, "weight", weight)
    pairs, arrays = {"embed1": (weight, bias)}, {"weight": (weight, "f e"), "bias": (bias, "e")}
    if second is not None:
        last, last_bias = pairs["embed2"] = options.two(op, "second", second)
        last = as_array(op, "second_weight", last)
        arrays |= {"second_weight": (last, "e c"), "second_bias": (last_bias, "c")}
    sizes = check(op, x=(x, "*b h w f"), **arrays)
    c, embedded = (sizes["e"], 0) if second is None else (sizes["c"], sizes["e"])
    layout = Layout(_kind(op, fp8, x, weight), _TILE, c, c, sizes["f"], embedded)
    return _run(_token_embed, (x,), pairs, layout, implementation)
