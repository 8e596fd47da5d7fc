"""test_naf_live.py compares the real model with transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxops.models import Dinov2
from tests.support import assert_close, check_sharded_model


def write_backbone(folder):
    """A DINOv2 of one layer, 8 channels and patches of 2."""
    shapes = {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 10, 8)}
    shapes |= {f"encoder.layer.0.layer_scale{i}.lambda1": (8,) for i in (1, 2)}
    layers = {f"attention.attention.{x}": (8, 8) for x in ("query", "key", "value")}
    layers |= {"attention.output.dense": (8, 8), "mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    layers = {
        f"encoder.layer.0.{name}": x
        for name, x in (layers | {"norm1": (8,), "norm2": (8,)}).items()
    }
    layers |= {"layernorm": (8,), "embeddings.patch_embeddings.projection": (8, 3, 2, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    folder.mkdir()
    save_file(
        {n: rng.standard_normal(s, "f4") / 3 for n, s in shapes.items()},
        folder / "model.safetensors",
    )
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
    (folder / "config.json").write_text(
        json.dumps(sizes | {"model_type": "dinov2", "image_size": 6})
    )


def test_a_sharded_batch_and_a_ragged_edge(tmp_path):
    write_backbone(tmp_path / "dino")
    model = Dinov2.from_pretrained(tmp_path / "dino")
    pixels = np.random.default_rng(0).standard_normal((2, 5, 9, 3), "f4")
    check_sharded_model(model, pixels)
    assert_close(model(pixels), model(pixels[:, :4, :8]), 0)
    with pytest.raises(ValueError, match=r"at least 2, got \(2, 1, 9, 3\)"):
        model(pixels[:, :1])
