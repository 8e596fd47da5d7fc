"""Neighbourhood attention with its projections."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.signature import as_array
from jaxops.nn._attention import split_channels
from jaxops.nn._dense import Linear
from jaxops.nn._norms import LayerNorm
from jaxops.ops._neighborhood_attention import window_options

_NAME = "NeighborhoodAttention"


@pytree
class NeighborhoodAttention:
    """The attention of a NAT or DiNAT layer, on maps of one to three axes.

    The options are those of `ops.neighborhood_attention`. As in NAT, a map that is smaller than
    the dilated window is first padded at its far ends, with tokens that are zero after the norm.

    Attributes:
      table: The relative position bias, if there is one.
    """

    qkv: Linear
    output: Linear
    table: Float[Array, "heads ..."] | None
    heads: int = static()
    kernel_size: tuple[int, ...] = static()
    dilation: tuple[int, ...] = static()
    stride: tuple[int, ...] = static()
    is_causal: tuple[bool, ...] = static()

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        *,
        heads: int,
        kernel_size: Sequence[int],
        dilation: int | Sequence[int] = 1,
        stride: int | Sequence[int] = 1,
        is_causal: bool | Sequence[bool] = False,
        bias: bool = True,
        position_bias: bool = True,
    ) -> Self:
        """Makes a block with random weights. `bias` is that of the two projections."""
        heads = options.divisor(
            _NAME, "heads", heads, options.integer(_NAME, "channels", channels, 1)
        )
        window = window_options(_NAME, kernel_size, dilation, stride, is_causal)
        keys, shape = jax.random.split(key, 3), (heads, *(2 * n - 1 for n in window["kernel_size"]))
        has_table = options.flag(_NAME, "position_bias", position_bias)
        return cls(
            Linear.init(keys[0], channels, 3 * channels, bias=bias),
            Linear.init(keys[1], channels, channels, bias=bias),
            0.02 * jax.random.normal(keys[2], shape, "f4") if has_table else None,
            heads,
            window["kernel_size"],
            window["dilation"],
            window["stride"],
            tuple(map(bool, window["is_causal"])),
        )

    def __call__(
        self,
        x: Float[Array, "... c"],
        *,
        norm: LayerNorm | None = None,
        residual: Float[Array, "... c"] | None = None,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "... c"]:
        """Computes `attention(norm(x)) + residual`. It has no dropout, so `key` changes nothing."""
        rank = len(self.kernel_size)
        if as_array(_NAME, "x", x).ndim <= rank:
            raise ValueError(f"{_NAME}: `x` must have {rank} axes and channels, got {x.shape}.")
        sizes = x.shape[-rank - 1 : -1]
        least = (side * step for side, step in zip(self.kernel_size, self.dilation, strict=True))
        margins = [(0, max(needed - size, 0)) for needed, size in zip(least, sizes, strict=True)]
        with scope(implementation):
            if any(after for _, after in margins):
                margins = [(0, 0)] * (x.ndim - rank - 1) + margins + [(0, 0)]
                x, norm = jnp.pad(x if norm is None else norm(x), margins), None
            mixed = ops.neighborhood_attention(
                *jnp.unstack(split_channels(self.qkv(x, norm=norm), 3, self.heads), axis=-3),
                kernel_size=self.kernel_size,
                dilation=self.dilation,
                stride=self.stride,
                is_causal=self.is_causal,
                bias=self.table,
            )
            return self.output(
                lax.collapse(mixed, -2)[..., *map(slice, sizes), :], residual=residual
            )
