"""Attention with its projections."""

from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import gathered
from jaxops._core.signature import as_array
from jaxops.nn._dense import Linear
from jaxops.nn._norms import LayerNorm

Rotation: TypeAlias = Callable[[Array], Array]
Window: TypeAlias = int | Literal["map"] | None


def split_channels(x: Array, *parts: int) -> Array:
    """Cuts the last axis into `parts`, and what is left of it."""
    for count in parts:
        x = x.reshape(*x.shape[:-1], count, x.shape[-1] // count)
    return x


def _attend(
    qkv: list[Array], rotate: Rotation | None, rate: float, key: Array | None, masks: dict[str, Any]
) -> Array:
    q, k, v = qkv
    if rotate is not None:
        q, k = rotate(q), rotate(k)
    mixed = ops.attention(
        q, k, v, dropout_rate=rate, dropout_rng=key, deterministic=key is None, **masks
    )
    return lax.collapse(mixed, -2)


@pytree
class MultiHeadAttention:
    """Attention of one sequence to another, or to itself, with four projections.

    Attributes:
      dropout: The rate for the attention weights.
    """

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int = static()
    dropout: float = static(default=0.0)

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        *,
        heads: int,
        source_channels: int | None = None,
        inner: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> Self:
        """Makes a block with random weights.

        Args:
          source_channels: Of the keys' and values' inputs; `channels` unless given.
          inner: The width of all the heads together; `channels` unless given.
        """
        name = "MultiHeadAttention"
        source = channels if source_channels is None else source_channels
        inner = options.integer(name, "inner", channels if inner is None else inner, 1)
        sizes = (channels, inner), (source, inner), (source, inner), (inner, channels)
        keys = jax.random.split(key, 4)
        q, k, v, out = (
            Linear.init(x, *size, bias=bias) for x, size in zip(keys, sizes, strict=True)
        )
        heads = options.divisor(name, "heads", heads, inner)
        return cls(q, k, v, out, heads, options.rate(name, "dropout", dropout))

    def __call__(
        self,
        q: Float[Array, "*b q c"],
        k: Float[Array, "*b k s"] | None = None,
        v: Float[Array, "*b k s"] | None = None,
        *,
        norm: LayerNorm | None = None,
        residual: Float[Array, "*#b q c"] | None = None,
        rotate: Rotation | None = None,
        key: Array | None = None,
        implementation: Implementation = None,
        **masks: Any,
    ) -> Float[Array, "*b q c"]:
        """Attends from `q` to `k`, which is `q` unless given, and mixes `v`, which is `k` likewise.

        Args:
          norm: Applied to `q` first.
          residual: Added to the result.
          rotate: Applied to the projected queries and keys, as `[*b, tokens, heads, width]`. It is
            the place for a rotary embedding.
          key: Turns dropout on.
          masks: Keywords of `ops.attention`, such as `mask`, `bias`, `key_valid` and `is_causal`.
        """
        if key is not None and jnp.issubdtype(key.dtype, jnp.floating):
            raise TypeError(
                "MultiHeadAttention: `key` is a random key. Pass the keys' input as `k`."
            )
        with scope(implementation):
            q = q if norm is None else norm(q)
            k = q if k is None else k
            projected = self.query(q), self.key(k), self.value(k if v is None else v)
            qkv = [split_channels(x, self.heads) for x in projected]
            return self.output(_attend(qkv, rotate, self.dropout, key, masks), residual=residual)


@pytree
class SelfAttention:
    """Attention of a sequence or a map to itself. One projection gives queries, keys and values.

    Attributes:
      window: `None` for sequences `[*b, n, c]`. For maps `[*b, h, w, c]`, it is the side of the
        windows, or "map" for one window of the whole map. Beyond the map, a window holds tokens
        that are zero after the norm. Maps take no masks and no dropout.
      pools: Whether each 2x2 cell of a map's queries becomes its maximum, which halves the map.
      dropout: The rate for the attention weights.
    """

    qkv: Linear
    output: Linear
    heads: int = static()
    window: Window = static(default=None)
    pools: bool = static(default=False)
    dropout: float = static(default=0.0)

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        *,
        heads: int,
        window: Window = None,
        pool_to: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> Self:
        """Makes a block with random weights. With `pool_to`, it pools and has that many outputs."""
        name = "SelfAttention"
        width = options.integer(name, "channels", channels if pool_to is None else pool_to, 1)
        dropout = options.rate(name, "dropout", dropout)
        if window not in (None, "map"):
            window = options.integer(name, "window", window, 1)
        if window is None and pool_to is not None:
            raise ValueError(f"{name}: only a map can be pooled, so `pool_to` needs a `window`.")
        if window is not None and dropout:
            raise ValueError(f"{name}: attention weights have no dropout within a `window`.")
        first, second = jax.random.split(key)
        return cls(
            Linear.init(first, channels, 3 * width, bias=bias),
            Linear.init(second, width, width, bias=bias),
            options.divisor(name, "heads", heads, width),
            window,
            pool_to is not None,
            dropout,
        )

    def __call__(
        self,
        x: Float[Array, "*b n c"],
        *,
        norm: LayerNorm | None = None,
        residual: Float[Array, "*#b n c"] | None = None,
        rotate: Rotation | None = None,
        key: Array | None = None,
        implementation: Implementation = None,
        **masks: Any,
    ) -> Float[Array, "*b n c"]:
        """Computes `attention(norm(x)) + residual`. The keywords are `MultiHeadAttention`'s."""
        masks = {name: mask for name, mask in masks.items() if mask is not None}
        is_plain = rotate is None and not masks and (key is None or not self.dropout)
        axes = "n" if self.window is None else "h, w"
        if as_array("SelfAttention", "x", x).ndim < (2 if self.window is None else 3):
            raise ValueError(f"SelfAttention: `x` must be [*b, {axes}, c], got {x.shape}.")
        if self.window is not None and not is_plain:
            raise ValueError("SelfAttention: a `window` takes no masks, `rotate` or dropout.")
        with scope(implementation):
            packed = split_channels(self.qkv(x, norm=norm), 3, self.heads)
            if self.window is not None:
                mixed = lax.collapse(self._in_windows(packed), -2)
            elif is_plain and x.shape[-2]:
                # As one row of one window, the projection's result is read where it lies.
                row = ops.window_attention(jnp.expand_dims(packed, -5), (1, x.shape[-2]))
                mixed = lax.collapse(row.squeeze(-4), -2)
            else:
                mixed = _attend(
                    list(jnp.unstack(packed, axis=-3)), rotate, self.dropout, key, masks
                )
            return self.output(mixed, residual=residual)

    def _in_windows(self, packed: Array) -> Array:
        bias, is_whole = gathered(self.qkv.bias), self.window == "map"
        window: Any = packed.shape[-5:-3] if is_whole else self.window
        return ops.window_attention(
            packed,
            window,
            pad=None if bias is None else split_channels(bias, 3, self.heads),
            pool_queries=self.pools,
            int8=self.qkv.int8 and is_whole,  # Small windows have too few scores to gain.
        )
