"""Builds SAM 2's parts from tensors named and laid out as in transformers."""

import itertools
from typing import Any

from jaxops.checkpoint._state_dict import StateDict
from jaxops.models.sam2._config import Config
from jaxops.models.sam2._decoder import Attention, MaskDecoder, TwoWayLayer, Upscale
from jaxops.models.sam2._encoder import HieraBlock, ImageEncoder, Stem
from jaxops.models.sam2._prompt_encoder import FourierFeatures, PromptEncoder
from jaxops.nn._layers import Mlp, MultiHeadAttention
from jaxops.ops._math import Activation

IMAGE_PARTS = ("vision_encoder.", "prompt_encoder.", "mask_decoder.")
_TRANSFORMER_EPS, _UPSCALE_EPS = 1e-5, 1e-6  # Neither is in the configuration.


def mlp(state: StateDict, name: str, widths: list[int], activation: Activation = "relu") -> Mlp:
    parts = ["proj_in", *(f"layers.{i}" for i in range(len(widths) - 3)), "proj_out"]
    sizes = zip(parts, itertools.pairwise(widths), strict=True)
    return Mlp(tuple(state.linear(f"{name}.{part}", *size) for part, size in sizes), activation)


def _hiera_block(state: StateDict, config: Config, stage: int, index: int) -> HieraBlock:
    number = sum(config.depths[:stage]) + index
    name = f"vision_encoder.backbone.blocks.{number}"
    # A stage's first block still has the previous stage's input width and window.
    before = stage - 1 if stage > 0 and index == 0 else stage
    inputs, width = config.widths[before], config.widths[stage]
    return HieraBlock(
        attention_norm=state.layer_norm(f"{name}.layer_norm1", inputs, config.encoder_eps),
        qkv=state.linear(f"{name}.attn.qkv", inputs, 3 * width),
        projection=state.linear(f"{name}.attn.proj", width, width),
        mlp_norm=state.layer_norm(f"{name}.layer_norm2", width, config.encoder_eps),
        mlp=mlp(state, f"{name}.mlp", [width, int(width * config.mlp_ratio), width], "gelu"),
        shortcut=state.linear(f"{name}.proj", inputs, width) if before != stage else None,
        heads=config.heads[stage],
        window=None if number in config.global_blocks else config.windows[before],
    )


def image_encoder(state: StateDict, config: Config) -> ImageEncoder:
    name, c, side = "vision_encoder.backbone", config.widths[0], config.windows[0]

    def position(table: str, *size: int) -> Any:
        return state.take(f"{name}.{table}", 1, c, *size)[0].transpose(1, 2, 0)

    return ImageEncoder(
        stem=Stem(
            state.conv(f"{name}.patch_embed.projection", 3, c, side=7, stride=4, padding=3),
            position("pos_embed", *config.position_grid),
            position("pos_embed_window", side, side),
        ),
        stages=tuple(
            tuple(_hiera_block(state, config, stage, index) for index in range(depth))
            for stage, depth in enumerate(config.depths)
        ),
        laterals=tuple(
            state.pointwise(f"vision_encoder.neck.convs.{3 - stage}", width, config.width)
            for stage, width in enumerate(config.widths)
        ),
        reductions=(
            state.pointwise("mask_decoder.conv_s0", config.width, config.width // 8),
            state.pointwise("mask_decoder.conv_s1", config.width, config.width // 4),
        ),
    )


def _fourier(state: StateDict, name: str, width: int) -> FourierFeatures:
    return FourierFeatures(state.take(f"{name}.positional_embedding", 2, width // 2))


def prompt_encoder(state: StateDict, config: Config) -> PromptEncoder:
    name, c, wide = "prompt_encoder", config.width, config.mask_channels
    mask = f"{name}.mask_embed"
    return PromptEncoder(
        position=_fourier(state, f"{name}.shared_embedding", c),
        label_embeddings=state.take(f"{name}.point_embed.weight", 4, c),
        not_a_point=state.take(f"{name}.not_a_point_embed.weight", 1, c)[0],
        no_mask=state.take(f"{name}.no_mask_embed.weight", 1, c)[0],
        mask_convs=(
            state.conv(f"{mask}.conv1", 1, wide // 4, side=2, stride=2),
            state.conv(f"{mask}.conv2", wide // 4, wide, side=2, stride=2),
        ),
        mask_norms=(
            state.layer_norm(f"{mask}.layer_norm1", wide // 4, config.prompt_eps),
            state.layer_norm(f"{mask}.layer_norm2", wide, config.prompt_eps),
        ),
        mask_projection=state.pointwise(f"{mask}.conv3", wide, c),
    )


def mask_decoder(state: StateDict, config: Config) -> MaskDecoder:
    name, c, masks = "mask_decoder", config.width, config.candidates + 1
    narrow = c // config.downsample

    def attention(layer: str, part: str, norm: str, inner: int) -> Attention:
        q, k, v = (state.linear(f"{layer}.{part}.{x}_proj", c, inner) for x in "qkv")
        output = state.linear(f"{layer}.{part}.o_proj", inner, c)
        after = state.layer_norm(f"{layer}.{norm}", c, _TRANSFORMER_EPS)
        return Attention(MultiHeadAttention(q, k, v, output, config.decoder_heads), after)

    def two_way(layer: str) -> TwoWayLayer:
        return TwoWayLayer(
            among_tokens=attention(layer, "self_attn", "layer_norm1", c),
            tokens_to_image=attention(layer, "cross_attn_token_to_image", "layer_norm2", narrow),
            mlp=mlp(state, f"{layer}.mlp", [c, config.decoder_mlp, c]),
            mlp_norm=state.layer_norm(f"{layer}.layer_norm3", c, _TRANSFORMER_EPS),
            image_to_tokens=attention(layer, "cross_attn_image_to_token", "layer_norm4", narrow),
        )

    def upscale(part: str, inputs: int, outputs: int) -> Upscale:
        kernel = state.take(f"{name}.{part}.weight", inputs, outputs, 2, 2)
        return Upscale(kernel.transpose(0, 2, 3, 1), state.take(f"{name}.{part}.bias", outputs))

    tokens = {"obj_score_token": 1, "iou_token": 1, "mask_tokens": masks}
    rows = state.stacked({f"{name}.{token}.weight": n for token, n in tokens.items()}, c)
    iou_widths = [c, *[config.iou_width] * (config.iou_depth - 1), masks]
    return MaskDecoder(
        output_tokens=rows,
        position=_fourier(state, "shared_image_embedding", c),
        layers=tuple(two_way(f"{name}.transformer.layers.{i}") for i in range(2)),
        final_attention=attention(
            f"{name}.transformer", "final_attn_token_to_image", "layer_norm_final_attn", narrow
        ),
        upscales=(upscale("upscale_conv1", c, c // 4), upscale("upscale_conv2", c // 4, c // 8)),
        upscale_norm=state.layer_norm(f"{name}.upscale_layer_norm", c // 4, _UPSCALE_EPS),
        mask_heads=tuple(
            mlp(state, f"{name}.output_hypernetworks_mlps.{i}", [c, c, c, c // 8])
            for i in range(masks)
        ),
        iou_head=mlp(state, f"{name}.iou_prediction_head", iou_widths),
        object_head=mlp(state, f"{name}.pred_obj_score_head", [c, c, c, 1]),
        stability_margin=config.stability_margin,
        least_stability=config.least_stability,
    )
