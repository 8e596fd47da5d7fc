"""Where transformers' checkpoints keep Grounding DINO's settings and tensors."""

import re
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from jaxops.checkpoint._names import Entry, Module, Tensor, numbered_layers, within
from jaxops.checkpoint._settings import Config
from jaxops.checkpoint._tensors import as_numpy
from jaxops.models._deformable import decoder_table, encoder_table
from jaxops.models._swin import Swin
from jaxops.models.detection import _processor
from jaxops.models.detection._bert import Bert
from jaxops.models.detection._grounding_network import GroundingNetwork, GroundingSettings
from jaxops.models.detection._types import LossSettings

_MM = "mm-grounding-dino"
TYPES = "grounding-dino", _MM
_TOKENIZERS = "tokenizer.json", "vocab.txt"
# jaxops does not read the last two, but copies them for transformers.
SIDE_FILES = *_TOKENIZERS, *_processor.FILES, "tokenizer_config.json", "special_tokens_map.json"

_SWIN, _BERT = "model.backbone.conv_encoder.model", "model.text_backbone"
RENAMES = {r"\.model\.swin\.": ".model.", **Swin._RENAMES, **Bert._RENAMES}
OWNED = (
    *("model.encoder.", "model.decoder.layers.", "model.input_proj_vision."),
    *(f"{_SWIN}.encoder.", f"{_SWIN}.hidden_states_norms.", f"{_BERT}.encoder."),
)

_PROJECTIONS = {"query": "query", "key": "key", "value": "value", "output": "out_proj"}
# A head's kind, layer and tensor. A file may hold any of the copies of a head that is shared.
_HEAD = re.compile(r"(?:model\.decoder\.)?(bbox|class)_embed\.(\d+)\.(.*)")


def _heads(tensors: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each stored head's name, its plain name, and that of the first layer's."""
    found = (match for name in tensors if (match := _HEAD.fullmatch(name)))
    return [(x[0], x.expand(r"\1_embed.\2.\3"), x.expand(r"\1_embed.0.\3")) for x in found]


def completed(tensors: dict[str, Any]) -> dict[str, Any]:
    heads = _heads(tensors)
    firsts = {first: tensors[name] for name, _, first in heads}
    return firsts | {plain: tensors[name] for name, plain, _ in heads} | tensors


def in_stored_form(tensors: dict[str, Any], stored: Set[str]) -> dict[str, Any]:
    heads = _heads(dict.fromkeys(stored))
    copies = {name: tensors.get(plain, tensors.get(first)) for name, plain, first in heads}
    return {name: x for name, x in (tensors | copies).items() if name in stored and x is not None}


def _are_alike(tensors: Mapping[str, Any], kind: str) -> bool:
    """Heads that differ are not shared, whatever the configuration says."""
    return all(
        np.array_equal(as_numpy(tensors[plain]), as_numpy(tensors[first]))
        for _, plain, first in _heads(tensors)
        if plain.startswith(kind)
    )


def read_settings(config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
    config.require({"two_stage": True, "position_embedding_type": "sine", "query_dim": 4})
    config.require({"embedding_init_target": True})
    swin = config.part("backbone_config", {"model_type": "swin", "out_indices": [2, 3, 4]})
    bert = config.part("text_config", {"model_type": "bert"})
    for part, kind in ((swin, Swin), (bert, Bert)):
        part.require_type(kind._TITLE, kind._TYPES)
    backbone, settings = Swin._read(swin, {}), config.read(GroundingSettings)
    backbone["backbone_stages"] = [i - 1 for i in swin.stages(len(backbone["depths"]))]
    shares_bias = config.get("decoder_cls_embed_share", True) and _are_alike(tensors, "class")
    return settings | {
        "backbone": backbone,
        "text": Bert._read(bert, {}),
        "loss": config.read(LossSettings),
        "activation": config.activation("activation_function", "relu"),
        "shared_boxes": settings["shared_boxes"] and _are_alike(tensors, "bbox"),
        "score_bias": config.model_type == _MM,
        "shared_bias": shares_bias,
        "tokenizer": next((config.files[x] for x in _TOKENIZERS if x in config.files), ""),
        **_processor.read_size(config, "shortest_edge", "longest_edge"),
    }


def _encoder_layer(index: int) -> Entry:
    def side(name: str) -> Entry:
        return Module(
            norm=f"layer_norm_{name}",
            key=f"attn.{name}_proj",
            value=f"attn.values_{name}_proj",
            output=f"attn.out_{name}_proj",
            gain=f"{name}_param",
        )

    return Module(
        f"model.encoder.layers.{index}",
        fusion=Module("fusion_layer", image=side("vision"), text=side("text")),
        text=Module(
            "text_enhancer_layer",
            attention=Module("self_attn", **_PROJECTIONS),
            attention_norm="layer_norm_before",
            mlp=Module(layers=["fc1", "fc2"]),
            mlp_norm="layer_norm_after",
        ),
        image=encoder_table("deformable_layer"),
    )


def table(model: GroundingNetwork) -> Entry:
    return Module(
        backbone=within(_SWIN, model.backbone._table()),
        neck=lambda level: lambda part: f"model.input_proj_vision.{level}.{part}",
        level_embedding=Tensor("model.level_embed", (0, 1)),
        bert=within(_BERT, model.bert._table()),
        text_projection="model.text_projection",
        encoder=_encoder_layer,
        proposal_projection="model.enc_output",
        proposal_norm="model.enc_output_norm",
        proposal_box_head=numbered_layers("model.encoder_output_bbox_embed"),
        proposal_bias=Tensor("model.encoder_output_class_embed.bias", ()),
        queries=Tensor("model.query_position_embeddings.weight", (0, 1)),
        position_head=numbered_layers("model.decoder.reference_points_head"),
        decoder=lambda i: decoder_table(f"model.decoder.layers.{i}", _PROJECTIONS),
        norm="model.decoder.layer_norm",
        box_heads=lambda i: numbered_layers(f"bbox_embed.{i}"),
        score_biases=lambda i: Tensor(f"class_embed.{i}.bias", ()),
    )
