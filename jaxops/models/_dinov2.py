"""DINOv2."""

import math
import os
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core.broadcast import broadcast_against, scaled, widened
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import gathered
from jaxops._core.signature import as_array
from jaxops.checkpoint._folder import Checkpoint
from jaxops.checkpoint._settings import Settings
from jaxops.checkpoint._state_dict import StateDict
from jaxops.nn._layers import Conv2d, LayerNorm, Linear, Mlp
from jaxops.nn._resize import bicubic_matrix

# From the names of transformers' modules to those of its files.
_RENAMED = {
    r"^dinov2\.": "",
    r"\.q_proj\.": ".attention.query.",
    r"\.k_proj\.": ".attention.key.",
    r"\.v_proj\.": ".attention.value.",
    r"\.o_proj\.": ".output.dense.",
}


@pytree
class Dinov2Output:
    """Both are after the last norm."""

    features: Float[Array, "*b y x c"]
    class_token: Float[Array, "*b c"]


@pytree
class Dinov2Block:
    """Pre-norm attention and MLP. `gains` multiply the two branches."""

    attention_norm: LayerNorm
    qkv: Linear
    projection: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear
    gains: tuple[Array, Array]
    heads: int = static()

    def __call__(self, x: Float[Array, "*b n c"]) -> Array:
        projection, down = (
            Linear(scaled(layer.weight, gain), scaled(layer.bias, gain))
            for layer, gain in zip((self.projection, self.down), self.gains, strict=True)
        )
        *batch, tokens, c = x.shape
        qkv = self.qkv(x, norm=self.attention_norm)
        # One row of one window. An explicit mesh refuses a reshape that also adds that axis.
        packed = jnp.expand_dims(qkv.reshape(*batch, tokens, 3, self.heads, c // self.heads), -5)
        attended = ops.window_attention(packed, (1, tokens)).squeeze(-4)
        x = projection(attended.reshape(x.shape), residual=x)
        return Mlp((self.up, down), "gelu")(x, norm=self.mlp_norm, residual=x)


@pytree
class Dinov2:
    """A pytree of f32 weights: pass it to `jit`, `vmap` or `grad`."""

    embedding: Conv2d
    class_token: Float[Array, "c"]
    class_position: Float[Array, "c"]
    positions: Float[Array, "side side c"]
    blocks: tuple[Dinov2Block, ...]
    norm: LayerNorm

    @property
    def patch_size(self) -> int:
        return self.embedding.stride

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike, *, revision: str | None = None) -> Self:
        """Loads a hub model such as "facebook/dinov2-small", or a folder in its layout.

        Args:
          revision: A branch, tag or commit of the hub model. The main branch unless given.
        """
        checkpoint = Checkpoint(name, revision, "DINOv2", "dinov2")
        return jax.device_put(checkpoint.load(cls._build, ("encoder.",), renamed=_RENAMED))

    @classmethod
    def _build(cls, state: StateDict, settings: Settings) -> Self:
        settings.require({"hidden_act": "gelu", "use_swiglu_ffn": False, "qkv_bias": True})
        c, patch = settings.get("hidden_size", 768), settings.get("patch_size", 14)
        side, inputs = settings.get("image_size", 224) // patch, settings.get("num_channels", 3)
        positions = state.take("embeddings.position_embeddings", 1, 1 + side**2, c)[0]
        layers = range(settings.get("num_hidden_layers", 12))
        return cls(
            state.conv("embeddings.patch_embeddings.projection", inputs, c, patch, stride=patch),
            state.take("embeddings.cls_token", 1, 1, c)[0, 0],
            positions[0],
            positions[1:].reshape(side, side, c),
            tuple(_block(state, settings, f"encoder.layer.{i}", c) for i in layers),
            state.layer_norm("layernorm", c, settings.get("layer_norm_eps", 1e-6)),
        )

    def __call__(
        self, pixels: Float[Array, "*b h w 3"], *, implementation: Implementation = None
    ) -> Dinov2Output:
        """Features of normalised pixels, in their dtype. Only whole patches are used."""
        shape, inputs = as_array("Dinov2", "pixels", pixels).shape, self.embedding.kernel.shape[2]
        if len(shape) < 3 or shape[-1] != inputs or min(shape[-3:-1]) < self.patch_size:
            raise ValueError(
                f"Dinov2: `pixels` must be [*b, h, w, {inputs}] with h and w at least "
                f"{self.patch_size}, got {shape}."
            )
        with scope(implementation):
            return _run(self, pixels)


@jax.jit
def _run(model: Dinov2, pixels: Array) -> Dinov2Output:
    model = gathered(model)
    stem, (side, _, c) = model.embedding, model.positions.shape
    batch, size = pixels.shape[:-3], [n // stem.stride for n in pixels.shape[-3:-1]]
    down, across = (bicubic_matrix(side, n) for n in size)
    positions = widened(model.positions)
    position = jnp.einsum("yi,xj,ijc->yxc", down, across, positions, precision="highest")
    x = ops.patch_embed(
        pixels, stem.kernel, stem.bias, stride=stem.stride, padding=0, position=position
    ).reshape(*batch, math.prod(size), c)
    first = broadcast_against(
        widened(model.class_token) + widened(model.class_position), x[..., :1, :]
    )
    x = jnp.concatenate([first.astype(x.dtype), x], -2)
    for block in model.blocks:
        x = block(x)
    x = model.norm(x)
    return Dinov2Output(x[..., 1:, :].reshape(*batch, *size, c), x[..., 0, :])


def _block(state: StateDict, settings: Settings, name: str, c: int) -> Dinov2Block:
    eps, hidden = settings.get("layer_norm_eps", 1e-6), int(c * settings.get("mlp_ratio", 4.0))
    heads = settings.get("num_attention_heads", 12)
    if c % heads:
        raise ValueError(f"{settings.source} has {heads} heads, which do not divide {c} channels.")
    parts = [
        state.linear(f"{name}.attention.attention.{x}", c, c) for x in ("query", "key", "value")
    ]
    return Dinov2Block(
        state.layer_norm(f"{name}.norm1", c, eps),
        jax.tree.map(lambda *xs: np.concatenate(xs, -1), *parts),
        state.linear(f"{name}.attention.output.dense", c, c),
        state.layer_norm(f"{name}.norm2", c, eps),
        state.linear(f"{name}.mlp.fc1", c, hidden),
        state.linear(f"{name}.mlp.fc2", hidden, c),
        (
            state.take(f"{name}.layer_scale1.lambda1", c),
            state.take(f"{name}.layer_scale2.lambda1", c),
        ),
        heads,
    )
