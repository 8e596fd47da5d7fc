"""The image encoder: the Hiera backbone and the neck."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core.broadcast import widened
from jaxops._core.pytree import pytree, static
from jaxops.models.sam2._types import Sam2Features
from jaxops.nn._layers import Conv2d, LayerNorm, Linear, Mlp
from jaxops.nn._resize import bicubic_matrix

# The first blocks' activations are far larger than a CPU's cache: 150 MB for one `qkv`. Taking
# this many rows of tokens through all of those blocks at a time keeps them in it.
_BAND = 32
# One kernel beats four for a block that does not pool, up to these.
_FUSED_WINDOW, _FUSED_CHANNELS = 8, 256


@pytree
class Stem:
    """Patch embedding, plus a smooth position map and one that repeats in each window."""

    projection: Conv2d
    background: Float[Array, "gh gw c"]
    window: Float[Array, "side side c"]

    def _position(self, h: int, w: int) -> Array:
        # Both maps are mixtures of a few full-width rows, so their sum is one thin product.
        side, channels = self.window.shape[1:]
        across = bicubic_matrix(self.background.shape[1], w)
        smooth = jnp.einsum("xj,ijc->ixc", across, widened(self.background), precision="highest")
        rows = jnp.concatenate([smooth, widened(self.window)[:, np.arange(w) % side]])
        repeat = np.eye(side, dtype=np.float32)[np.arange(h) % side]
        mixture = jnp.concatenate([bicubic_matrix(len(smooth), h), repeat], 1)
        return ops.linear(mixture, rows.reshape(len(rows), -1)).reshape(h, w, channels)

    def __call__(self, pixels: Array) -> Array:
        conv = self.projection
        return ops.patch_embed(
            pixels,
            conv.kernel,
            conv.bias,
            stride=conv.stride,
            padding=conv.padding,
            position=self._position(*(size // conv.stride for size in pixels.shape[-3:-1])),
        )


@pytree
class HieraBlock:
    """Pre-norm attention and MLP. One with a `shortcut` starts a stage, and halves the map."""

    attention_norm: LayerNorm
    qkv: Linear
    projection: Linear
    mlp_norm: LayerNorm
    mlp: Mlp
    shortcut: Linear | None
    heads: int = static()
    window: int | None = static()  # None for global attention.
    int8: bool = static(default=False)

    def _packed(self, window: int) -> ops.WindowWeights:
        up, down = self.mlp.layers
        return ops.pack_window_weights(
            kind="hiera",
            window=window,
            heads=self.heads,
            norm1=(self.attention_norm.scale, self.attention_norm.bias),
            qkv=(self.qkv.weight, self.qkv.bias),
            projection=(self.projection.weight, self.projection.bias),
            norm2=(self.mlp_norm.scale, self.mlp_norm.bias),
            up=(up.weight, up.bias),
            down=(down.weight, down.bias),
            eps=self.attention_norm.eps,
        )

    def __call__(self, x: Float[Array, "*b h w c"]) -> Array:
        is_narrow = self.shortcut is None and x.shape[-1] <= _FUSED_CHANNELS
        if is_narrow and not self.int8 and self.window and self.window <= _FUSED_WINDOW:
            return ops.window_block(x, self._packed(self.window))
        skip = x
        if self.shortcut is not None:
            skip = ops.max_pool2(self.shortcut(x, norm=self.attention_norm, int8=self.int8))
        packed = (3, self.heads, skip.shape[-1] // self.heads)
        attended = ops.window_attention(
            self.qkv(x, norm=self.attention_norm, int8=self.int8).reshape(*x.shape[:-1], *packed),
            self.window or (x.shape[-3], x.shape[-2]),
            pad=self.qkv.bias.reshape(packed),  # Hiera pads with zeros between the norm and `qkv`.
            pool_queries=self.shortcut is not None,
            int8=self.int8 and self.window is None,  # Nearly all of the scores.
        )
        x = self.projection(attended.reshape(skip.shape), residual=skip, int8=self.int8)
        return self.mlp(x, norm=self.mlp_norm, residual=x, int8=self.int8)


_Step: TypeAlias = tuple[HieraBlock, Linear | None]  # With the neck's layer, if it ends a stage.


@pytree
class ImageEncoder:
    """`laterals` are the neck's layers, finest first. `reductions` narrow the first two."""

    stem: Stem
    stages: tuple[tuple[HieraBlock, ...], ...]
    laterals: tuple[Linear, ...]
    reductions: tuple[Linear, Linear]

    def with_int8(self, int8: bool) -> "ImageEncoder":
        stages = (tuple(replace(block, int8=int8) for block in stage) for stage in self.stages)
        return replace(self, stages=tuple(stages))

    def __call__(self, pixels: Array) -> Sam2Features:
        folded = (a.then(b) for a, b in zip(self.laterals, self.reductions, strict=False))
        steps = [
            (block, lateral if index == len(stage) - 1 else None)
            for stage, lateral in zip(self.stages, (*folded, *self.laterals[2:]), strict=True)
            for index, block in enumerate(stage)
        ]
        x = self.stem(pixels)
        local = _count_band_local(steps, x.shape[-3])
        x, early = _in_bands(partial(_run, steps[:local]), x) if local else (x, [])
        maps = early + _run(steps[local:], x)[1]
        return Sam2Features(maps[0], maps[1], ops.upsample_add(maps[2], maps[3]))


def _run(steps: Sequence[_Step], x: Array) -> tuple[Array, list[Array]]:
    maps = []
    for block, lateral in steps:
        # A block that pools would keep six times its input for a gradient, so it runs again.
        x = (jax.checkpoint(HieraBlock.__call__) if block.shortcut else HieraBlock.__call__)(
            block, x
        )
        if lateral is not None:
            maps.append(lateral(x))
    return x, maps


def _count_band_local(steps: Sequence[_Step], rows: int) -> int:
    """How many of the first blocks to run in bands: those whose windows never cross one."""
    if jax.default_backend() != "cpu" or rows % _BAND or rows == _BAND:
        return 0
    band = _BAND
    for count, (block, _) in enumerate(steps):
        if block.window is None or band % block.window:
            return count
        band //= 1 if block.shortcut is None else 2
    return len(steps)


def _in_bands(function: Callable[[Array], Any], x: Array) -> Any:
    """Applies a function from a map to maps, one band of rows at a time."""
    axis = x.ndim - 3
    bands = x.reshape(*x.shape[:axis], x.shape[axis] // _BAND, _BAND, *x.shape[-2:])
    results = lax.map(function, jnp.moveaxis(bands, axis, 0))
    return jax.tree.map(lambda y: lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2), results)
