"""Reads the settings of SAM 2 from the `config.json` that transformers writes."""

from dataclasses import dataclass, replace
from typing import Any

from jaxops.checkpoint._settings import Settings
from jaxops.models.sam2._state import MEMORY_REACH, POINTER_REACH

IMAGE_TYPE, VIDEO_TYPE = "sam2", "sam2_video"
_VISION, _HIERA = "vision_config", "vision_config.backbone_config"
_PROMPT, _DECODER = "prompt_encoder_config", "mask_decoder_config"

# Settings that transformers lets vary, but that all SAM 2.1 models share and this one is built on.
_FIXED = {
    f"{_VISION}.fpn_top_down_levels": [2, 3],
    f"{_VISION}.num_feature_levels": 3,
    f"{_VISION}.fpn_stride": 1,
    f"{_VISION}.fpn_padding": 0,
    f"{_HIERA}.hidden_act": "gelu",
    f"{_HIERA}.num_query_pool_stages": 3,
    f"{_HIERA}.query_stride": [2, 2],
    f"{_HIERA}.patch_stride": [4, 4],
    f"{_HIERA}.patch_padding": [3, 3],
    f"{_PROMPT}.hidden_act": "gelu",
    f"{_PROMPT}.patch_size": 16,
    f"{_DECODER}.num_hidden_layers": 2,
    f"{_DECODER}.dynamic_multimask_via_stability": True,
}
_VIDEO_FIXED = {
    "num_maskmem": MEMORY_REACH + 1,
    "max_object_pointers_in_encoder": POINTER_REACH + 1,
    "max_cond_frame_num": -1,
    "sigmoid_scale_for_mem_enc": 20,
    "sigmoid_bias_for_mem_enc": -10,
    "multimask_output_in_sam": True,
    "multimask_output_for_tracking": True,
    "multimask_min_pt_num": 0,
    "multimask_max_pt_num": 1,
    "memory_attention_num_attention_heads": 1,
    "memory_attention_feed_forward_hidden_act": "relu",
    "memory_attention_rope_theta": 10_000,
    "rope_parameters.rope_theta": 10_000,
    "mask_downsampler_stride": 2,
    "mask_downsampler_padding": 1,
    "mask_downsampler_hidden_act": "gelu",
    "memory_fuser_padding": 3,
    "memory_fuser_hidden_act": "gelu",
}

# Where each field of `Config` is, and the value that transformers takes if it is left out.
_FIELDS: dict[str, tuple] = {
    "image_size": (f"{_PROMPT}.image_size", 1024),
    "widths": (f"{_HIERA}.embed_dim_per_stage", [96, 192, 384, 768]),
    "depths": (f"{_HIERA}.blocks_per_stage", [1, 2, 7, 2]),
    "heads": (f"{_HIERA}.num_attention_heads_per_stage", [1, 2, 4, 8]),
    "windows": (f"{_HIERA}.window_size_per_stage", [8, 4, 14, 7]),
    "global_blocks": (f"{_HIERA}.global_attention_blocks", (5, 7, 9), 0),
    "position_grid": (f"{_HIERA}.window_positional_embedding_background_size", [7, 7]),
    "mlp_ratio": (f"{_HIERA}.mlp_ratio", 4.0),
    "encoder_eps": (f"{_HIERA}.layer_norm_eps", 1e-6),
    "width": (f"{_DECODER}.hidden_size", 256),
    "mask_channels": (f"{_PROMPT}.mask_input_channels", 16),
    "prompt_eps": (f"{_PROMPT}.layer_norm_eps", 1e-6),
    "decoder_heads": (f"{_DECODER}.num_attention_heads", 8),
    "decoder_mlp": (f"{_DECODER}.mlp_dim", 2048),
    "downsample": (f"{_DECODER}.attention_downsample_rate", 2),
    "candidates": (f"{_DECODER}.num_multimask_outputs", 3),
    "iou_depth": (f"{_DECODER}.iou_head_depth", 3),
    "iou_width": (f"{_DECODER}.iou_head_hidden_dim", 256),
    "stability_margin": (f"{_DECODER}.dynamic_multimask_stability_delta", 0.05),
    "least_stability": (f"{_DECODER}.dynamic_multimask_stability_thresh", 0.98),
}
_VIDEO_FIELDS: dict[str, tuple] = {
    "width": ("memory_encoder_output_channels", 64),
    "attention_layers": ("memory_attention_num_layers", 4),
    "attention_mlp": ("memory_attention_feed_forward_hidden_size", 2048),
    "fuser_layers": ("memory_fuser_num_layers", 2),
    "fuser_mlp": ("memory_fuser_intermediate_dim", 1024),
    "marks_occlusion": ("enable_occlusion_spatial_embedding", True),
    "dates_pointers": ("enable_temporal_pos_encoding_for_object_pointers", True),
}


