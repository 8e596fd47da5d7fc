"""Reads the settings of SAM 2 from the `config.json` that transformers writes."""

from dataclasses import dataclass

from jaxops.checkpoint._settings import Settings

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


def parse_config(settings: Settings) -> Config:
    settings.require(_FIXED)
    return Config(**{field: settings.get(*where) for field, where in _FIELDS.items()})
