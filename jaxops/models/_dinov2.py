"""DINOv2: its settings, and its tensors' names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
from jax import Array

from jaxops._core.pytree import pytree
from jaxops.checkpoint._names import Entry, Module, Tensor, joined
from jaxops.checkpoint._pretrained import Pretrained
from jaxops.checkpoint._settings import Config, checked, setting
from jaxops.models import _vit

_WITH_REGISTERS = "dinov2_with_registers"


@dataclass(frozen=True)
class Dinov2Settings(_vit.VitSettings):
    dropout: float = setting(0.0, "hidden_dropout_prob")
    image_size: int = setting(224, "image_size")  # That for which the positions are stored.
    antialias: bool = setting(False)
    qkv_bias: bool = setting(True, "qkv_bias")


@pytree
class Dinov2(_vit.VisionTransformer, Pretrained):
    """DINOv2 in any size, with or without registers, such as "facebook/dinov2-small"."""

    _TITLE, _TYPES, _SETTINGS = "DINOv2", ("dinov2", _WITH_REGISTERS), Dinov2Settings
    _RENAMES: ClassVar = {
        r"^dinov2(_with_registers)?\.": "",
        r"\.q_proj\.": ".attention.query.",
        r"\.k_proj\.": ".attention.key.",
        r"\.v_proj\.": ".attention.value.",
        r"\.o_proj\.": ".output.dense.",
        r"\.down_proj\.": ".weights_out.",
    }

    @classmethod
    def init(cls, key: Array, **settings: Any) -> Self:
        """Makes a model with random weights."""
        s, (shared, own) = checked(Dinov2Settings, "Dinov2", settings), jax.random.split(key)
        if s.image_size < s.patch_size:
            raise ValueError(f"Dinov2: `image_size` must hold a patch, got {s.image_size}.")
        parts = _vit.init_parts(shared, s)
        if not s.qkv_bias:
            parts["blocks"] = tuple(map(_without_qkv_bias, parts["blocks"]))
        positions = _vit.small_normal(own, 1 + (s.image_size // s.patch_size) ** 2, s.channels)
        return cls(**parts, positions=positions, antialias=s.antialias)

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which `init` makes a model of this form."""
        model: Any = self
        return _vit.shared_settings(self) | {
            "image_size": math.isqrt(model.positions.shape[-2] - 1) * self.patch_size,
            "antialias": self.antialias,
            "qkv_bias": model.blocks[0].attention.qkv.bias is not None,
        }

    @classmethod
    def _read(cls, config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
        if config.model_type == _WITH_REGISTERS:
            settings = config.read(Dinov2Settings, patch_size=16, registers=4) | {"antialias": True}
        else:
            settings = config.read(Dinov2Settings) | {"registers": 0}
        hidden = int(settings["channels"] * config.get("mlp_ratio", 4.0))
        if config.get("use_swiglu_ffn", False):
            hidden = math.ceil(int(hidden * 2 / 3) / 8) * 8
            return settings | {"hidden": hidden, "activation": "silu", "gated": True}
        return settings | {"hidden": hidden, "activation": config.activation("hidden_act", "gelu")}

    def _owned(self) -> tuple[str, ...]:
        return ("encoder.",)

    def _table(self) -> Entry:
        layers: Entry = ["fc1", "fc2"]
        if self.blocks[0].mlp.gated:
            layers = [joined("gate_proj", "up_proj", whole="weights_in"), "weights_out"]
        qkv = joined("attention.query", "attention.key", "attention.value")
        return Module(
            embedding="embeddings.patch_embeddings.projection",
            class_token=Tensor("embeddings.cls_token", (None, None, 0)),
            register_tokens=Tensor("embeddings.register_tokens", (None, 0, 1)),
            positions=Tensor("embeddings.position_embeddings", (None, 0, 1)),
            blocks=lambda i: Module(
                f"encoder.layer.{i}",
                attention_norm="norm1",
                attention=Module("attention", qkv=qkv, output="output.dense"),
                mlp_norm="norm2",
                mlp=Module("mlp", layers=layers),
                attention_gain="layer_scale1.lambda1",
                mlp_gain="layer_scale2.lambda1",
            ),
            norm="layernorm",
        )


def _without_qkv_bias(block: Any) -> Any:
    qkv = replace(block.attention.qkv, bias=None)
    return replace(block, attention=replace(block.attention, qkv=qkv))
