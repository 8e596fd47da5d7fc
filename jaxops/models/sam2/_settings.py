"""SAM 2's settings, and where transformers' configuration has them."""

from dataclasses import dataclass
from typing import Any

from jaxops.checkpoint._settings import MOST_LAYERS, Config, checked, setting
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


@dataclass(frozen=True)
class Settings:
    """The defaults are those of SAM 2.1 tiny."""

    image_size: int = setting(1024, f"{_PROMPT}.image_size")
    # The image encoder's. Each of the first four has a number for each of its four stages.
    widths: tuple[int, ...] = setting((96, 192, 384, 768), f"{_HIERA}.embed_dim_per_stage")
    depths: tuple[int, ...] = setting((1, 2, 7, 2), f"{_HIERA}.blocks_per_stage", most=MOST_LAYERS)
    heads: tuple[int, ...] = setting((1, 2, 4, 8), f"{_HIERA}.num_attention_heads_per_stage")
    windows: tuple[int, ...] = setting((8, 4, 14, 7), f"{_HIERA}.window_size_per_stage")
    global_blocks: tuple[int, ...] = setting(
        (5, 7, 9), f"{_HIERA}.global_attention_blocks", least=0
    )
    position_grid: tuple[int, ...] = setting(
        (7, 7), f"{_HIERA}.window_positional_embedding_background_size"
    )
    mlp_ratio: float = setting(4.0, f"{_HIERA}.mlp_ratio")
    encoder_eps: float = setting(1e-6, f"{_HIERA}.layer_norm_eps")
    int8: bool = setting(False)
    # The prompt encoder's and the mask decoder's.
    width: int = setting(256, f"{_DECODER}.hidden_size", least=8)
    mask_channels: int = setting(16, f"{_PROMPT}.mask_input_channels", least=4)
    prompt_eps: float = setting(1e-6, f"{_PROMPT}.layer_norm_eps")
    decoder_heads: int = setting(8, f"{_DECODER}.num_attention_heads")
    decoder_mlp: int = setting(2048, f"{_DECODER}.mlp_dim")
    downsample: int = setting(2, f"{_DECODER}.attention_downsample_rate")
    candidates: int = setting(3, f"{_DECODER}.num_multimask_outputs", most=MOST_LAYERS)
    iou_depth: int = setting(3, f"{_DECODER}.iou_head_depth", least=2, most=MOST_LAYERS)
    iou_width: int = setting(256, f"{_DECODER}.iou_head_hidden_dim")
    stability_margin: float = setting(0.05, f"{_DECODER}.dynamic_multimask_stability_delta")
    least_stability: float = setting(0.98, f"{_DECODER}.dynamic_multimask_stability_thresh")
    # The tracker's. SAM 2.0 has neither of the last two.
    tracks: bool = setting(True)
    memory_width: int = setting(64, "memory_encoder_output_channels")
    memory_layers: int = setting(4, "memory_attention_num_layers", most=MOST_LAYERS)
    memory_mlp: int = setting(2048, "memory_attention_feed_forward_hidden_size")
    fuser_layers: int = setting(2, "memory_fuser_num_layers", most=MOST_LAYERS)
    fuser_mlp: int = setting(1024, "memory_fuser_intermediate_dim")
    marks_occlusion: bool = setting(True, "enable_occlusion_spatial_embedding")
    dates_pointers: bool = setting(True, "enable_temporal_pos_encoding_for_object_pointers")


def check_settings(given: dict[str, Any]) -> Settings:
    settings = checked(Settings, "Sam2", given)
    lengths = dict.fromkeys(("widths", "depths", "heads", "windows"), 4) | {"position_grid": 2}
    for name, length in lengths.items():
        if len(value := getattr(settings, name)) != length:
            raise ValueError(f"Sam2: `{name}` must be {length} numbers, got {value}.")
    return settings


def read_settings(config: Config) -> dict[str, Any]:
    tracks = config.model_type == VIDEO_TYPE
    config.require(_FIXED | _VIDEO_FIXED if tracks else _FIXED)
    return config.read(Settings) | {"tracks": tracks}
