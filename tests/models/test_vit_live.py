"""DINOv2, DINOv3 and backbones under a prefix, against transformers itself."""

import jax
import numpy as np
import pytest
import skimage.data

from jaxops.media._pixels import to_pixels
from jaxops.models import Dinov2, Dinov3, Swin
from tests.models import test_deformable_live
from tests.models.test_swin import run
from tests.support import assert_close, relative_error

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4}
V2, V3 = SIZES | {"image_size": 24}, SIZES | {"intermediate_size": 40}
GATED = {"use_gated_mlp": True, "hidden_act": "silu"}
VARIANTS = {
    "plain": (Dinov2, "Dinov2Model", V2 | {"qkv_bias": False, "hidden_act": "gelu_new"}),
    "giant": (Dinov2, "Dinov2Model", V2 | {"use_swiglu_ffn": True}),
    "registers": (Dinov2, "Dinov2WithRegistersModel", V2),
    "giant-registers": (Dinov2, "Dinov2WithRegistersModel", V2 | {"use_swiglu_ffn": True}),
    "v3": (Dinov3, "DINOv3ViTModel", V3 | {"num_register_tokens": 4}),
    "v3-gated": (Dinov3, "DINOv3ViTModel", V3 | GATED | {"rope_theta": 30.0, "mlp_bias": False}),
    "v3-7b": (Dinov3, "DINOv3ViTModel", V3 | GATED | {"query_bias": False, "value_bias": False}),
}
# One side shrinks the table of positions, and the other enlarges it.
PIXELS = np.random.default_rng(0).standard_normal((2, 17, 44, 3), "f4")


def random_model(kind, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**settings)).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def all_tokens(out):
    registers = [] if out.register_tokens is None else [out.register_tokens]
    patches = jax.lax.collapse(out.features, 1, 3)
    return np.concatenate([out.class_token[:, None], *registers, patches], 1)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_both_ways(name, tmp_path):
    kind, *recipe = VARIANTS[name]
    theirs = random_model(*recipe)
    theirs.save_pretrained(tmp_path / "base")
    ours = kind.from_pretrained(tmp_path / "base")
    got, want = ours(PIXELS, stages=(0, 1, -1)), run(theirs, PIXELS, output_hidden_states=True)
    error = relative_error(all_tokens(got), want.last_hidden_state)
    print(f"{name}: error {error:.1e}")
    assert error <= 1e-4
    stages = [x[:, -44:].reshape(2, 4, 11, 48).numpy() for x in want.hidden_states]
    assert_close(got.stages, stages, 1e-4)

    inside = {f"backbone.0.{key}": x for key, x in theirs.state_dict().items()}
    assert_close(kind.from_state_dict(inside, theirs.config, prefix="backbone.0."), ours, 0)
    assert_close(kind.from_state_dict(ours.state_dict("a"), theirs.config, prefix="a"), ours, 0)

    halved = jax.tree.map(lambda x: np.asarray(x) / 2, ours)
    halved.save_pretrained(tmp_path / "tuned", base=tmp_path / "base")
    want = run(type(theirs).from_pretrained(tmp_path / "tuned"), PIXELS).last_hidden_state
    assert_close(all_tokens(halved(PIXELS, stages=(0, 1, -1))), want.numpy(), 1e-4)


def test_dinov3_at_its_published_small_size():
    theirs = random_model("DINOv3ViTModel", {"num_register_tokens": 4, "layerscale_value": 0.1})
    for weight in theirs.parameters():
        weight.data *= 0.2 if weight.ndim > 1 else 1
    pixels = to_pixels(skimage.data.chelsea(), (224, 320))[None]
    got = Dinov3.from_state_dict(theirs.state_dict(), theirs.config)(pixels)
    error = relative_error(all_tokens(got), run(theirs, pixels).last_hidden_state)
    print(f"DINOv3 ViT-S/16: error {error:.1e}")
    assert error <= 1e-4


def test_the_swin_inside_grounding_dino(tmp_path):
    from safetensors.numpy import load_file

    detector = test_deformable_live.make("grounding_dino")
    config, prefix = detector.config.backbone_config, "backbone.conv_encoder.model."
    swin = Swin.from_state_dict(detector.state_dict(), config, prefix=prefix)
    pixels = np.random.default_rng(0).standard_normal((1, 70, 90, 3), "f4")
    want = run(detector.backbone.conv_encoder.model, pixels).feature_maps
    assert_close(swin(pixels).stages[1:], [x.permute(0, 2, 3, 1).numpy() for x in want], 1e-4)
    detector.save_pretrained(tmp_path)  # Under the older names that published files have.
    saved = load_file(tmp_path / "model.safetensors")
    assert_close(Swin.from_state_dict(saved, config.to_dict(), prefix=prefix), swin, 0)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Dinov2, "facebook/dinov2-small"), (Swin, "microsoft/swin-tiny-patch4-window7-224")],
)
def test_int8_with_real_weights(kind, name):
    pixels = to_pixels(skimage.data.chelsea(), 224)
    want, got = (kind.from_pretrained(name, int8=int8)(pixels).features for int8 in (False, True))
    error = relative_error(got, want)
    print(f"{name} in int8: feature error {error:.1e}")
    assert 1e-3 < error < 0.1


def test_registers_with_real_weights():
    from transformers import AutoModel

    name = "facebook/dinov2-with-registers-small"
    pixels = to_pixels(skimage.data.chelsea(), (224, 322))[None]
    got, want = Dinov2.from_pretrained(name)(pixels), run(AutoModel.from_pretrained(name), pixels)
    error = relative_error(all_tokens(got), want.last_hidden_state)
    print(f"{name}: error {error:.1e}")
    assert error <= 1e-4
