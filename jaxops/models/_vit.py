"""The vision transformer that DINOv2 and DINOv3 are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops import nn, ops
from jaxops._core import options
from jaxops._core.broadcast import broadcast_against, widened
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import gathered
from jaxops._core.signature import as_array
from jaxops.checkpoint._settings import MOST_LAYERS, setting
from jaxops.nn._dropout import split_key
from jaxops.nn._resize import bicubic_matrix


@dataclass(frozen=True)
class VitSettings:
    """Those that both models have. The defaults are DINOv2's."""

    channels: int = setting(768, "hidden_size")
    depth: int = setting(12, "num_hidden_layers", most=MOST_LAYERS)
    heads: int = setting(12, "num_attention_heads")
    hidden: int = setting(0, least=0)  # The MLP's width, or 0 for four times the channels.
    activation: str = setting("gelu")
    gated: bool = setting(False)
    patch_size: int = setting(14, "patch_size")
    inputs: int = setting(3, "num_channels")
    registers: int = setting(0, "num_register_tokens", least=0)
    eps: float = setting(1e-6, "layer_norm_eps")
    dropout: float = setting(0.0)
    attention_dropout: float = setting(0.0, "attention_probs_dropout_prob")
    drop_rate: float = setting(0.0, "drop_path_rate")
    int8: bool = setting(False)


@pytree
class Dinov2Output:
    """What `Dinov2` and `Dinov3` return. All but the `stages` are after the last norm.

    Attributes:
      register_tokens: `None` for a model that has none.
      stages: The maps that the call asked for, with no norm after them.
    """

    features: Float[Array, "*b y x c"]
    class_token: Float[Array, "*b c"]
    register_tokens: Float[Array, "*b r c"] | None = None
    stages: tuple[Array, ...] = ()


