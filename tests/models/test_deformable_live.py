"""Each model's deformable layers beside transformers' own, with random weights."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxops import nn
from jaxops.models import deformable_layers
from tests.support import assert_close

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]
LEVELS, CHANNELS = ((9, 11), (5, 6), (3, 3)), 32
PIXELS = sum(h * w for h, w in LEVELS)
SIZES = {"d_model": CHANNELS, "decoder_layers": 2, "decoder_ffn_dim": 24, "num_feature_levels": 3}
DETR = SIZES | {"encoder_layers": 2, "encoder_ffn_dim": 40, "encoder_n_points": 2}
RESNET = {
    "model_type": "resnet",
    "hidden_sizes": [32] * 4,
    "depths": [1] * 4,
    "out_indices": [2, 3, 4],
}
SWIN = {"model_type": "swin", "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4}
BERT = {"model_type": "bert", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
REAL_TIME = SIZES | {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
# The class, its configuration, and the coordinates of a decoder's references.
MODELS = {
    "deformable_detr": ("DeformableDetrForObjectDetection", DETR | {"backbone_config": RESNET}, 2),
    "grounding_dino": (
        "GroundingDinoModel",
        DETR | {"backbone_config": SWIN | {"out_indices": [2, 3, 4]}, "text_config": BERT},
        4,
    ),
    "mask2former": (
        "Mask2FormerForUniversalSegmentation",
        {
            "backbone_config": SWIN | {"out_indices": [1, 2, 3, 4]},
            "feature_size": 32,
            "encoder_layers": 2,
        },
        2,
    ),
    "rt_detr": ("RTDetrForObjectDetection", REAL_TIME | {"decoder_activation_function": "gelu"}, 4),
    "rt_detr_v2": ("RTDetrV2Model", REAL_TIME | {"decoder_offset_scale": 0.8}, 4),
    "rt_detr_v2-discrete": ("RTDetrV2Model", REAL_TIME | {"decoder_method": "discrete"}, 4),
    "d_fine": ("DFineForObjectDetection", REAL_TIME | {"decoder_n_points": [3, 6, 3]}, 4),
}


def make(name):
    import torch
    import transformers

    kind = getattr(transformers, MODELS[name][0])
    torch.manual_seed(0)
    model = kind(kind.config_class(**MODELS[name][1])).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def padding():
    """The second picture fills part of each level."""
    levels = [np.outer(np.arange(h) < 0.7 * h, np.arange(w) < 0.6 * w) for h, w in LEVELS]
    return np.stack([np.ones(PIXELS, bool), np.concatenate(levels, None)])


def their_layer(name, model, is_encoder):
    """The last layer, as a function of the arrays that ours takes."""
    import torch

    base, keep, shapes = (
        getattr(model, "model", model),
        torch.tensor(padding()),
        torch.tensor(LEVELS),
    )
    levels = {"spatial_shapes_list": LEVELS, "spatial_shapes": shapes}
    if name == "mask2former":
        layer = base.pixel_level_module.decoder.encoder.layers[1]
        return lambda x, position, points: layer(x, ~keep, position, points, LEVELS)[0]
    layer = (base.encoder if is_encoder else base.decoder).layers[1]
    if is_encoder and name == "grounding_dino":
        return lambda x, *rest: layer.deformable_layer(x, keep, *rest, **levels)[0]
    if is_encoder:
        return lambda x, *rest: layer(x, keep, *rest, **levels)

    def decode(x, position, points, source, text):
        if name == "grounding_dino":
            given = {"vision_encoder_hidden_states": source, "vision_encoder_attention_mask": keep}
            given["text_encoder_hidden_states"] = text
            given["text_encoder_attention_mask"] = torch.tensor([0, 0, -torch.inf])
            return layer(x, position, points, **levels, **given)[0]
        mask = keep if name == "deformable_detr" else None
        given = {"encoder_hidden_states": source, "encoder_attention_mask": mask}
        return layer(x, position, points, **levels, **given)

    return decode


def ours(name, layer, x, position, points, source=None, text=None):
    options = {"position": position, "implementation": "native"}
    if name in ("deformable_detr", "grounding_dino", "mask2former"):
        options["source_mask"] = padding()
    if source is None:
        return layer(x, points, LEVELS, **options)
    if name == "grounding_dino":
        options |= {"text": text, "text_mask": np.arange(3) < 2}
    return layer(x, source, points, LEVELS, **options)


def compare(name, model, layer, is_encoder):
    import torch

    rng = np.random.default_rng(0)
    count = PIXELS if is_encoder else 13
    x, position, cotangent = rng.standard_normal((3, 2, count, CHANNELS), "f4")
    levels = 3 if name in ("deformable_detr", "grounding_dino", "mask2former") else 1
    points = rng.uniform(0.1, 0.9, (2, count, levels, 2 if is_encoder else MODELS[name][2]))
    arrays = [x, position, points.astype("f4")]
    arrays += [rng.standard_normal((2, n, CHANNELS), "f4") for n in (PIXELS, 3) if not is_encoder]

    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    model.zero_grad()
    want = their_layer(name, model, is_encoder)(*tensors)
    want.backward(torch.tensor(cotangent))
    got, pull_back = jax.vjp(jax.jit(lambda *xs: ours(name, *xs)), layer, *arrays)
    d_layer, *d_arrays = pull_back(cotangent)
    assert_close(got, want.detach().numpy())
    for gradient, tensor in zip(d_arrays, tensors, strict=True):
        assert_close(
            gradient, np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()
        )

    # The weights' gradients load as a layer too. A key's bias has none but for rounding errors.
    gradients = {
        k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in model.named_parameters()
    }
    theirs = deformable_layers(gradients, model.config)[not is_encoder][1]
    for a, b in zip(jax.tree.leaves(d_layer), jax.tree.leaves(theirs), strict=True):
        assert np.linalg.norm(a - b) <= 1e-5 * max(np.linalg.norm(b), 1)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_all_gradients(name, tmp_path):
    model = make(name)
    encoder, decoder = layers = deformable_layers(model.state_dict(), model.config)
    has_encoder = name in ("deformable_detr", "grounding_dino", "mask2former")
    assert (len(encoder), len(decoder)) == (2 * has_encoder, 2 * (name != "mask2former"))
    for stack in filter(None, layers):
        compare(name, model, stack[1], stack is encoder)

    model.save_pretrained(tmp_path)  # Under the older names that published files have.
    config = json.loads((tmp_path / "config.json").read_text())
    assert_close(deformable_layers(load_file(tmp_path / "model.safetensors"), config), layers, 0)


def test_reference_points():
    import torch

    model, keep = make("deformable_detr").model, padding()
    levels = np.split(keep, np.cumsum([h * w for h, w in LEVELS])[:-1], 1)
    masks = [torch.tensor(x.reshape(2, *size)) for x, size in zip(levels, LEVELS, strict=True)]
    want = torch.stack([model.get_valid_ratio(mask) for mask in masks], 1)
    ratios = nn.valid_ratios(keep, LEVELS)
    assert_close(ratios, want.numpy())
    want = model.encoder.get_reference_points(LEVELS, want, "cpu")
    assert_close(nn.encoder_reference_points(LEVELS, ratios), want.numpy())
