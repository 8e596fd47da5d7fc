"""What a tracked frame leaves for later ones, and how those read it. Written for one object."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxops import ops
from jaxops._core.broadcast import added, scaled
from jaxops._core.pytree import pytree
from jaxops.nn._layers import Conv2d, LayerNorm, Linear, Mlp, MultiHeadAttention

_LONGEST_PERIOD = 10_000.0
_POSITION_WEIGHT = 0.1  # Of the sine positions in the queries.


def paired_rates(count: int) -> np.ndarray:
    """Angular rates that fall from 1, each twice."""
    return _LONGEST_PERIOD ** (-(np.arange(count) // 2 * 2) / count)


def _spread(down: np.ndarray, across: np.ndarray) -> list[Array]:
    """A table by row and one by column, each as `[h * w, c]`."""
    shape = (len(down), len(across), down.shape[1])
    tables = (jnp.asarray(table, jnp.float32) for table in (down[:, None], across))
    return [lax.collapse(jnp.broadcast_to(table, shape), 0, 2) for table in tables]


def sine_positions(h: int, w: int, channels: int) -> Float[Array, "h*w c"]:
    def table(cells: int) -> np.ndarray:
        turns = np.arange(1, cells + 1) / (cells + 1e-6)
        angles = 2 * np.pi * turns[:, None] * paired_rates(channels // 2)
        return np.where(np.arange(channels // 2) % 2, np.cos(angles), np.sin(angles))

    return jnp.concatenate(_spread(table(h), table(w)), 1)


def _rope_tables(h: int, w: int, channels: int) -> list[Array]:
    """Cosines and sines. The first half of the channels turns by column, and the rest by row."""
    down, across = (np.arange(cells)[:, None] * paired_rates(channels // 2) for cells in (h, w))
    return [jnp.concatenate(_spread(f(down), f(across))[::-1], 1) for f in (np.cos, np.sin)]


@pytree
class Bank:
    """The tokens that a frame attends to: whole maps of memory, and then the pointers."""

    values: Float[Array, "k m"]
    located: Float[Array, "k m"]  # With their positions in space and time added.
    valid: Bool[Array, "k"]


@pytree
class MemoryLayer:
    norms: tuple[LayerNorm, ...]
    within: MultiHeadAttention
    across: MultiHeadAttention
    mlp: Mlp

    def __call__(self, x: Array, bank: Bank, tables: list[Array], map_tokens: int) -> Array:
        def attend(q: Array, k: Array, v: Array, rotated: int, valid: Array | None = None) -> Array:
            q, k = ops.rope(q, *tables), ops.rope(k, *tables, rotated=rotated)
            return ops.attention(q[:, None], k[:, None], v[:, None], key_valid=valid)[:, 0]

        within, across, normed = self.within, self.across, self.norms[0](x)
        mixed = attend(within.query(normed), within.key(normed), within.value(normed), len(x))
        x = within.output(mixed, residual=x)
        # A query's weights sum to 1, so the narrow values can be projected after they are mixed.
        q = across.query(x, norm=self.norms[1])
        mixed = attend(q, across.key(bank.located), bank.values, map_tokens, bank.valid)
        x = across.value.then(across.output)(mixed, residual=x)
        return self.mlp(x, norm=self.norms[2], residual=x)


@pytree
class MemoryAttention:
    layers: tuple[MemoryLayer, ...]
    norm: LayerNorm

    def __call__(self, image: Float[Array, "h w c"], bank: Bank, maps: int) -> Array:
        h, w, c = image.shape
        x = added(image.reshape(-1, c), _POSITION_WEIGHT * sine_positions(h, w, c))
        tables = _rope_tables(h, w, c)
        for layer in self.layers:
            x = layer(x, bank, tables, maps * h * w)
        return self.norm(x).reshape(image.shape)


@pytree
class ConvNextBlock:
    depthwise: Conv2d
    norm: LayerNorm
    up: Linear
    down: Linear
    scale: Float[Array, "c"]

    def __call__(self, x: Float[Array, "h w c"]) -> Array:
        conv = self.depthwise
        mixed = ops.conv2d(x, conv.kernel, conv.bias, padding=conv.padding, groups=x.shape[-1])
        down = Linear(scaled(self.down.weight, self.scale), scaled(self.down.bias, self.scale))
        return Mlp((self.up, down), "gelu")(mixed, norm=self.norm, residual=x)


@pytree
class MemoryEncoder:
    mask_layers: tuple[tuple[Conv2d, LayerNorm], ...]
    mask_projection: Linear
    feature_projection: Linear
    blocks: tuple[ConvNextBlock, ...]
    projection: Linear

    def __call__(self, image: Float[Array, "h w c"], mask: Float[Array, "16*h 16*w"]) -> Array:
        x = mask[..., None].astype(image.dtype)
        for conv, norm in self.mask_layers:
            x = norm(conv(x), gelu=True)
        x = self.feature_projection(image, residual=self.mask_projection(x))
        for block in self.blocks:
            x = block(x)
        return self.projection(x)
