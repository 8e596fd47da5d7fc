"""Swin Transformer (v1)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops import nn, ops
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.signature import as_array
from jaxops.checkpoint._names import Entry, Module, Tensor, joined
from jaxops.checkpoint._pretrained import Pretrained
from jaxops.checkpoint._settings import MOST_LAYERS, Config, checked, setting, width_ratio
from jaxops.nn._dropout import split_key

_EPS = 1e-5  # Of the norms outside the blocks, whatever the configuration says.
_STAGE_NORMS = "hidden_states_norms."


@dataclass(frozen=True)
class SwinSettings:
    channels: int = setting(96, "embed_dim")
    depths: tuple[int, ...] = setting((2, 2, 6, 2), "depths", most=MOST_LAYERS)
    heads: tuple[int, ...] = setting((3, 6, 12, 24), "num_heads")
    window: int = setting(7, "window_size")
    mlp_ratio: float = setting(4.0, "mlp_ratio")
    patch_size: int = setting(4, "patch_size")
    inputs: int = setting(3, "num_channels")
    qkv_bias: bool = setting(True, "qkv_bias")
    eps: float = setting(_EPS, "layer_norm_eps")
    drop_rate: float = setting(0.1, "drop_path_rate")  # Of the last block. It rises from 0.
    classes: int = setting(0, least=0)
    labels: tuple[str, ...] = setting((), item="")
    backbone_stages: tuple[int, ...] = setting((), least=0)  # See `Swin`.
    int8: bool = setting(False)


@pytree
class SwinOutput:
    """What `Swin` returns.

    Attributes:
      stages: Each stage's map, finest first, with no norm after it unless it is a backbone's.
      features: The last of those, after the model's last norm if it has one.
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

    norm: nn.LayerNorm
    reduction: nn.Linear

    def __call__(self, x: Array) -> Array:
        *batch, h, w, c = x.shape
        x = jnp.pad(x, [(0, 0)] * len(batch) + [(0, h % 2), (0, w % 2), (0, 0)])
        x = x.reshape(*batch, h + h % 2, -(-w // 2), 2, c)  # An explicit mesh splits one at a time.
        cells = jnp.moveaxis(x.reshape(*batch, -(-h // 2), 2, -(-w // 2), 2, c), -4, -2)
        return self.reduction(jax.lax.collapse(cells, -3), norm=self.norm)


@pytree
class Swin(Pretrained):
    """Swin Transformer (v1), such as "microsoft/swin-tiny-patch4-window7-224".

    With `backbone_stages`, it is what transformers puts in a detector. Those stages, numbered from
    0, then have `stage_norms`. There is no last norm, and a small map keeps its window and shift.
    """

    embedding: nn.Conv2d
    embedding_norm: nn.LayerNorm
    stages: tuple[tuple[nn.WindowBlock, ...], ...]
    merges: tuple[SwinMerge, ...]
    norm: nn.LayerNorm | None
    classifier: nn.Linear | None
    labels: tuple[str, ...] = static()
    stage_norms: tuple[nn.LayerNorm | None, ...] | None = None

    _TITLE, _TYPES, _SETTINGS = "Swin", ("swin",), SwinSettings
    _RENAMES: ClassVar = {
        r"^swin\.": "",
        r"^(.*position_index)$": r"unused.\1",
        r"\.q_proj\.": ".self.query.",
        r"\.k_proj\.": ".self.key.",
        r"\.v_proj\.": ".self.value.",
        r"\.o_proj\.": ".output.dense.",
        r"\.relative_position_bias\.": ".self.",
        r"\.mlp\.fc1\.": ".intermediate.dense.",
        r"\.mlp\.fc2\.": ".output.dense.",
    }

    @classmethod
    def init(cls, key: Array, **settings: Any) -> Self:
        """Makes a model with random weights. It has a classifier if `classes` is not 0."""
        s = checked(SwinSettings, "Swin", settings)
        count = len(s.depths)
        if not 0 < count <= len(s.heads) or max(s.backbone_stages, default=0) >= count:
            raise ValueError(
                f"Swin: `depths` {s.depths} must have a stage, with `heads` {s.heads} for each, "
                f"and all of `backbone_stages` {s.backbone_stages}."
            )
        keys = iter(jax.random.split(key, sum(s.depths) + count + 1))
        rates = iter(np.linspace(0, s.drop_rate, sum(s.depths)).tolist())
        widths = [s.channels * 2**stage for stage in range(count)]

        def norm(width: int, eps: float = _EPS) -> nn.LayerNorm:
            return nn.LayerNorm.init(None, width, eps=eps)

        def block(stage: int, index: int) -> nn.WindowBlock:
            form: dict[str, Any] = {"window": s.window, "shift": index % 2 * (s.window // 2)}
            form |= {"mlp_ratio": s.mlp_ratio, "eps": s.eps, "drop_rate": next(rates)}
            made = nn.WindowBlock.init(next(keys), widths[stage], heads=s.heads[stage], **form)
            made = made if s.qkv_bias else replace(made, qkv=nn.Linear(made.qkv.weight))
            # A few huge values in the last stage's MLPs would round away the others in their rows.
            return nn.with_int8(made, s.int8 and stage < max(count - 1, 1))

        def merge(c: int) -> SwinMerge:
            return SwinMerge(norm(4 * c), nn.Linear.init(next(keys), 4 * c, 2 * c, bias=False))

        stage_norms = tuple(
            norm(c) if i in s.backbone_stages else None for i, c in enumerate(widths)
        )
        return cls(
            nn.Conv2d.init(next(keys), s.inputs, s.channels, s.patch_size, stride=s.patch_size),
            norm(s.channels),
            tuple(tuple(block(i, j) for j in range(depth)) for i, depth in enumerate(s.depths)),
            tuple(map(merge, widths[:-1])),
            None if s.backbone_stages else norm(widths[-1], s.eps),
            nn.Linear.init(next(keys), widths[-1], s.classes) if s.classes else None,
            s.labels,
            stage_norms if s.backbone_stages else None,
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which `init` makes a model of this form."""
        firsts, last = [stage[0] for stage in self.stages], self.stages[-1][-1]
        *_, side, inputs, channels = self.embedding.kernel.shape
        return {
            "channels": channels,
            "depths": tuple(map(len, self.stages)),
            "heads": tuple(block.heads for block in firsts),
            "window": last.window,
            "mlp_ratio": width_ratio(block.up.weight.shape[-2:] for block in firsts),
            "patch_size": side,
            "inputs": inputs,
            "qkv_bias": last.qkv.bias is not None,
            "eps": last.eps,
            "drop_rate": last.drop_rate,
            "classes": 0 if self.classifier is None else self.classifier.weight.shape[-1],
            "labels": self.labels,
            "backbone_stages": tuple(i for i, x in enumerate(self.stage_norms or ()) if x),
            "int8": firsts[0].qkv.int8,
        }

    @classmethod
    def _read(cls, config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
        config.require({"hidden_act": "gelu", "use_absolute_embeddings": False})
        settings = config.read(SwinSettings)
        classes = len(tensors.get("classifier.bias", ()))
        stages = range(len(settings["depths"]))
        return settings | {
            "classes": classes,
            "labels": config.labels(classes),
            "backbone_stages": [i for i in stages if f"{_STAGE_NORMS}stage{i + 1}.bias" in tensors],
        }

    def _owned(self) -> tuple[str, ...]:
        return "encoder.", "classifier.", _STAGE_NORMS

    def _table(self) -> Entry:
        def block(stage: int, index: int) -> Entry:
            return Module(
                f"encoder.layers.{stage}.blocks.{index}",
                norm1="layernorm_before",
                qkv=joined(*(f"attention.self.{x}" for x in ("query", "key", "value"))),
                table=Tensor("attention.self.relative_position_bias_table", (0, 1)),
                projection="attention.output.dense",
                norm2="layernorm_after",
                up="intermediate.dense",
                down="output.dense",
            )

        return Module(
            embedding="embeddings.patch_embeddings.projection",
            embedding_norm="embeddings.norm",
            stages=lambda stage: lambda index: block(stage, index),
            merges=lambda i: Module(
                f"encoder.layers.{i}.downsample", norm="norm", reduction="reduction"
            ),
            norm="layernorm",
            classifier="classifier",
            stage_norms=lambda i: f"{_STAGE_NORMS}stage{i + 1}",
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
    stem, side = model.embedding, len(model.embedding.kernel)
    padding = (0, -pixels.shape[-3] % side), (0, -pixels.shape[-2] % side)
    x = ops.patch_embed(pixels, stem.kernel, stem.bias, stride=stem.stride, padding=padding)
    x, maps = model.embedding_norm(x), []
    keys = iter(split_key(key, sum(map(len, model.stages))))
    for merge, blocks in zip((None, *model.merges), model.stages, strict=True):
        x = x if merge is None else merge(x)
        for block in blocks:
            if (side := min(x.shape[-3:-1])) <= block.window and model.stage_norms is None:
                block = replace(block, window=side, shift=(0, 0))
            x = block(x, key=next(keys))
        maps.append(x)
    for index, norm in enumerate(model.stage_norms or ()):
        maps[index] = maps[index] if norm is None else norm(maps[index])
    features = maps[-1] if model.norm is None else model.norm(x)
    # The last bits of XLA's own mean follow the thread count.
    pooled = ops.adaptive_avg_pool(features, (1, 1))[..., 0, 0, :]
    logits = None if model.classifier is None else model.classifier(pooled)
    return SwinOutput(tuple(maps), features, pooled, logits)
