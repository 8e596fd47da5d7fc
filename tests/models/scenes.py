"""The inputs on which SAM 2 is compared with transformers, live and from recorded values."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from skimage import data

RECORDED = Path(__file__).parent / "recorded"
TINY = "facebook/sam2.1-hiera-tiny"

# Every kind of block, with windows that need padding, at a size that compiles in a moment.
SMALL_CONFIG = {
    "model_type": "sam2",
    "vision_config": {
        "backbone_channel_list": [80, 40, 20, 10],
        "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        "fpn_hidden_size": 32,
        "backbone_config": {
            "model_type": "sam2_hiera_det_model",
            "hidden_size": 10,
            "embed_dim_per_stage": [10, 20, 40, 80],
            "blocks_per_stage": [1, 1, 3, 2],
            "num_attention_heads_per_stage": [1, 2, 4, 8],
            "window_size_per_stage": [4, 2, 6, 3],
            "global_attention_blocks": [3],
            "window_positional_embedding_background_size": [5, 5],
        },
    },
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 64},
    "mask_decoder_config": {
        "hidden_size": 32,
        "mlp_dim": 48,
        "num_attention_heads": 4,
        "iou_head_hidden_dim": 24,
    },
}


def write_small_checkpoint(folder, shapes, config=SMALL_CONFIG, biases=None):
    """Random tensors of the given names and shapes. RandomState's stream never changes."""
    tensors = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if "norm" in name and name.endswith("weight"):
            values = 1 + 0.2 * values
        elif name.endswith("bias"):
            values *= 0.2
        elif not any(word in name for word in ("embedding", "_embed.weight", "token.", "tokens.")):
            values *= np.prod(shape[1:]) ** -0.5
        if name in (biases or {}):
            values[:] = biases[name]
        tensors[name] = values.astype("float32")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def small_inputs():
    """Pixels for two images, and prompts of each kind for three objects in each."""
    rng = np.random.RandomState(0)
    pixels = rng.standard_normal((2, 64, 64, 3)).astype("f4")
    points = {
        "points": rng.uniform(0, 64, (2, 3, 2, 2)).astype("f4"),
        "labels": rng.randint(0, 2, (2, 3, 2)),
    }
    box = {"box": np.sort(rng.uniform(0, 64, (2, 3, 4))).astype("f4")}
    # transformers takes one mask an image, so these prompts have one object.
    mask = {"mask": 4 * rng.standard_normal((2, 1, 16, 16)).astype("f4")}
    one_object = {name: value[:, :1] for name, value in points.items()}
    return pixels, {
        "points": points,
        "candidates": points | {"multimask": True},
        "box": box,
        "points-and-box": points | box,
        "mask": mask,
        "mask-and-points": mask | one_object,
    }


def photos():
    """Photos that scikit-image ships, each with prompts in its own pixels."""
    return {
        "astronaut": (
            data.astronaut(),
            [{"points": [(220, 300)], "multimask": True}, {"box": (150, 15, 300, 190)}],
        ),
        "coffee": (
            data.coffee(),
            [{"points": [(290, 150)]}, {"points": [(130, 250), (290, 150)], "labels": [1, 0]}],
        ),
        "chelsea": (
            data.chelsea(),
            [{"points": [(170, 115)]}, {"points": [(260, 240)], "box": (220, 215, 305, 275)}],
        ),
    }


def waves():
    """Normalised pixels from a formula, which any machine computes alike."""
    y, x, c = np.indices((1024, 1024, 3))
    return np.sin(x * y / 9000 + c + np.cos(x / (17 + c))).astype("f4")


def sample(features):
    """A thin grid through an image's features, small enough to commit."""
    return np.asarray(features)[..., 3::13, 5::17, ::7]


def iou(a, b):
    return (a & b).sum() / (a | b).sum()
