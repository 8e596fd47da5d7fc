"""What a tracked frame leaves for later ones, and how those read it. Written for one object."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxops import nn, ops
from jaxops._core.broadcast import added
from jaxops._core.pytree import pytree
from jaxops.models.sam2._settings import Settings
from jaxops.nn._dense import composed, with_last_gain
from jaxops.nn._positions import paired_rates
from jaxops.ops._int8 import as_floats
from jaxops.ops._memory_attention import axial_tables

_POSITION_WEIGHT = 0.1  # Of the sine positions in the queries.
_ATTENTION_EPS, _ENCODER_EPS = 1e-5, 1e-6  # Neither is in the configuration.
_MASK_WIDTHS = (1, 4, 16, 64, 256)


def _angles(cells: int, channels: int) -> Any:
    """Those of the rotary embedding along one axis, which turns half of the channels."""
    return (np.arange(cells)[:, None] * paired_rates(channels // 2)[::2]).astype(np.float32)


@pytree
class Bank:
    """The tokens that a frame attends to: whole maps of memory, and then the pointers."""

    values: Float[Array, "k m"]
    located: Float[Array, "k m"]  # With their positions in space and time added.
    valid: Bool[Array, "k"]


@pytree
class MemoryLayer:
    """A transformer block with one head, which also attends `across` to the bank."""

    within_norm: nn.LayerNorm
    across_norm: nn.LayerNorm
    mlp_norm: nn.LayerNorm
    within: nn.MultiHeadAttention
    across: nn.MultiHeadAttention
    mlp: nn.Mlp

    @classmethod
    def init(cls, key: Array, s: Settings) -> Self:
        keys, norm = (
            jax.random.split(key, 3),
            partial(nn.LayerNorm.init, None, s.width, eps=_ATTENTION_EPS),
        )
        layer = cls(
            norm(),
            norm(),
            norm(),
            nn.MultiHeadAttention.init(keys[0], s.width, heads=1),
            nn.MultiHeadAttention.init(keys[1], s.width, heads=1, source_channels=s.memory_width),
            nn.Mlp.init(keys[2], s.width, s.memory_mlp, activation="relu"),
        )
        return nn.with_int8(layer, s.int8)

    def __call__(
        self, x: Array, bank: Bank, maps: int, angles: list[Array], tables: list[Array]
    ) -> Array:
        """The rotary embedding comes as `angles` by row and by column, and as their `tables`."""

        x, across = self._attend_within(x, tables), self.across
        # A query's weights sum to 1, so the narrow values can be projected after they are mixed.
        mixed = ops.memory_attention(
            ops.rope(across.query(x, norm=self.across_norm), *tables),
            bank.located,
            bank.values,
            as_floats(across.key.weight),
            across.key.bias,
            row_angles=angles[0],
            column_angles=angles[1],
            maps=maps,
            key_valid=bank.valid,
            int8=across.key.int8,
        )
        x = composed(across.value, across.output)(mixed, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=x)

    def _attend_within(self, x: Array, tables: list[Array]) -> Array:
        """With one head, the output's projection can be folded into that of the values."""
        within, normed = self.within, self.within_norm(x)
        q, k = (ops.rope(layer(normed), *tables) for layer in (within.query, within.key))
        v = replace(composed(within.value, within.output), int8=within.value.int8)(normed)
        row = jnp.stack([q, k, v], 1)[None, :, :, None]
        return x + ops.window_attention(row, (1, len(x)), int8=within.key.int8)[0, :, 0]


@pytree
class MemoryAttention:
    layers: tuple[MemoryLayer, ...]
    norm: nn.LayerNorm

    @classmethod
    def init(cls, key: Array, s: Settings) -> Self:
        layers = tuple(MemoryLayer.init(own, s) for own in jax.random.split(key, s.memory_layers))
        return cls(layers, nn.LayerNorm.init(None, s.width, eps=_ATTENTION_EPS))

    def __call__(self, image: Float[Array, "h w c"], bank: Bank, maps: int) -> Array:
        h, w, c = image.shape
        x = added(
            image.reshape(-1, c), _POSITION_WEIGHT * nn.sine_positions((h, w), c).reshape(-1, c)
        )
        angles = [_angles(h, c), _angles(w, c)]
        tables = axial_tables(*angles)
        for layer in self.layers:
            x = layer(x, bank, maps, angles, tables)
        return self.norm(x).reshape(image.shape)


@pytree
class ConvNextBlock:
    depthwise: nn.Conv2d
    norm: nn.LayerNorm
    mlp: nn.Mlp
    gain: Float[Array, "c"]

    @classmethod
    def init(cls, key: Array, c: int, hidden: int) -> Self:
        first, second = jax.random.split(key)
        depthwise = nn.Conv2d.init(first, c, c, 7, padding=3, groups=c)
        norm = nn.LayerNorm.init(None, c, eps=_ENCODER_EPS)
        return cls(depthwise, norm, nn.Mlp.init(second, c, hidden), jnp.full(c, 1e-6, "f4"))

    def __call__(self, x: Float[Array, "h w c"]) -> Array:
        return with_last_gain(self.mlp, self.gain)(self.depthwise(x), norm=self.norm, residual=x)


@pytree
class MemoryEncoder:
    mask_layers: tuple[tuple[nn.Conv2d, nn.LayerNorm], ...]
    mask_projection: nn.Linear
    feature_projection: nn.Linear
    blocks: tuple[ConvNextBlock, ...]
    projection: nn.Linear

    @classmethod
    def init(cls, key: Array, s: Settings) -> Self:
        keys = iter(jax.random.split(key, 7 + s.fuser_layers))

        def mask_layer(inputs: int, outputs: int) -> tuple[nn.Conv2d, nn.LayerNorm]:
            conv = nn.Conv2d.init(next(keys), inputs, outputs, 3, stride=2, padding=1)
            return conv, nn.LayerNorm.init(None, outputs, eps=_ENCODER_EPS)

        return cls(
            tuple(map(mask_layer, _MASK_WIDTHS, _MASK_WIDTHS[1:])),
            nn.Linear.init(next(keys), _MASK_WIDTHS[-1], s.width),
            nn.Linear.init(next(keys), s.width, s.width),
            tuple(
                ConvNextBlock.init(next(keys), s.width, s.fuser_mlp) for _ in range(s.fuser_layers)
            ),
            nn.Linear.init(next(keys), s.width, s.memory_width),
        )

    def __call__(self, image: Float[Array, "h w c"], mask: Float[Array, "16*h 16*w"]) -> Array:
        x = mask[..., None].astype(image.dtype)
        for conv, norm in self.mask_layers:
            x = norm(conv(x), gelu=True)
        x = self.feature_projection(image, residual=self.mask_projection(x))
        for block in self.blocks:
            x = block(x)
        return self.projection(x)
