"""From pixels to RF-DETR's one feature map: DINOv2 in windows, and then a projector."""

import itertools
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops import nn
from jaxops._core.broadcast import broadcast_against
from jaxops._core.pytree import pytree, static
from jaxops._core.sharding.placement import gathered
from jaxops.models import _vit
from jaxops.nn._dropout import split_key
from jaxops.ops._math import Activation, activate, activation_code

_LAST_EPS = 1e-6


@partial(jax.jit, static_argnames=("stages", "windows", "whole_blocks"))
def windowed_features(
    model: _vit.VisionTransformer,
    pixels: Array,
    key: Array | None,
    stages: tuple[int, ...],
    windows: int,
    whole_blocks: tuple[int, ...],
) -> Array:
    """The maps of those stages after the last norm, joined along their channels.

    The patches are cut into `windows` by `windows` sequences, each with its own class token. A
    block attends within each of them, or in all of them at once if it is among the `whole_blocks`.
    """
    model, batch, rank = gathered(model), pixels.shape[:-3], pixels.ndim - 3
    height, width = size = [n // model.patch_size for n in pixels.shape[-3:-1]]
    first, *keys = split_key(key, 1 + len(model.blocks))
    tokens = nn.dropout(_vit.embed(model, pixels, size), model.blocks[0].dropout, first)
    start, channels = tokens.shape[-2] - height * width, tokens.shape[-1]
    down, across = height // windows, width // windows

    def regrouped(x: Array, *sides: int) -> Array:
        """Reads the patches as four axes, and swaps the middle two."""
        x = x.reshape(*batch, sides[0] * sides[1], sides[2] * sides[3], channels)
        x = x.reshape(*batch, sides[0], sides[1], sides[2] * sides[3], channels)
        return x.reshape(*batch, *sides, channels).swapaxes(-3, -4)

    patches = regrouped(tokens[..., start:, :], windows, down, windows, across)
    patches = lax.collapse(lax.collapse(patches, -3, -1), rank, rank + 2)
    others = broadcast_against(tokens[..., None, :start, :], patches[..., :1, :])
    states = [jnp.concatenate([others.astype(tokens.dtype), patches], -2)]
    for index, block in enumerate(model.blocks[: max(stages)]):
        x = lax.collapse(states[-1], -3, -1) if index in whole_blocks else states[-1]
        states.append(block(x, key=keys[index]).reshape(states[-1].shape))

    def as_map(state: Array) -> Array:
        x = lax.collapse(model.norm(state)[..., start:, :], -3, -1)
        x = regrouped(x, windows, windows, down, across)
        return lax.collapse(lax.collapse(x, -3, -1), rank, rank + 2)

    return jnp.concatenate([as_map(states[stage]) for stage in stages], -1)


@pytree
class NormedConv:
    convolution: nn.Conv2d
    norm: nn.LayerNorm
    activation: Activation = static()

    def __call__(self, x: Array) -> Array:
        return activate(self.norm(self.convolution(x)), activation_code("RfDetr", self.activation))


@pytree
class Projector:
    """YOLO's C2f block. Half of `first`'s channels go through the `blocks` in turn, and `last`
    mixes both halves with every block's result.
    """

    first: NormedConv
    blocks: tuple[tuple[NormedConv, NormedConv], ...]
    last: NormedConv
    norm: nn.LayerNorm

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        half: int,
        outputs: int,
        depth: int,
        activation: Any,
        eps: float,
    ) -> Self:
        keys = (jax.random.fold_in(key, i) for i in itertools.count())
        activation_code("RfDetr", activation)

        def layer(inputs: int, outputs: int, side: int) -> NormedConv:
            made = nn.Conv2d.init(next(keys), inputs, outputs, side, padding=side // 2, bias=False)
            return NormedConv(made, nn.LayerNorm.init(None, outputs, eps=eps), activation)

        return cls(
            layer(inputs, 2 * half, 1),
            tuple((layer(half, half, 3), layer(half, half, 3)) for _ in range(depth)),
            layer((2 + depth) * half, outputs, 1),
            nn.LayerNorm.init(None, outputs, eps=_LAST_EPS),
        )

    @property
    def inputs(self) -> int:
        return self.first.convolution.kernel.shape[-2]

    def __call__(self, x: Array) -> Array:
        parts = jnp.split(self.first(x), 2, -1)
        for first, second in self.blocks:
            parts.append(second(first(parts[-1])))
        return self.norm(self.last(jnp.concatenate(parts, -1)))
