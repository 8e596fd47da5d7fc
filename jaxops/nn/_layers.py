"""The weights of single layers, and the fused calls that use them."""

from jaxtyping import Array, Float

from jaxops import ops
from jaxops.nn._pytree import pytree, static
from jaxops.ops._math import Activation


@pytree
class LayerNorm:
    scale: Float[Array, "c"]
    bias: Float[Array, "c"]
    eps: float = static()

    def __call__(self, x: Array, *, gelu: bool = False) -> Array:
        return ops.layer_norm(x, self.scale, self.bias, eps=self.eps, gelu=gelu)


def _fused(norm: LayerNorm | None) -> dict:
    return {} if norm is None else {"norm": (norm.scale, norm.bias), "eps": norm.eps}


@pytree
class Linear:
    weight: Float[Array, "k n"]
    bias: Float[Array, "n"]

    def __call__(
        self,
        x: Array,
        *,
        norm: LayerNorm | None = None,
        activation: Activation = None,
        residual: Array | None = None,
    ) -> Array:
        return ops.linear(
            x, self.weight, self.bias, activation=activation, residual=residual, **_fused(norm)
        )

    def then(self, after: "Linear") -> "Linear":
        """The one layer that does what this and `after` do in turn."""
        return Linear(ops.linear(self.weight, after.weight), after(self.bias))


@pytree
class Mlp:
    """Two or more layers, with the activation between them."""

    layers: tuple[Linear, ...]
    activation: Activation = static()

    def __call__(
        self, x: Array, *, norm: LayerNorm | None = None, residual: Array | None = None
    ) -> Array:
        *early, up, down = self.layers
        for layer in early:
            x, norm = layer(x, norm=norm, activation=self.activation), None
        weights = (up.weight, up.bias, down.weight, down.bias)
        return ops.mlp(x, *weights, activation=self.activation, residual=residual, **_fused(norm))


@pytree
class Conv2d:
    kernel: Float[Array, "kh kw c o"]
    bias: Float[Array, "o"]
    stride: int = static()
    padding: int = static()

    def __call__(self, x: Array) -> Array:
        return ops.conv2d(x, self.kernel, self.bias, stride=self.stride, padding=self.padding)
