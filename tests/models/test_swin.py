"""Swin against transformers itself. Run with `pytest -m oracle`."""

import json

import jax
import numpy as np
import pytest
import skimage.data

from jaxops.models import Swin
from tests.support import assert_close, check_sharded_model, relative_error

pytestmark = pytest.mark.oracle


def random_model(kind, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 3], "window_size": 4}
    model = getattr(transformers, kind)(transformers.SwinConfig(**sizes | settings)).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def run(model, pixels, **options):
    import torch

    with torch.inference_mode():
        return model(torch.tensor(pixels).permute(0, 3, 1, 2), **options)


def test_real_weights_on_a_photo():
    from transformers import SwinForImageClassification

    name = "microsoft/swin-tiny-patch4-window7-224"
    swin, model = Swin.from_pretrained(name), SwinForImageClassification.from_pretrained(name)
    cat = (skimage.data.chelsea()[None] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    # The larger comes first, since a layer of transformers drops its shift for good on a small map.
    for pixels in (cat.astype("f4"), cat[:, 40:264, 110:334].astype("f4")):
        got = swin(pixels)
        want = run(model.swin, pixels).last_hidden_state
        error = relative_error(got.features.reshape(want.shape), want)
        print(f"Swin tiny on {pixels.shape[1:3]}: feature error {error:.1e}")
        assert error <= 1e-4
        assert_close(got.logits, run(model, pixels).logits.numpy(), 1e-4)
        assert "cat" in swin.labels[got.logits.argmax()]


@pytest.mark.parametrize("original_names", [True, False])
def test_a_bare_model_at_an_odd_size(tmp_path, original_names):
    model = random_model("SwinModel", qkv_bias=original_names, mlp_ratio=2.5, layer_norm_eps=0.01)
    model.save_pretrained(tmp_path, save_original_format=original_names)
    pixels = np.random.default_rng(0).standard_normal((2, 35, 43, 3), "f4")
    got = Swin.from_pretrained(tmp_path)(pixels)
    want = run(
        model, pixels, output_hidden_states=True, output_hidden_states_before_downsampling=True
    )
    stages = [x.permute(0, 2, 3, 1).numpy() for x in want.reshaped_hidden_states[1:]]
    assert_close((got.stages, got.pooled), (stages, want.pooler_output.numpy()), 1e-4)
    assert got.logits is None
    if original_names:
        check_sharded_model(Swin.from_pretrained(tmp_path), pixels)


def test_gradients_stochastic_depth_and_a_map_within_one_window(tmp_path):
    import torch

    model = random_model("SwinForImageClassification", drop_path_rate=0.5)
    model.save_pretrained(tmp_path)
    swin = Swin.from_pretrained(tmp_path)
    pixels = np.random.default_rng(0).standard_normal((4, 32, 40, 3), "f4")
    model(torch.tensor(pixels).permute(0, 3, 1, 2)).logits.square().sum().backward()
    got = jax.jit(jax.grad(lambda swin: (swin(pixels).logits ** 2).sum()))(swin)
    bias = model.swin.encoder.layers[0].blocks[1].attention.relative_position_bias
    stem = model.swin.embeddings.patch_embeddings.projection
    want = bias.relative_position_bias_table.grad, stem.weight.grad.permute(2, 3, 1, 0)
    assert_close((got.stages[0][1].table, got.embedding.kernel), [x.numpy() for x in want], 1e-4)

    rates = [block.drop_rate for stage in swin.stages for block in stage]
    assert rates == pytest.approx([0, 1 / 6, 1 / 3, 1 / 2])
    assert relative_error(swin(pixels, key=jax.random.key(0)).logits, swin(pixels).logits) > 0.01
    assert np.isfinite(swin(pixels[:, :9]).logits).all()  # transformers refuses this size.

    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "swinv2"}))
    with pytest.raises(ValueError, match=r"is not Swin .* got 'swinv2'"):
        Swin.from_pretrained(tmp_path)
