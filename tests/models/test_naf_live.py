"""NAF against a PyTorch version, and DINOv2 against transformers. Run with `pytest -m oracle`."""

import importlib

import numpy as np
import pytest
import skimage.data

from jaxops.models import Dinov2, Naf
from jaxops.ops._neighborhood import axis_taps
from tests.support import assert_close, relative_error

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


@pytest.fixture(scope="module")
def pair(torch, tmp_path_factory):
    """At the released model's sizes."""
    model = importlib.import_module("tests.models.naf_peer").random_model()
    assert (len(model.state_dict()), sum(x.numel() for x in model.parameters())) == (37, 662_528)
    path = tmp_path_factory.mktemp("naf") / "naf_release.pth"
    torch.save(model.state_dict(), path)
    return model, Naf.from_pretrained(path)


@pytest.mark.parametrize(
    ("image", "coarse", "size"),
    [
        ((72, 80), (9, 10), (72, 80)),
        ((61, 47), (10, 11), (25, 30)),
        ((150, 70), (9, 9), (27, 20)),
        ((37, 37), (12, 12), (37, 37)),
    ],
)
def test_naf(torch, pair, image, coarse, size):
    (model, naf), rng = pair, np.random.default_rng(0)
    image = skimage.data.astronaut()[50:, 180:][: image[0], : image[1]] / np.float32(255)
    features, uv = rng.standard_normal((*coarse, 24), "f4"), 1.2 * rng.random((50, 2), "f4") - 0.1
    dense = model.upsample(torch.tensor(image), torch.tensor(features), size)
    grid = torch.tensor(2 * uv - 1)[None, None]
    sampled = torch.nn.functional.grid_sample(
        dense.permute(2, 0, 1)[None], grid, padding_mode="border", align_corners=False
    )[0, :, 0].T
    error = relative_error(naf.upsample(image, features, size), dense)
    print(f"NAF from {coarse} to {size}: error {error:.1e}")
    assert error <= 1e-4
    assert_close(naf.sample(image, features, uv, size), sampled.numpy(), 1e-4)


def test_another_window_and_fewer_heads(torch, tmp_path):
    model = importlib.import_module("tests.models.naf_peer").random_model(64, 4, 7, 2)
    torch.save(model.state_dict(), tmp_path / "naf.pth")
    naf, rng = (
        Naf.from_pretrained(tmp_path / "naf.pth", kernel_size=7, heads=2),
        np.random.default_rng(0),
    )
    image, features = rng.random((30, 30, 3), "f4"), rng.standard_normal((8, 9, 6), "f4")
    want = model.upsample(torch.tensor(image), torch.tensor(features), (30, 30))
    assert_close(naf.upsample(image, features, 30), want.numpy(), 1e-4)


def test_the_taps_are_pytorchs_at_every_ratio():
    nearest_exact = importlib.import_module("tests.models.naf_peer").nearest_exact
    for coarse in range(1, 65):
        for fine in range(coarse, 300):
            assert (
                axis_taps(fine, coarse, 1, True)[:, 0].tolist()
                == nearest_exact(fine, coarse).tolist()
            )


def test_a_pth_file_runs_no_code(torch, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"image_encoder.rope.periods": Trap()}, tmp_path / "naf.pth")
    with pytest.raises(ValueError, match="not a flat state dict of tensors"):
        Naf.from_pretrained(tmp_path / "naf.pth")
    assert not (tmp_path / "ran").exists()


def test_dinov2_with_real_weights(torch):
    from transformers import Dinov2Model

    name = "facebook/dinov2-small"
    ours, model = Dinov2.from_pretrained(name), Dinov2Model.from_pretrained(name)
    photo = (skimage.data.coffee() / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    for pixels in (
        photo[None].astype("f4"),
        np.stack([photo[:224, :224], photo[-224:, -224:]], dtype="f4"),
    ):
        with torch.inference_mode():
            want = model(torch.tensor(pixels).permute(0, 3, 1, 2)).last_hidden_state.numpy()
        got = ours(pixels)
        error = relative_error(got.features.reshape(len(pixels), -1, 384), want[:, 1:])
        print(f"DINOv2 small on {pixels.shape[1:3]}: feature error {error:.1e}")
        assert error <= 1e-4
        assert_close(got.class_token, want[:, 0], 1e-4)
