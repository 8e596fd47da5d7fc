"""The encoder of the guide image."""

from typing import Self

from jax import Array

from jaxops import nn
from jaxops._core.pytree import pytree

NORM_GROUPS = 8


@pytree
class GuideLayer:
    """A group norm and a SiLU, unless it is a branch's first, and then a convolution."""

    norm: nn.GroupNorm | None
    convolution: nn.Conv2d

    @classmethod
    def init(cls, key: Array, side: int, inputs: int, outputs: int, has_norm: bool) -> Self:
        return cls(
            nn.GroupNorm.init(None, inputs, groups=NORM_GROUPS) if has_norm else None,
            nn.Conv2d.init(key, inputs, outputs, side, padding=side // 2, padding_mode="reflect"),
        )

    def __call__(self, x: Array) -> Array:
        return self.convolution(x, norm=self.norm, pre_activation="silu" if self.norm else None)
