"""The image encoder: the Hiera backbone and the neck."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops import ops
from jaxops.models.sam2._types import Sam2Features
from jaxops.nn._layers import Conv2d, LayerNorm, Linear, Mlp
from jaxops.nn._pytree import pytree, static


def _bicubic_matrix(source: int, target: int) -> np.ndarray:
    """PyTorch's bicubic resize: a = -0.75, half-pixel centres, and indices clamped at the edges."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t, a = np.abs(centres[:, None] - taps), -0.75
    weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4))
    matrix = np.zeros((target, source), np.float32)
    np.add.at(matrix, (np.arange(target)[:, None], taps.clip(0, source - 1)), weights)
    return matrix


@pytree
class Stem:
    """Patch embedding, plus a smooth position map and one that repeats in each window."""

    projection: Conv2d
    background: Float[Array, "gh gw c"]
    window: Float[Array, "side side c"]

    def _position(self, h: int, w: int) -> Array:
        # Both maps are mixtures of a few full-width rows, so their sum is one thin product.
        side, channels = self.window.shape[1:]
        across = _bicubic_matrix(self.background.shape[1], w)
        smooth = jnp.einsum("xj,ijc->ixc", across, self.background, precision="highest")
        rows = jnp.concatenate([smooth, self.window[:, np.arange(w) % side]])
        repeat = np.eye(side, dtype=np.float32)[np.arange(h) % side]
        mixture = jnp.concatenate([_bicubic_matrix(len(smooth), h), repeat], 1)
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

    def __call__(self, x: Float[Array, "*b h w c"]) -> Array:
        skip = x
        if self.shortcut is not None:
            skip = ops.max_pool2(self.shortcut(x, norm=self.attention_norm))
        packed = (3, self.heads, skip.shape[-1] // self.heads)
        attended = ops.window_attention(
            self.qkv(x, norm=self.attention_norm).reshape(*x.shape[:-1], *packed),
            self.window or (x.shape[-3], x.shape[-2]),
            pad=self.qkv.bias.reshape(packed),  # Hiera pads with zeros between the norm and `qkv`.
            pool_queries=self.shortcut is not None,
        )
        x = self.projection(attended.reshape(skip.shape), residual=skip)
        return self.mlp(x, norm=self.mlp_norm, residual=x)


@pytree
class ImageEncoder:
    """`laterals` are the neck's layers, finest first. `reductions` narrow the first two."""

    stem: Stem
    stages: tuple[tuple[HieraBlock, ...], ...]
    laterals: tuple[Linear, ...]
    reductions: tuple[Linear, Linear]

    def __call__(self, pixels: Array) -> Sam2Features:
        folded = (a.then(b) for a, b in zip(self.laterals, self.reductions, strict=False))
        x, maps = self.stem(pixels), []
        for stage, lateral in zip(self.stages, (*folded, *self.laterals[2:]), strict=True):
            for block in stage:
                x = block(x)
            maps.append(lateral(x))
        return Sam2Features(maps[0], maps[1], ops.upsample_add(maps[2], maps[3]))
