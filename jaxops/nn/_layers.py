"""The weights of single layers, and the fused calls that use them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.pytree import pytree, static
from jaxops.ops._math import Activation


@pytree
class LayerNorm:
    scale: Float[Array, "c"]
    bias: Float[Array, "c"]
    eps: float = static()

    @classmethod
    def init(cls, channels: int, eps: float) -> Self:
        return cls(jnp.ones(channels, "f4"), jnp.zeros(channels, "f4"), eps)

    def __call__(self, x: Array, *, gelu: bool = False) -> Array:
        return ops.layer_norm(x, self.scale, self.bias, eps=self.eps, gelu=gelu)


def _fused(norm: LayerNorm | None) -> dict:
    return {} if norm is None else {"norm": (norm.scale, norm.bias), "eps": norm.eps}


@pytree
class Linear:
    weight: Float[Array, "k n"]
    bias: Float[Array, "n"]

    @classmethod
    def init(cls, key: Array, inputs: int, outputs: int) -> Self:
        draw = jax.nn.initializers.xavier_uniform()
        return cls(draw(key, (inputs, outputs), jnp.float32), jnp.zeros(outputs, "f4"))

    def __call__(
        self,
        x: Array,
        *,
        norm: LayerNorm | None = None,
        **keywords: Any,
    ) -> Array:
        return ops.linear(x, self.weight, self.bias, **_fused(norm), **keywords)

    def then(self, after: "Linear") -> "Linear":
        """The one layer that does what this and `after` do in turn."""
        return Linear(ops.linear(self.weight, after.weight), after(self.bias))


@pytree
class Mlp:
    """Two or more layers, with the activation between them."""

    layers: tuple[Linear, ...]
    activation: Activation = static()

    def __call__(self, x: Array, *, norm: LayerNorm | None = None, **keywords: Any) -> Array:
        *early, up, down = self.layers
        for layer in early:
            x, norm = layer(x, norm=norm, activation=self.activation), None
        keywords |= {"activation": self.activation, **_fused(norm)}
        return ops.mlp(x, up.weight, up.bias, down.weight, down.bias, **keywords)


def split_heads(block: str, channels: Any, heads: Any) -> tuple[int, int]:
    """Both as checked integers."""
    channels = options.integer(block, "channels", channels, 1)
    if channels % (heads := options.integer(block, "heads", heads, 1)):
        raise ValueError(f"{block}: `heads` must divide the {channels} channels, got {heads}.")
    return channels, heads


@pytree
class MultiHeadAttention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int = static()

    @classmethod
    def init(cls, key: Array, channels: int, heads: int) -> Self:
        q, k, v, out = (Linear.init(each, channels, channels) for each in jax.random.split(key, 4))
        return cls(q, k, v, out, heads)

    def __call__(
        self, q: Array, k: Array, v: Array, *, residual: Array | None, **masks: Any
    ) -> Array:
        def split(x: Array) -> Array:
            return x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads)

        out = ops.attention(split(self.query(q)), split(self.key(k)), split(self.value(v)), **masks)
        return self.output(jax.lax.collapse(out, -2), residual=residual)


@pytree
class Conv2d:
    kernel: Float[Array, "kh kw c o"]
    bias: Float[Array, "o"]
    stride: int = static()
    padding: int = static()

    def __call__(self, x: Array) -> Array:
        return ops.conv2d(x, self.kernel, self.bias, stride=self.stride, padding=self.padding)
