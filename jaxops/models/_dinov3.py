"""DINOv3's vision transformers: their settings, and their tensors' names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import nn
from jaxops._core.pytree import pytree
from jaxops.checkpoint._names import Entry, Module, Tensor, joined
from jaxops.checkpoint._pretrained import Pretrained
from jaxops.checkpoint._settings import Config, checked, setting
from jaxops.models import _vit

_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}


@dataclass(frozen=True)
class Dinov3Settings(_vit.VitSettings):
    channels: int = setting(384, "hidden_size")
    heads: int = setting(6, "num_attention_heads")
    gated: bool = setting(False, "use_gated_mlp")
    patch_size: int = setting(16, "patch_size")
    eps: float = setting(1e-5, "layer_norm_eps")
    attention_dropout: float = setting(0.0, "attention_dropout")
    rope_base: float = setting(100.0, "rope_theta")
    query_bias: bool = setting(True, "query_bias")
    key_bias: bool = setting(False, "key_bias")
    value_bias: bool = setting(True, "value_bias")
    output_bias: bool = setting(True, "proj_bias")
    mlp_bias: bool = setting(True, "mlp_bias")


@pytree
class Dinov3(_vit.VisionTransformer, Pretrained):
    """DINOv3's vision transformer, such as "facebook/dinov3-vitl16-pretrain-lvd1689m"."""

    _TITLE, _TYPES, _SETTINGS = "a DINOv3 ViT", ("dinov3_vit",), Dinov3Settings
    _RENAMES: ClassVar = {r"^(model\.)+": ""}

    @classmethod
    def init(cls, key: Array, **settings: Any) -> Self:
        """Makes a model with random weights."""
        s, (shared, own) = checked(Dinov3Settings, "Dinov3", settings), jax.random.split(key)
        if s.channels % (4 * s.heads) or not s.rope_base:
            raise ValueError(
                "Dinov3: the rotary embedding needs heads whose width is a multiple of 4 and a "
                f"`rope_base` above 0; got {s.channels} / {s.heads} and {s.rope_base}."
            )
        parts = _vit.init_parts(shared, s, s.mlp_bias)

        def attention(key: Array) -> nn.MultiHeadAttention:
            """Its projections are apart, since they differ in having a bias."""
            made = nn.MultiHeadAttention.init(
                key, s.channels, heads=s.heads, bias=False, dropout=s.attention_dropout
            )
            biased: dict[str, Any] = {
                name: replace(getattr(made, name), bias=jnp.zeros(s.channels, "f4"))
                for name in _PROJECTIONS
                if getattr(s, f"{name}_bias")
            }
            return nn.with_int8(replace(made, **biased), s.int8)

        pairs = zip(parts["blocks"], jax.random.split(own, s.depth), strict=True)
        parts["blocks"] = tuple(replace(block, attention=attention(key)) for block, key in pairs)
        return cls(**parts, positions=None, rope_base=s.rope_base)

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which `init` makes a model of this form."""
        block = self.blocks[0]
        layers = {name: getattr(block.attention, name) for name in _PROJECTIONS}
        layers["mlp"] = block.mlp.layers[0]
        biases = {f"{name}_bias": layer.bias is not None for name, layer in layers.items()}
        return _vit.shared_settings(self) | {"rope_base": self.rope_base} | biases

    @classmethod
    def _read(cls, config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return config.read(Dinov3Settings) | {
            "hidden": config.get("intermediate_size", 1536),
            "activation": config.activation("hidden_act", "gelu"),
        }

    def _owned(self) -> tuple[str, ...]:
        return ("layer.",)

    def _table(self) -> Entry:
        up = joined("gate_proj", "up_proj") if self.blocks[0].mlp.gated else "up_proj"
        return Module(
            embedding="embeddings.patch_embeddings",
            class_token=Tensor("embeddings.cls_token", (None, None, 0)),
            register_tokens=Tensor("embeddings.register_tokens", (None, 0, 1)),
            blocks=lambda i: Module(
                f"layer.{i}",
                attention_norm="norm1",
                attention=Module("attention", **_PROJECTIONS),
                mlp_norm="norm2",
                mlp=Module("mlp", layers=[up, "down_proj"]),
                attention_gain="layer_scale1.lambda1",
                mlp_gain="layer_scale2.lambda1",
            ),
            norm="norm",
        )