@pytree
class VisionTransformer:
    """It has either learned `positions`, the class token's first, or a rotary embedding."""

    embedding: nn.Conv2d
    class_token: Float[Array, "c"]
    register_tokens: Float[Array, "r c"] | None
    positions: Float[Array, "1+side*side c"] | None
    blocks: tuple[nn.TransformerBlock, ...]
    norm: nn.LayerNorm
    antialias: bool = static(default=False)  # Whether the positions are resized with it.
    rope_base: float | None = static(default=None)

    @property
    def patch_size(self) -> int:
        """The side of a patch, in pixels."""
        return self.embedding.kernel.shape[-3]

    def __call__(
        self,
        pixels: Float[Array, "*b h w 3"],
        *,
        stages: Sequence[int] = (),
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> Dinov2Output:
        """Features of normalised pixels, in their dtype. Only whole patches are used.

        Args:
          stages: Further maps to return, numbered as transformers' `out_indices` are: 0 is the
            embedding, `i` follows the `i`th block, and -1 the last.
          key: Turns dropout and stochastic depth on.
        """
        name, count = type(self).__name__, len(self.blocks) + 1
        shape, inputs = as_array(name, "pixels", pixels).shape, self.embedding.kernel.shape[2]
        if len(shape) < 3 or shape[-1] != inputs or min(shape[-3:-1]) < self.patch_size:
            raise ValueError(
                f"{name}: `pixels` must be [*b, h, w, {inputs}] with h and w at least "
                f"{self.patch_size}, got {shape}."
            )
        if not isinstance(stages, Sequence):
            raise TypeError(f"{name}: `stages` must be a list of numbers, got {stages!r}.")
        wanted = tuple(options.integer(name, "stages", i, -count, count - 1) for i in stages)
        with scope(implementation):
            return _run(self, pixels, key, wanted)


def init_parts(key: Array, s: VitSettings, bias: bool = True) -> dict[str, Any]:
    """The fields that both models have. `bias` is for the layers of the MLPs."""
    stem, first, registers, *keys = jax.random.split(key, 3 + s.depth)
    form: dict[str, Any] = {"activation": s.activation, "gated": s.gated, "eps": s.eps}
    form |= {"attention_dropout": s.attention_dropout, "drop_rate": s.drop_rate}

    def block(key: Array) -> nn.TransformerBlock:
        made = nn.TransformerBlock.init(
            key, s.channels, heads=s.heads, hidden=s.hidden or None, layer_scale=1.0, **form
        )
        layers = tuple(x if bias else replace(x, bias=None) for x in made.mlp.layers)
        rate = options.rate("VisionTransformer", "dropout", s.dropout)
        return nn.with_int8(
            replace(made, mlp=replace(made.mlp, layers=layers), dropout=rate), s.int8
        )

    return {
        "embedding": nn.Conv2d.init(stem, s.inputs, s.channels, s.patch_size, stride=s.patch_size),
        "class_token": small_normal(first, s.channels),
        "register_tokens": small_normal(registers, s.registers, s.channels)
        if s.registers
        else None,
        "blocks": tuple(map(block, keys)),
        "norm": nn.LayerNorm.init(None, s.channels, eps=s.eps),
    }


def small_normal(key: Array, *shape: int) -> Array:
    return 0.02 * jax.random.normal(key, shape, "f4")


def shared_settings(model: VisionTransformer) -> dict[str, Any]:
    """The `VitSettings` of a model."""
    block: Any = model.blocks[0]
    registers = model.register_tokens
    return {
        "channels": model.class_token.shape[-1],
        "depth": len(model.blocks),
        "heads": block.attention.heads,
        "hidden": block.mlp.layers[-1].weight.shape[-2],
        "activation": block.mlp.activation,
        "gated": block.mlp.gated,
        "patch_size": model.patch_size,
        "inputs": model.embedding.kernel.shape[-2],
        "registers": 0 if registers is None else registers.shape[-2],
        "eps": model.norm.eps,
        "dropout": block.dropout,
        "attention_dropout": block.attention.dropout,
        "drop_rate": block.drop_rate,
        "int8": block.attention.output.int8,
    }


def embed(model: VisionTransformer, pixels: Array, size: list[int]) -> Array:
    """The class token, the registers, and then the patches."""
    stem, first, position = model.embedding, widened(model.class_token)[None], None
    if model.positions is not None:
        table, side = widened(model.positions), math.isqrt(len(model.positions) - 1)
        down, across = (bicubic_matrix(side, n, model.antialias) for n in size)
        square = table[1:].reshape(side, side, -1)
        position = jnp.einsum("yi,xj,ijc->yxc", down, across, square, precision="highest")
        first += table[:1]
    if model.register_tokens is not None:
        first = jnp.concatenate([first, widened(model.register_tokens)])
    x = ops.patch_embed(
        pixels, stem.kernel, stem.bias, stride=stem.stride, padding=0, position=position
    )
    x = x.reshape(*x.shape[:-3], math.prod(size), x.shape[-1])
    return jnp.concatenate([broadcast_against(first, x[..., :1, :]).astype(x.dtype), x], -2)


def _rotated(x: Array, size: list[int], base: float) -> Array:
    """Turns the patches among `[*b, tokens, heads, width]`, which follow the other tokens."""
    *batch, tokens, heads, width = x.shape
    others, patches = jnp.split(x, [tokens - math.prod(size)], -3)
    periods: Any = (base ** (np.arange(width // 4) / (width // 4))).astype(np.float32)
    grid = jax.lax.collapse(patches, -2).reshape(*batch, *size, heads * width)
    turned = ops.rope2d(grid, periods, heads=heads).reshape(*batch, math.prod(size), heads * width)
    return jnp.concatenate([others, turned.reshape(patches.shape)], -3)


@partial(jax.jit, static_argnames="stages")
def _run(
    model: VisionTransformer, pixels: Array, key: Array | None, stages: tuple[int, ...]
) -> Dinov2Output:
    model, size = gathered(model), [n // model.patch_size for n in pixels.shape[-3:-1]]
    rotate = model.rope_base and partial(_rotated, size=size, base=model.rope_base)
    first, *keys = split_key(key, 1 + len(model.blocks))
    states = [nn.dropout(embed(model, pixels, size), model.blocks[0].dropout, first)]
    for block, own in zip(model.blocks, keys, strict=True):
        states.append(block(states[-1], key=own, rotate=rotate))
    x = model.norm(states[-1])
    start = x.shape[-2] - math.prod(size)

    def as_map(tokens: Array) -> Array:
        return tokens[..., start:, :].reshape(*x.shape[:-2], *size, x.shape[-1])

    registers = None if model.register_tokens is None else x[..., 1:start, :]
    return Dinov2Output(
        as_map(x), x[..., 0, :], registers, tuple(as_map(states[i]) for i in stages)
    )