@dataclass(frozen=True)
class VideoConfig:
    width: int
    attention_layers: int
    attention_mlp: int
    fuser_layers: int
    fuser_mlp: int
    marks_occlusion: bool
    dates_pointers: bool


@dataclass(frozen=True)
class Config:
    image_size: int
    widths: list[int]
    depths: list[int]
    heads: list[int]
    windows: list[int]
    global_blocks: list[int]
    position_grid: list[int]
    mlp_ratio: float
    encoder_eps: float
    width: int
    mask_channels: int
    prompt_eps: float
    decoder_heads: int
    decoder_mlp: int
    downsample: int
    candidates: int
    iou_depth: int
    iou_width: int
    stability_margin: float
    least_stability: float
    video: VideoConfig | None


def _read(settings: Settings, fixed: dict[str, Any], fields: dict[str, tuple]) -> dict[str, Any]:
    settings.require(fixed)
    return {field: settings.get(*where) for field, where in fields.items()}


def parse_config(settings: Settings) -> Config:
    image = _read(settings, _FIXED, _FIELDS)
    if settings.find("model_type", None) != VIDEO_TYPE:
        return Config(**image, video=None)
    return Config(**image, video=VideoConfig(**_read(settings, _VIDEO_FIXED, _VIDEO_FIELDS)))


def sizes_of(sam: Any) -> Config:
    """A configuration whose tensors have the names and shapes of this model's."""
    encoder, decoder, video = sam.image_encoder, sam.mask_decoder, sam.video

    def hidden(mlp: Any) -> int:
        return len(mlp.layers[0].bias)

    blocks, width = [stage[0] for stage in encoder.stages], len(sam.no_memory)
    widths = [len(block.projection.bias) for block in blocks]
    return replace(
        parse_config(Settings({"model_type": IMAGE_TYPE}, "", "SAM 2", IMAGE_TYPE)),
        widths=widths,
        depths=[len(stage) for stage in encoder.stages],
        windows=[len(encoder.stem.window)] * len(blocks),
        position_grid=list(encoder.stem.background.shape[:2]),
        # The loader rounds each product down, so this is just above the least ratio that fits.
        mlp_ratio=max(hidden(x.mlp) / c for x, c in zip(blocks, widths, strict=True)) + 1e-9,
        width=width,
        mask_channels=len(sam.prompt_encoder.mask_projection.weight),
        decoder_mlp=hidden(decoder.layers[0].mlp),
        downsample=width // len(decoder.final_attention.attend.query.bias),
        candidates=len(decoder.mask_heads) - 1,
        iou_depth=len(decoder.iou_head.layers),
        iou_width=hidden(decoder.iou_head),
        video=video
        and VideoConfig(
            width=len(video.occluded),
            attention_layers=len(video.attention.layers),
            attention_mlp=hidden(video.attention.layers[0].mlp),
            fuser_layers=len(video.encoder.blocks),
            fuser_mlp=len(video.encoder.blocks[0].up.bias),
            marks_occlusion=True,
            dates_pointers=True,
        ),
    )
