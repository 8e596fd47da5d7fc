"""The convolution layer."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation
from jaxops.nn._norms import GroupNorm
from jaxops.ops._conv import Padding, Pair
from jaxops.ops._math import Activation

_NAME = "Conv2d"


def _plain(option: Any) -> Any:
    """With tuples for lists, and Python's integers for NumPy's."""
    if isinstance(option, tuple | list):
        return tuple(map(_plain, option))
    return int(option) if isinstance(option, np.integer) else option


@pytree
class Conv2d:
    """A convolution of maps whose channels come last. The options are those of `ops.conv2d`."""

    kernel: Float[Array, "kh kw c/groups o"]
    bias: Float[Array, "o"] | None = None
    stride: Pair = static(default=1)
    padding: Padding = static(default=0)
    dilation: Pair = static(default=1)
    groups: int = static(default=1)
    padding_mode: Literal["zeros", "reflect"] = static(default="zeros")

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        outputs: int,
        kernel_size: Pair,
        *,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        padding_mode: Literal["zeros", "reflect"] = "zeros",
        bias: bool = True,
    ) -> Self:
        """Starts with LeCun's normal weights, as Flax does, and a bias of 0."""
        inputs = options.integer(_NAME, "inputs", inputs, 1)
        outputs = options.integer(_NAME, "outputs", outputs, 1)
        for channels in (inputs, outputs):
            groups = options.divisor(_NAME, "groups", groups, channels)
        shape = *options.pair(_NAME, "kernel_size", kernel_size, 1), inputs // groups, outputs
        return cls(
            jax.nn.initializers.lecun_normal()(key, shape, jnp.float32),
            jnp.zeros(outputs, "f4") if options.flag(_NAME, "bias", bias) else None,
            *_plain((stride, padding, dilation, groups, padding_mode)),
        )

    def __call__(
        self,
        x: Float[Array, "*b h w c"],
        *,
        norm: GroupNorm | None = None,
        pre_activation: Activation = None,
        activation: Activation = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b y x o"]:
        """Computes `activation(convolution(pre_activation(norm(x))))` in one call."""
        fused: dict[str, Any] = {}
        if not isinstance(norm, GroupNorm | None):
            raise TypeError(f"{_NAME}: `norm` must be a GroupNorm, got {type(norm).__name__}.")
        if norm is not None:
            fused = {"norm": (norm.scale, norm.bias), "norm_groups": norm.groups, "eps": norm.eps}
        return ops.conv2d(
            x,
            self.kernel,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode=self.padding_mode,
            pre_activation=pre_activation,
            activation=activation,
            implementation=implementation,
            **fused,
        )
