"""Where checkpoints keep RF-DETR's settings and tensors. The table has the names of the files."""

import re
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from jaxops.checkpoint._names import Entry, Module, Tensor, numbered_layers, within
from jaxops.checkpoint._settings import Config
from jaxops.checkpoint._tensors import as_numpy
from jaxops.models._deformable import attention_table
from jaxops.models._dinov2 import Dinov2
from jaxops.models.detection import _processor
from jaxops.models.detection._rf_network import LOSS, RfDetrSettings, RfNetwork
from jaxops.models.detection._types import LossSettings

_DINOV2, _PROJECTOR = "backbone.0.encoder.encoder", "backbone.0.projector.stages.0"
# From the names in the state dict of transformers' model.
RENAMES = {
    r"^model\.": "",
    r"^backbone\.backbone\.": f"{_DINOV2}.",
    r"^backbone\.projector\.projector_layer\.": f"{_PROJECTOR}.0.",
    r"^backbone\.projector\.layer_norm\.": f"{_PROJECTOR}.1.",
    r"\.bottlenecks\.": ".m.",
    r"\.conv([12])\.conv\.": r".cv\1.conv.",
    r"\.conv([12])\.norm\.": r".cv\1.bn.",
    **{rf"\.attention{old}": f".attention{new}" for old, new in Dinov2._RENAMES.items() if new},
    r"\.mlp\.down_proj\.": ".mlp.weights_out.",
    r"^(decoder\.|enc_out)": r"transformer.\1",
    r"^reference_point_embed\.": "refpoint_embed.",
    r"\.decoder\.layernorm\.": ".decoder.norm.",
    r"\.self_attn_layer_norm\.": ".norm1.",
    r"\.cross_attn_layer_norm\.": ".norm2.",
    r"(\.layers\.\d+)\.layer_norm\.": r"\1.norm3.",
    r"(\.layers\.\d+)\.mlp\.fc(\d)\.": r"\1.linear\2.",
    r"\.self_attn\.o_proj\.": ".self_attn.out_proj.",
}
OWNED = f"{_DINOV2}.encoder.", "backbone.0.projector.", "transformer."

# A file has the queries', keys' and values' projections in one tensor.
_JOINED = re.compile(r"(.*\.self_attn)\.in_proj_(weight|bias)")
_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}


def _joined(names: Set[str]) -> dict[str, list[str]]:
    """Each such tensor's name, with those of its parts."""
    found = (match for name in names if (match := _JOINED.fullmatch(name)))
    return {x[0]: [x.expand(rf"\1.{part}_proj.\2") for part in "qkv"] for x in found}


def completed(tensors: dict[str, Any]) -> dict[str, Any]:
    tensors = dict(tensors)
    for name, parts in _joined(tensors.keys()).items():
        whole = np.atleast_1d(as_numpy(tensors.pop(name)))
        tensors |= zip(parts, np.array_split(whole, 3), strict=True)
    return tensors


def in_stored_form(tensors: dict[str, Any], stored: Set[str]) -> dict[str, Any]:
    tensors = dict(tensors)
    for name, parts in _joined(stored).items():
        tensors[name] = np.concatenate([tensors.pop(part) for part in parts])
    return tensors


def read_settings(config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
    config.require({"num_feature_levels": 1, "attention_bias": True})
    dinov2 = config.part("backbone_config", _SMALL | {"out_indices": RfDetrSettings.stages})
    dinov2.require({"apply_layernorm": True, "reshape_hidden_states": True})
    backbone = Dinov2._read(dinov2, {}) | {"antialias": True}
    stages = dinov2.stages(backbone["depth"])
    usual = tuple(i for i in range(max(stages, default=0) + 1) if i not in stages)
    windowed = dinov2.get("window_block_indexes", usual, least=0)
    classes = len(tensors.get("class_embed.bias", RfDetrSettings.labels))
    return config.read(RfDetrSettings) | {
        "backbone": backbone,
        "loss": config.read(LossSettings, **LOSS),
        "labels": config.labels(classes),
        "activation": config.activation("decoder_activation_function", "relu"),
        "projector_activation": config.activation("activation_function", "silu"),
        "stages": stages,
        "whole_blocks": [i for i in range(backbone["depth"]) if i not in windowed],
        **_processor.read_size(config, "height", "width"),
    }


def _normed(name: str) -> Entry:
    return Module(name, convolution="conv", norm="bn")


def _decoder_layer(index: int) -> Entry:
    projections = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
    return Module(
        f"transformer.decoder.layers.{index}",
        self_attention=Module("self_attn", **projections),
        self_attention_norm="norm1",
        attention=attention_table("cross_attn"),
        attention_norm="norm2",
        mlp=Module(layers=["linear1", "linear2"]),
        mlp_norm="norm3",
    )


def table(model: RfNetwork) -> Entry:
    return Module(
        backbone=within(_DINOV2, model.backbone._table()),
        projector=Module(
            _PROJECTOR,
            first=_normed("0.cv1"),
            blocks=lambda i: [_normed(f"0.m.{i}.cv1"), _normed(f"0.m.{i}.cv2")],
            last=_normed("0.cv2"),
            norm="1",
        ),
        proposal_heads=lambda i: Module(
            "transformer",
            projection=f"enc_output.{i}",
            norm=f"enc_output_norm.{i}",
            class_head=f"enc_out_class_embed.{i}",
            box_head=numbered_layers(f"enc_out_bbox_embed.{i}"),
        ),
        queries=Tensor("query_feat.weight", (0, 1)),
        offsets=Tensor("refpoint_embed.weight", (0, 1)),
        position_head=numbered_layers("transformer.decoder.ref_point_head"),
        decoder=_decoder_layer,
        norm="transformer.decoder.norm",
        class_head="class_embed",
        box_head=numbered_layers("bbox_embed"),
    )
