"""Builds deformable layers from the tensors of transformers' detection and segmentation models."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxops import nn
from jaxops.checkpoint import _tensors
from jaxops.checkpoint._names import Entry, Module
from jaxops.checkpoint._settings import MOST_LAYERS, Config

_TORCH_EPS = 1e-5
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
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
# Saved files, state dicts and the models differ in these names.
_RENAMES = {
    r"^model\.": "",
    r"\.mlp\.(?:fc1|layers\.0)\.": ".fc1.",
    r"\.mlp\.(?:fc2|layers\.1)\.": ".fc2.",
    r"^(.*_points_scale)$": r"unused.\1",  # These hold 1 / points.
    r"\.out_proj\.": ".o_proj.",
    r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.": r".\1\2\3_proj.",
}


def attention_table(name: str) -> Entry:
    return Module(
        name,
        value="value_proj",
        offsets="sampling_offsets",
        logits="attention_weights",
        output="output_proj",
    )


def encoder_table(name: str) -> Entry:
    return Module(
        name,
        attention=attention_table("self_attn"),
        attention_norm="self_attn_layer_norm",
        mlp=Module(layers=["fc1", "fc2"]),
        mlp_norm="final_layer_norm",
    )


def decoder_table(name: str, projections: Mapping[str, str], has_gate: bool = False) -> Entry:
    """`projections` names the modules of a `MultiHeadAttention`'s fields."""
    return Module(
        name,
        self_attention=Module("self_attn", **projections),
        self_attention_norm="self_attn_layer_norm",
        attention=attention_table("encoder_attn"),
        attention_norm="gateway.norm" if has_gate else "encoder_attn_layer_norm",
        mlp=Module(layers=["fc1", "fc2"]),
        mlp_norm="final_layer_norm",
        text_attention=Module("encoder_attn_text", **projections),
        text_attention_norm="encoder_attn_text_layer_norm",
        gate="gateway.gate",
    )


def _needed(config: Config, path: str, like: Any = 1, **limits: Any) -> Any:
    """A setting that has no default here, since each family has its own."""
    if config.find(path) is None:
        raise ValueError(f"The configuration of {config.model_type} lacks `{path}`.")
    return config.get(path, like, **limits)


def _shared_settings(config: Config, role: str) -> dict[str, Any]:
    """The keywords of `init` for an "encoder" or a "decoder" layer."""
    model, rate = config.model_type, config.get("dropout", 0.0)
    if model == "mask2former":
        sizes = {"channels": "feature_size", "heads": "num_attention_heads"}
        sizes["hidden"] = "encoder_feedforward_dim"
        settings = {name: _needed(config, path) for name, path in sizes.items()}
        return settings | {"levels": 3, "points": 4, "dropout": rate}
    family, points = _FAMILIES[model], f"{role}_n_points"
    activation = family.decoder_activation if role == "decoder" else "activation_function"
    return {
        "channels": _needed(config, "d_model"),
        "hidden": _needed(config, f"{role}_ffn_dim"),
        "heads": _needed(config, f"{role}_attention_heads"),
        "levels": _needed(config, family.levels),
        "points": _needed(config, points, 1 if isinstance(config.find(points), int) else ()),
        "activation": config.activation(activation, _needed(config, activation, "")),
        "eps": _TORCH_EPS
        if model == "deformable_detr"
        else config.get("layer_norm_eps", _TORCH_EPS),
        "dropout": rate,
    }


def _with_hidden_dropout(layer: Any, config: Config) -> Any:
    rate = config.get("activation_dropout", layer.dropout)
    return replace(layer, mlp=replace(layer.mlp, dropout=rate))


def _encoder_layer(key: jax.Array, config: Config) -> nn.DeformableEncoderLayer:
    layer = nn.DeformableEncoderLayer.init(key, **_shared_settings(config, "encoder"))
    return _with_hidden_dropout(layer, config)


def _decoder_layer(key: jax.Array, config: Config) -> nn.DeformableDecoderLayer:
    model, settings = config.model_type, _shared_settings(config, "decoder")
    settings["attention_dropout"] = config.get("attention_dropout", 0.0)
    if model in ("rt_detr_v2", "d_fine"):
        methods = {"default": "bilinear", "discrete": "discrete"}
        settings["offset_scale"] = _needed(config, "decoder_offset_scale", 0.5)
        settings["sampling"] = config.choose("decoder_method", "default", methods)
    layer = nn.DeformableDecoderLayer.init(key, text=model == "grounding-dino", **settings)
    if model == "d_fine":
        width = 2 * settings["channels"]
        layer = replace(
            layer,
            attention=replace(layer.attention, value=None, output=None),
            attention_norm=replace(layer.attention_norm, eps=_TORCH_EPS),
            gate=nn.Linear.init(key, width, width),
        )
    return _with_hidden_dropout(layer, config)


def deformable_layers(
    state_dict: Mapping[str, Any], config: Any, *, prefix: str = ""
) -> tuple[tuple[nn.DeformableEncoderLayer, ...], tuple[nn.DeformableDecoderLayer, ...]]:
    """The deformable layers of a transformers model's encoder, and those of its decoder, in f32.

    It knows Deformable DETR, Grounding DINO, Mask2Former, RT-DETR, RT-DETRv2 and D-FINE. Backbones,
    heads and all other layers are left out.

    Args:
      state_dict: The model's, or the tensors of its saved file, as PyTorch tensors or arrays.
      config: The model's, or the contents of its `config.json`.
      prefix: What the tensors' names start with, for a model inside a larger one.
    """
    config = Config(config, "This model")
    config.require_type("a deformable model", _FAMILIES)
    family = _FAMILIES[config.model_type]

    def names(template: str | None, count: str) -> list[str]:
        if template is None:
            return []
        return [
            template.format(i) for i in range(_needed(config, count, least=0, most=MOST_LAYERS))
        ]

    def blanks(init: Any, layers: list[str]) -> tuple:
        return (_tensors.blank(init, config),) * len(layers) if layers else ()

    encoder, decoder = (
        names(family.encoder, "encoder_layers"),
        names(family.decoder, "decoder_layers"),
    )
    shapes = blanks(_encoder_layer, encoder), blanks(_decoder_layer, decoder)
    has_gate = config.model_type == "d_fine"
    table = [
        [encoder_table(name) for name in encoder],
        [decoder_table(name, _PROJECTIONS, has_gate) for name in decoder],
    ]
    tensors, owned = _tensors.under(prefix, state_dict, _RENAMES), encoder + decoder
    return _tensors.load(shapes, table, tensors, "this model", tuple(f"{x}." for x in owned))
