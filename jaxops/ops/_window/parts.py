"""A window layer as smaller ops."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core.broadcast import broadcast_against
from jaxops._core.signature import FP8
from jaxops.ops import _dense
from jaxops.ops._attention import attention
from jaxops.ops._math import pool_cells
from jaxops.ops._window.layout import HIERA, SWIN
from jaxops.ops._window.reference import Stages


def applies(x: Any, offset: Any = None, **o: Any) -> bool:
    """An "l2" or "fp8" block alone, on whole windows of a map that is not FP8, has no parts."""
    if not x.size or o["kind"] in (SWIN, HIERA):
        return bool(x.size)
    is_cut = offset is not None or any(o["shift"]) or any(n % o["window"] for n in x.shape[-3:-1])
    return is_cut or x.dtype == FP8 or any(o[stage] for stage in ("features", "low", "merged"))


def in_parts(op: Callable[..., Array], **arguments: Any) -> list[Array]:
    """`op` is that of `window_block`."""
    if arguments["kind"] not in (SWIN, HIERA):
        return _AroundBlock(op, **arguments).run()
    # The kernel chooses a cell's largest value before it rounds. Its gradient must choose alike.
    if arguments["pools"] and arguments["factor_dtype"] == jnp.float32:
        arguments = _in_f32(arguments)
    return by_layers(Stages(**arguments))


def _in_f32(arguments: dict[str, Any]) -> dict[str, Any]:
    floats = (name for name in ("x", "coarse", "matrices") if arguments[name] is not None)
    return arguments | {name: arguments[name].astype("f4") for name in floats}


def by_layers(stages: Stages, int8: bool = False) -> list[Array]:
    """A "swin" or "hiera" block from `linear`, `attention` and `mlp`."""
    x, linear, mlp = stages.x, partial(_dense.linear, int8=int8), partial(_dense.mlp, int8=int8)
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


class _AroundBlock(Stages):
    """Plain JAX, but for the block: that is the op itself, on the whole windows of a padded map.

    All of it is f32, since the fused kernel does not round between its stages either.
    """

    def __init__(self, op: Callable[..., Array], **arguments: Any) -> None:
        super().__init__(**_in_f32(arguments))
        self.op, self.padded_table = op, arguments["table"]

    def block(self, x: Array, coarse: Array | None) -> Array:
        alone = replace(self.layout, features=0, embedded=0, low=0, merged=0)
        wide = self.widen(x, coarse)
        arrays = wide, None, None, self.scales, self.padded_table, *alone.pack(self.weights)
        y = self.op(*arrays, shift=(0, 0), round_output=False, implementation=None, **asdict(alone))
        return self.grid.crop(y)
