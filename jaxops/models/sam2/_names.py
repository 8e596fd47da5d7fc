"""The names and layouts of SAM 2's tensors, which are those of transformers."""

import weakref
from typing import Any

from jaxops.checkpoint._names import Entry, Module, Tensor, pointwise
from jaxops.checkpoint._tensors import digest_of
from jaxops.models.sam2._decoder import MaskDecoder
from jaxops.models.sam2._encoder import ImageEncoder
from jaxops.models.sam2._network import Network

IMAGE_PARTS = ("vision_encoder.", "prompt_encoder.", "mask_decoder.")
VIDEO_PARTS = ("memory_attention.", "memory_encoder.", "object_pointer_proj.")
# transformers ties these two, and some of its versions save only one.
TIED = (
    "shared_image_embedding.positional_embedding",
    "prompt_encoder.shared_embedding.positional_embedding",
)
_ROW, _MATRIX = (None, 0), (0, 1)
_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _mlp(name: str, depth: int) -> Entry:
    return Module(name, layers=["proj_in", *(f"layers.{i}" for i in range(depth - 2)), "proj_out"])


def _projections(name: str) -> Entry:
    return Module(name, query="q_proj", key="k_proj", value="v_proj", output="o_proj")


def image_encoder(encoder: ImageEncoder) -> Entry:
    def block(stage: int, index: int) -> Entry:
        number = sum(map(len, encoder.stages[:stage])) + index
        return Module(
            f"vision_encoder.backbone.blocks.{number}",
            attention_norm="layer_norm1",
            attention=Module("attn", qkv="qkv", output="proj"),
            mlp_norm="layer_norm2",
            mlp=_mlp("mlp", 2),
            shortcut="proj",
        )

    return Module(
        stem=Module(
            "vision_encoder.backbone",
            projection="patch_embed.projection",
            background=Tensor("pos_embed", (None, 2, 0, 1)),
            window=Tensor("pos_embed_window", (None, 2, 0, 1)),
        ),
        stages=lambda stage: lambda index: block(stage, index),
        laterals=lambda stage: pointwise(f"vision_encoder.neck.convs.{3 - stage}"),
        reductions=lambda stage: pointwise(f"mask_decoder.conv_s{stage}"),
    )


_PROMPT_ENCODER = Module(
    "prompt_encoder",
    position=Module(frequencies=Tensor("shared_embedding.positional_embedding", _MATRIX)),
    label_embeddings=Tensor("point_embed.weight", _MATRIX),
    not_a_point=Tensor("not_a_point_embed.weight", _ROW),
    no_mask=Tensor("no_mask_embed.weight", _ROW),
    mask_convs=["mask_embed.conv1", "mask_embed.conv2"],
    mask_norms=["mask_embed.layer_norm1", "mask_embed.layer_norm2"],
    mask_projection=pointwise("mask_embed.conv3"),
)


def mask_decoder(decoder: MaskDecoder) -> Entry:
    def attention(name: str, norm: str, within: str = "") -> Entry:
        return Module(within, attend=_projections(name), norm=norm)

    name = "mask_decoder"
    tokens = tuple(f"{name}.{x}.weight" for x in ("obj_score_token", "iou_token", "mask_tokens"))
    return Module(
        output_tokens=Tensor(tokens, _MATRIX, starts=(1, 2)),
        position=Module(frequencies=Tensor(TIED[0], _MATRIX)),
        layers=lambda i: Module(
            f"{name}.transformer.layers.{i}",
            among_tokens=attention("self_attn", "layer_norm1"),
            tokens_to_image=attention("cross_attn_token_to_image", "layer_norm2"),
            mlp=_mlp("mlp", 2),
            mlp_norm="layer_norm3",
            image_to_tokens=attention("cross_attn_image_to_token", "layer_norm4"),
        ),
        final_attention=attention(
            "final_attn_token_to_image", "layer_norm_final_attn", f"{name}.transformer"
        ),
        upscales=lambda i: Module(
            f"{name}.upscale_conv{i + 1}", kernel=Tensor("weight", (0, 3, 1, 2)), bias="bias"
        ),
        upscale_norm=f"{name}.upscale_layer_norm",
        mask_heads=lambda i: _mlp(f"{name}.output_hypernetworks_mlps.{i}", 3),
        iou_head=_mlp(f"{name}.iou_prediction_head", len(decoder.iou_head.layers)),
        object_head=_mlp(f"{name}.pred_obj_score_head", 3),
    )


_VIDEO = Module(
    attention=Module(
        "memory_attention",
        layers=lambda i: Module(
            f"layers.{i}",
            within_norm="layer_norm1",
            across_norm="layer_norm2",
            mlp_norm="layer_norm3",
            within=_projections("self_attn"),
            across=_projections("cross_attn_image"),
            mlp=Module(layers=["linear1", "linear2"]),
        ),
        norm="layer_norm",
    ),
    encoder=Module(
        "memory_encoder",
        mask_layers=lambda i: [f"mask_downsampler.layers.{i}.{x}" for x in ("conv", "layer_norm")],
        mask_projection=pointwise("mask_downsampler.final_conv"),
        feature_projection=pointwise("feature_projection"),
        blocks=lambda i: Module(
            f"memory_fuser.layers.{i}",
            depthwise="depthwise_conv",
            norm="layer_norm",
            mlp=Module(layers=["pointwise_conv1", "pointwise_conv2"]),
            gain="scale",
        ),
        projection=pointwise("projection"),
    ),
    ages=Tensor("memory_temporal_positional_encoding", (0, None, None, 1)),
    occluded=Tensor("occlusion_spatial_embedding_parameter", _ROW),
    pointer_head=_mlp("object_pointer_proj", 3),
    pointer_age="temporal_positional_encoding_projection_layer",
    no_pointer=Tensor("no_object_pointer", _ROW),
    mask_downsample="mask_downsample",
)


def network(sam: Network) -> Entry:
    return Module(
        image_encoder=image_encoder(sam.image_encoder),
        prompt_encoder=_PROMPT_ENCODER,
        mask_decoder=mask_decoder(sam.mask_decoder),
        no_memory=Tensor("no_memory_embedding", (None, None, 0)),
        video=_VIDEO,
    )


def digest(sam: Network) -> str:
    """That of its weights, which is worked out once."""
    if sam not in _digests:
        _digests[sam] = digest_of(sam, network(sam))
    return _digests[sam]
