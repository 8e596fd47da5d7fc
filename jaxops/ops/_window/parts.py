"""A window layer from smaller ops, for what its kernels do not take or are slow at."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.broadcast import broadcast_against
from jaxops._core.signature import FP8
from jaxops.ops._attention import attention
from jaxops.ops._dense import linear, mlp
from jaxops.ops._math import pool_cells
from jaxops.ops._window.layout import FP8_KIND, GPU_F32_CHANNELS, HIERA, SWIN
from jaxops.ops._window.reference import Stages

# The backward kernel keeps a tile's scores, and a sum of every weight's gradient, in cache.
_BACKWARD_WINDOW, _BACKWARD_WEIGHTS = 16, 2**20


def _in_f32(arguments: dict[str, Any]) -> dict[str, Any]:
    floats = (name for name in ("x", "coarse", "matrices") if arguments[name] is not None)
    return arguments | {name: arguments[name].astype("f4") for name in floats}


def in_parts(**arguments: Any) -> list[Array]:
    """A "swin" or "hiera" block from `linear`, `attention` and `mlp`. Others are plain JAX."""
    x = arguments["x"]
    if arguments["kind"] not in (SWIN, HIERA) or not x.size:
        return Stages(**_in_f32(arguments)).run()
    stages = Stages(**arguments)
    layout, weights, grid = stages.layout, stages.weights, stages.grid
    norm1, norm2 = ({"norm": weights[name], "eps": layout.eps} for name in ("norm1", "norm2"))

    qkv = grid.cut(grid.pad(linear(x, *weights["qkv"], **norm1), "constant"))
    inside = grid.within(1).reshape(*qkv.shape[:3], 1)
    qkv = jnp.where(inside, qkv, broadcast_against(weights["qkv"][1], qkv).astype(x.dtype))
    keys = grid.keys() if layout.kind == SWIN else None
    attended = stages.join(attention(*stages.split(qkv), bias=stages.table, key_valid=keys))
    x = pool_cells(linear(x, *weights["shortcut"], **norm1)) if layout.pools else x
    layers = *weights["up"], *weights["down"]
    if stages.scales is None:
        x = linear(attended, *weights["projection"], residual=x)
        return [mlp(x, *layers, residual=x, **norm2)]
    x = stages.add(x, linear(attended, *weights["projection"]), 0)
    return [stages.add(x, mlp(x, *layers, **norm2), 1)]


def _is_large(window: int, matrices: Any, **_: Any) -> bool:
    return window > _BACKWARD_WINDOW or matrices.shape[-2] * matrices.shape[-1] > _BACKWARD_WEIGHTS


def is_beyond_backward(x: Any, offset: Any = None, **o: Any) -> bool:
    """The backward kernel takes a block alone, in which no token is the reflection of another."""
    if (
        _is_large(**o)
        or x.dtype == FP8
        or any(o[k] for k in ("pools", "features", "low", "merged"))
    ):
        return True
    is_cut = offset is not None or any(o["shift"]) or any(n % o["window"] for n in x.shape[-3:-1])
    return is_cut and o["kind"] not in (SWIN, HIERA)


class _AroundBlock(Stages):
    """Plain JAX, but for the block: that is the op itself, on the whole windows of a padded map."""

    def __init__(self, op: Callable[..., Array], **arguments: Any) -> None:
        super().__init__(**_in_f32(arguments))
        self.op, self.padded_table = op, arguments["table"]
        stays = self.layout.kind != FP8_KIND and self.layout.channels > GPU_F32_CHANNELS
        self.dtype = arguments["x"].dtype if stays else "f4"

    def block(self, x: Array, coarse: Array | None) -> Array:
        alone = replace(self.layout, features=0, embedded=0, low=0, merged=0)
        wide = self.widen(x, coarse).astype(self.dtype)
        arrays = wide, None, None, self.scales, self.padded_table, *alone.pack(self.weights)
        y = self.op(*arrays, shift=(0, 0), round_output=False, implementation=None, **asdict(alone))
        return self.grid.crop(y.astype("f4"))


def for_backward(op: Callable[..., Array], **arguments: Any) -> list[Array]:
    """A layer that `is_beyond_backward`, from ops that are not. `op` is `window_block`'s."""
    if arguments["pools"]:  # As in the kernel, a cell's largest value is chosen before rounding.
        return in_parts(**_in_f32(arguments))
    if arguments["kind"] in (SWIN, HIERA) or _is_large(**arguments):
        return in_parts(**arguments)
    return _AroundBlock(op, **arguments).run()
