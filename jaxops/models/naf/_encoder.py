"""The encoder of the guide image."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core.pytree import pytree

NORM_GROUPS = 8


@pytree
class GuideLayer:
    """A group norm and a SiLU, unless it is a branch's first, and then a convolution."""

    norm: tuple[Array, Array] | None
    kernel: Float[Array, "side side c o"]
    bias: Float[Array, "o"]

    @classmethod
    def init(cls, key: Array, side: int, inputs: int, outputs: int, has_norm: bool) -> Self:
        norm = (jnp.ones(inputs, "f4"), jnp.zeros(inputs, "f4")) if has_norm else None
        kernel = jax.nn.initializers.lecun_normal()(key, (side, side, inputs, outputs), jnp.float32)
        return cls(norm, kernel, jnp.zeros(outputs, "f4"))

    def __call__(self, x: Array) -> Array:
        return ops.conv2d(
            x,
            self.kernel,
            self.bias,
            padding=len(self.kernel) // 2,
            padding_mode="reflect",
            norm=self.norm,
            norm_groups=NORM_GROUPS if self.norm else 1,
            pre_activation="silu" if self.norm else None,
        )
