"""Normalisation layers."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.broadcast import added, scaled, widened
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import gathered
from jaxops._core.signature import FLOAT_NAMES, as_typed


def _ones_and_zeros(name: str, channels: int, bias: bool) -> tuple:
    channels = options.integer(name, "channels", channels, 1)
    zeros = jnp.zeros(channels, "f4") if options.flag(name, "bias", bias) else None
    return jnp.ones(channels, "f4"), zeros


@pytree
class LayerNorm:
    """Normalises the last axis, and then scales and shifts it."""

    scale: Float[Array, "c"]
    bias: Float[Array, "c"] | None = None
    eps: float = static(default=1e-6)

    @classmethod
    def init(
        cls, key: Array | None, channels: int, *, eps: float = 1e-6, bias: bool = True
    ) -> Self:
        """Starts with a scale of 1 and a bias of 0. Nothing is random, so `key` may be `None`."""
        scale, shift = _ones_and_zeros("LayerNorm", channels, bias)
        return cls(scale, shift, options.real("LayerNorm", "eps", eps, 0))

    def __call__(
        self, x: Float[Array, "*b c"], *, gelu: bool = False, implementation: Implementation = None
    ) -> Float[Array, "*b c"]:
        """With `gelu`, the erf form of GELU follows in the same pass."""
        return ops.layer_norm(
            x, self.scale, self.bias, eps=self.eps, gelu=gelu, implementation=implementation
        )


@pytree
class GroupNorm:
    """Normalises each run of channels over a whole map, and then scales and shifts it."""

    scale: Float[Array, "c"]
    bias: Float[Array, "c"] | None
    groups: int = static()
    eps: float = static(default=1e-5)

    @classmethod
    def init(
        cls, key: Array | None, channels: int, *, groups: int, eps: float = 1e-5, bias: bool = True
    ) -> Self:
        """Starts with a scale of 1 and a bias of 0. Nothing is random, so `key` may be `None`."""
        scale, shift = _ones_and_zeros("GroupNorm", channels, bias)
        groups = options.divisor("GroupNorm", "groups", groups, channels)
        return cls(scale, shift, groups, options.real("GroupNorm", "eps", eps, 0))

    def __call__(
        self, x: Float[Array, "*b h w c"], *, implementation: Implementation = None
    ) -> Float[Array, "*b h w c"]:
        """Before a convolution, pass this as its `norm` instead, which stores no map."""
        x, channels = as_typed("GroupNorm", "x", x, FLOAT_NAMES), len(self.scale)
        if x.ndim < 3 or x.shape[-1] != channels:
            raise ValueError(f"GroupNorm: `x` must be [*b, h, w, {channels}], got {x.shape}.")
        if 0 in x.shape[-3:]:
            return x
        norm = gathered(self)
        with scope(implementation):
            wide = widened(jnp.asarray(x))
            centred = added(wide, -self._means(wide))
            inverse = lax.rsqrt(self._means(jnp.square(centred)) + self.eps)
            return added(scaled(centred, scaled(inverse, norm.scale)), norm.bias).astype(x.dtype)

    def _means(self, x: Array) -> Array:
        """That of each channel's group, as `[*b, 1, 1, c]`."""
        by_channel = ops.adaptive_avg_pool(x, (1, 1))
        grouped = by_channel.reshape(
            *by_channel.shape[:-1], self.groups, x.shape[-1] // self.groups
        )
        return added(jnp.zeros_like(grouped), grouped.mean(-1, keepdims=True)).reshape(
            by_channel.shape
        )
