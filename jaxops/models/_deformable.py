"""Builds deformable layers from the tensors of transformers' detection and segmentation models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxops.checkpoint._state_dict import StateDict
from jaxops.nn import DeformableAttention, DeformableDecoderLayer, DeformableEncoderLayer
from jaxops.nn._layers import LayerNorm, Mlp, MultiHeadAttention
from jaxops.ops._deformable import point_counts

_NAME = "deformable_layers"
_TORCH_EPS = 1e-5
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "silu", "swish": "silu"}
_DECODER = "decoder.layers.{}"


@dataclass(frozen=True)
class _Family:
    """Where a model's layers are. `{}` stands for a layer's number."""

    encoder: str | None = None
    decoder: str | None = _DECODER
    levels: str = "num_feature_levels"
    decoder_activation: str = "activation_function"


_FAMILIES = {
    "deformable_detr": _Family("encoder.layers.{}"),
    "grounding-dino": _Family("encoder.layers.{}.deformable_layer"),
    "mask2former": _Family("pixel_level_module.decoder.encoder.layers.{}", None),
    "rt_detr": _Family(decoder_activation="decoder_activation_function"),
    "rt_detr_v2": _Family(
        levels="decoder_n_levels", decoder_activation="decoder_activation_function"
    ),
    "d_fine": _Family(decoder_activation="decoder_activation_function"),
}
# Saved files, state dicts and the models differ in these names.
_RENAMES = {
    r"^model\.": "",
    r"\.mlp\.(?:fc1|layers\.0)\.": ".fc1.",
    r"\.mlp\.(?:fc2|layers\.1)\.": ".fc2.",
    r"\.out_proj\.": ".o_proj.",
    r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.": r".\1\2\3_proj.",
}


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _as_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # PyTorch's, which NumPy cannot take from a GPU or in bf16.
        tensor = tensor.detach().cpu()
        tensor = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return np.array(tensor)


def attention_from(
    state: StateDict,
    name: str,
    channels: int,
    heads: int,
    points: tuple[int, ...],
    projects: bool = True,
    **options: Any,
) -> DeformableAttention:
    total = heads * sum(points)
    return DeformableAttention(
        state.linear(f"{name}.value_proj", channels, channels) if projects else None,
        state.linear(f"{name}.sampling_offsets", channels, 2 * total),
        state.linear(f"{name}.attention_weights", channels, total),
        state.linear(f"{name}.output_proj", channels, channels) if projects else None,
        heads,
        points,
        **options,
    )


class _Builder:
    def __init__(self, state: StateDict, config: Mapping[str, Any], model: str) -> None:
        self.state, self.config, self.model, self.family = state, config, model, _FAMILIES[model]
        self.channels = self.setting("feature_size" if model == "mask2former" else "d_model")
        has_eps = model not in ("deformable_detr", "mask2former")
        self.eps = config.get("layer_norm_eps", _TORCH_EPS) if has_eps else _TORCH_EPS

    def setting(self, key: str) -> Any:
        if key not in self.config:
            raise ValueError(f"{_NAME}: the configuration of {self.model} lacks `{key}`.")
        return self.config[key]

    def choice(self, key: str, meanings: Mapping[str, str]) -> Any:
        if (value := self.setting(key)) not in meanings:
            raise ValueError(f"{_NAME}: `{key}` must be one of {list(meanings)}, got {value!r}.")
        return meanings[value]

    def points(self, key: str) -> tuple[int, ...]:
        return point_counts(_NAME, key, self.setting(key), self.setting(self.family.levels))

    def norm(self, name: str) -> LayerNorm:
        return self.state.layer_norm(name, self.channels, self.eps)

    def mlp(self, layer: str, key: str, activation: Any) -> Mlp:
        hidden, c = self.setting(key), self.channels
        layers = (
            self.state.linear(f"{layer}.fc1", c, hidden),
            self.state.linear(f"{layer}.fc2", hidden, c),
        )
        return Mlp(layers, activation)

    def encoder_layer(self, layer: str) -> DeformableEncoderLayer:
        points: tuple[int, ...]
        if self.model == "mask2former":
            heads, points = self.setting("num_attention_heads"), (4,) * 3
            mlp = self.mlp(layer, "encoder_feedforward_dim", "relu")
        else:
            heads, points = self.setting("encoder_attention_heads"), self.points("encoder_n_points")
            mlp = self.mlp(
                layer, "encoder_ffn_dim", self.choice("activation_function", _ACTIVATIONS)
            )
        return DeformableEncoderLayer(
            attention_from(self.state, f"{layer}.self_attn", self.channels, heads, points),
            self.norm(f"{layer}.self_attn_layer_norm"),
            mlp,
            self.norm(f"{layer}.final_layer_norm"),
        )

    def decoder_layer(self, layer: str) -> DeformableDecoderLayer:
        state, c, heads = self.state, self.channels, self.setting("decoder_attention_heads")
        has_text, has_gate = self.model == "grounding-dino", self.model == "d_fine"

        def multi_head(name: str) -> MultiHeadAttention:
            q, k, v, out = (state.linear(f"{layer}.{name}.{x}_proj", c, c) for x in "qkvo")
            return MultiHeadAttention(q, k, v, out, heads)

        options: dict[str, Any] = {}
        if self.model in ("rt_detr_v2", "d_fine"):
            options["offset_scale"] = float(self.setting("decoder_offset_scale"))
            options["sampling"] = self.choice(
                "decoder_method", {"default": "bilinear", "discrete": "discrete"}
            )
        points = self.points("decoder_n_points")
        return DeformableDecoderLayer(
            multi_head("self_attn"),
            self.norm(f"{layer}.self_attn_layer_norm"),
            attention_from(
                state, f"{layer}.encoder_attn", c, heads, points, not has_gate, **options
            ),
            state.layer_norm(f"{layer}.gateway.norm", c, _TORCH_EPS)
            if has_gate
            else self.norm(f"{layer}.encoder_attn_layer_norm"),
            self.mlp(
                layer, "decoder_ffn_dim", self.choice(self.family.decoder_activation, _ACTIVATIONS)
            ),
            self.norm(f"{layer}.final_layer_norm"),
            multi_head("encoder_attn_text") if has_text else None,
            self.norm(f"{layer}.encoder_attn_text_layer_norm") if has_text else None,
            state.linear(f"{layer}.gateway.gate", 2 * c, 2 * c) if has_gate else None,
        )


def deformable_layers(
    state_dict: Mapping[str, Any], config: Any
) -> tuple[tuple[DeformableEncoderLayer, ...], tuple[DeformableDecoderLayer, ...]]:
    """The deformable layers of a transformers model's encoder, and those of its decoder, in f32.

    It knows Deformable DETR, Grounding DINO, Mask2Former, RT-DETR, RT-DETRv2 and D-FINE. Backbones,
    heads and all other layers are left out.

    Args:
      state_dict: The model's, or the tensors of its saved file, as PyTorch tensors or arrays.
      config: The model's, or the contents of its `config.json`.
    """
    settings = config if isinstance(config, Mapping) else config.to_dict()
    if (model := settings.get("model_type")) not in _FAMILIES:
        raise ValueError(f"{_NAME}: `model_type` must be one of {list(_FAMILIES)}, got {model!r}.")
    family = _FAMILIES[model]

    def names(template: str | None, count: str) -> list[str]:
        if template and count not in settings:
            raise ValueError(f"{_NAME}: the configuration of {model} lacks `{count}`.")
        return [template.format(i) for i in range(settings[count])] if template else []

    encoder, decoder = (
        names(family.encoder, "encoder_layers"),
        names(family.decoder, "decoder_layers"),
    )
    owned = tuple(f"{name}." for name in encoder + decoder)
    tensors = {
        name: _as_numpy(tensor)
        for name, tensor in zip(map(_renamed, state_dict), state_dict.values(), strict=True)
        if name.startswith(owned) and not name.endswith("_points_scale")  # Those hold 1 / points.
    }
    builder = _Builder(state := StateDict(tensors, "this model"), settings, model)
    layers = tuple(map(builder.encoder_layer, encoder)), tuple(map(builder.decoder_layer, decoder))
    state.finish(owned)
    return jax.device_put(layers)
