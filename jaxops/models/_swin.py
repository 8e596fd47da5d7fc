"""Swin Transformer (v1)."""

import os
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.signature import as_array
from jaxops.checkpoint._folder import Checkpoint
from jaxops.checkpoint._settings import Settings
from jaxops.checkpoint._state_dict import StateDict
from jaxops.nn import WindowBlock
from jaxops.nn._layers import Conv2d, LayerNorm, Linear, split_heads

_EPS = 1e-5  # Of the norms outside the blocks, whatever the configuration says.
# From the names of transformers' modules to those of its files.
_RENAMED = {
    r"^swin\.": "",
    r".*position_index$": "unused",
    r"\.q_proj\.": ".self.query.",
    r"\.k_proj\.": ".self.key.",
    r"\.v_proj\.": ".self.value.",
    r"\.o_proj\.": ".output.dense.",
    r"\.relative_position_bias\.": ".self.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}


@pytree
class SwinOutput:
    """What `Swin` returns.

    Attributes:
      stages: Each stage's map, finest first, with no norm after it.
      features: The last of those, normalised.
      pooled: Its mean.
      logits: `None` if the checkpoint has no classifier.
    """

    stages: tuple[Array, ...]
    features: Float[Array, "*b y x c"]
    pooled: Float[Array, "*b c"]
    logits: Float[Array, "*b classes"] | None


@pytree
class SwinMerge:
    """Joins each 2x2 cell, column by column, and halves its channels."""

    norm: LayerNorm
    weight: Float[Array, "4*c 2*c"]

    def __call__(self, x: Array) -> Array:
        *batch, h, w, c = x.shape
        x = jnp.pad(x, [(0, 0)] * len(batch) + [(0, h % 2), (0, w % 2), (0, 0)])
        x = x.reshape(*batch, h + h % 2, -(-w // 2), 2, c)  # An explicit mesh splits one at a time.
        cells = jnp.moveaxis(x.reshape(*batch, -(-h // 2), 2, -(-w // 2), 2, c), -4, -2)
        norm = self.norm.scale, self.norm.bias
        return ops.linear(jax.lax.collapse(cells, -3), self.weight, norm=norm, eps=self.norm.eps)


@pytree
class Swin:
    """A pytree of f32 weights: pass it to `jit`, `vmap` or `grad`."""

    embedding: Conv2d
    embedding_norm: LayerNorm
    stages: tuple[tuple[WindowBlock, ...], ...]
    merges: tuple[SwinMerge, ...]
    norm: LayerNorm
    classifier: Linear | None
    labels: tuple[str, ...] = static()

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike, *, revision: str | None = None) -> Self:
        """Loads a hub model such as "microsoft/swin-tiny-patch4-window7-224", or such a folder.

        Args:
          revision: A branch, tag or commit of the hub model. The main branch unless given.
        """
        checkpoint, owned = Checkpoint(name, revision, "Swin", "swin"), ("encoder.", "classifier.")
        return jax.device_put(checkpoint.load(cls._build, owned, renamed=_RENAMED))

    @classmethod
    def _build(cls, state: StateDict, settings: Settings) -> Self:
        settings.require({"hidden_act": "gelu", "use_absolute_embeddings": False})
        c, side = settings.get("embed_dim", 96), settings.get("patch_size", 4)
        stages = _stages(state, settings, c)
        last, eps = c * 2 ** (len(stages) - 1), settings.get("layer_norm_eps", _EPS)
        inputs = settings.get("num_channels", 3)
        classes = state.size_of("classifier.bias")
        labels = tuple(str(settings.find(f"id2label.{i}", f"LABEL_{i}")) for i in range(classes))
        return cls(
            state.conv("embeddings.patch_embeddings.projection", inputs, c, side, stride=side),
            state.layer_norm("embeddings.norm", c, _EPS),
            stages,
            tuple(_merge(state, stage, c * 2**stage) for stage in range(len(stages) - 1)),
            state.layer_norm("layernorm", last, eps),
            state.linear("classifier", last, classes) if classes else None,
            labels,
        )

    def __call__(
        self,
        pixels: Float[Array, "*b h w 3"],
        *,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> SwinOutput:
        """Runs the model on normalised pixels of any size, in their dtype.

        Args:
          key: Turns stochastic depth on, at the checkpoint's rates.
        """
        shape, inputs = as_array("Swin", "pixels", pixels).shape, self.embedding.kernel.shape[2]
        if len(shape) < 3 or shape[-1] != inputs or 0 in shape[-3:]:
            raise ValueError(f"Swin: `pixels` must be [*b, h, w, {inputs}], got {shape}.")
        with scope(implementation):
            return _run(self, pixels, key)


@jax.jit
def _run(model: Swin, pixels: Array, key: Array | None) -> SwinOutput:
    stem = model.embedding
    padding = (0, -pixels.shape[-3] % stem.stride), (0, -pixels.shape[-2] % stem.stride)
    x = ops.patch_embed(pixels, stem.kernel, stem.bias, stride=stem.stride, padding=padding)
    x, maps = model.embedding_norm(x), []
    count = sum(map(len, model.stages))
    keys = iter([None] * count if key is None else jax.random.split(key, count))
    for merge, blocks in zip((None, *model.merges), model.stages, strict=True):
        x = x if merge is None else merge(x)
        for block in blocks:
            if (side := min(x.shape[-3:-1])) <= block.window:
                block = replace(block, window=side, shift=(0, 0))
            x = block(x, key=next(keys))
        maps.append(x)
    features = model.norm(x)
    # The last bits of XLA's own mean follow the thread count.
    pooled = ops.adaptive_avg_pool(features, (1, 1))[..., 0, 0, :]
    logits = None if model.classifier is None else model.classifier(pooled)
    return SwinOutput(tuple(maps), features, pooled, logits)


def _merge(state: StateDict, stage: int, c: int) -> SwinMerge:
    name = f"encoder.layers.{stage}.downsample"
    weight = state.take(f"{name}.reduction.weight", 2 * c, 4 * c).T
    return SwinMerge(state.layer_norm(f"{name}.norm", 4 * c, _EPS), weight)


def _stages(state: StateDict, settings: Settings, c: int) -> tuple[tuple[WindowBlock, ...], ...]:
    depths, heads = settings.get("depths", (2, 2, 6, 2)), settings.get("num_heads", (3, 6, 12, 24))
    if not 0 < len(depths) <= len(heads):
        raise ValueError(f"{settings.source} has depths {depths}, but num_heads {heads}.")
    rates = iter(np.linspace(0, settings.get("drop_path_rate", 0.1), sum(depths)).tolist())
    return tuple(
        tuple(
            _block(state, settings, stage, index, c * 2**stage, heads[stage], next(rates))
            for index in range(depth)
        )
        for stage, depth in enumerate(depths)
    )


def _block(
    state: StateDict, settings: Settings, stage: int, index: int, c: int, heads: int, rate: float
) -> WindowBlock:
    name = f"encoder.layers.{stage}.blocks.{index}"
    split_heads(settings.source, c, heads)
    window, hidden = settings.get("window_size", 7), int(c * settings.get("mlp_ratio", 4.0))

    def pair(part: str, *shape: int, has_bias: bool = True) -> Any:
        bias = state.take(f"{name}.{part}.bias", shape[0]) if has_bias else None
        return state.take(f"{name}.{part}.weight", *shape).T, bias

    has_bias = settings.get("qkv_bias", True)
    parts = [
        pair(f"attention.self.{x}", c, c, has_bias=has_bias) for x in ("query", "key", "value")
    ]
    table = f"{name}.attention.self.relative_position_bias_table"
    return WindowBlock(
        norm1=pair("layernorm_before", c),
        qkv=jax.tree.map(lambda *xs: np.concatenate(xs, -1), *parts),
        table=state.take(table, (2 * window - 1) ** 2, heads),
        projection=pair("attention.output.dense", c, c),
        norm2=pair("layernorm_after", c),
        up=pair("intermediate.dense", hidden, c),
        down=pair("output.dense", c, hidden),
        kind="swin",
        window=window,
        heads=heads,
        shift=(index % 2 * (window // 2),) * 2,
        eps=float(settings.get("layer_norm_eps", _EPS)),
        drop_rate=rate,
    )
