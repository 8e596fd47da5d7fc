import jax
import numpy as np
import pytest
import skimage.data
from PIL import Image

from jaxops.cli import main
from jaxops.media import feature_pictures
from jaxops.media._pixels import to_pixels
from jaxops.models import Dinov2, Naf
from tests.models.test_dinov2 import write_backbone
from tests.support import assert_close

pytestmark = pytest.mark.any_jax


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxops.cli._main._cache_compilations", lambda: None)
    write_backbone(tmp_path / "dino")
    Image.fromarray(skimage.data.chelsea()).save("cat.png")
    return lambda line: main([*line.split(), "--backbone", "dino"])


def test_train_and_upsample(run, tmp_path, capsys):
    line = "train-naf cat.png --output naf.safetensors --held-out cat.png --channels 16 --crops 2"
    assert run(f"{line} --steps 2") == 0
    assert "cat.png: mean squared error" in capsys.readouterr().out
    naf = Naf.from_pretrained("naf.safetensors")
    fresh = jax.jit(lambda key: Naf.init(key, channels=16))(jax.random.key(0))
    assert all(
        (a != b).any()
        for a, b in zip(*map(jax.tree.leaves, (naf.branches, fresh.branches)), strict=True)
    )
    assert naf.periods == fresh.periods

    assert run("upsample cat.png --weights naf.safetensors --size 36") == 0
    pixels = to_pixels(skimage.data.chelsea(), (24, 36))
    want = naf.upsample(pixels, Dinov2.from_pretrained("dino")(pixels).features)
    assert_close(np.load("cat-features.npy"), want, 0)
    with Image.open("cat-features.png") as picture:
        assert picture.size == (72, 24)

    Image.new("RGB", (60_000, 1)).save("thin.png")
    assert run("upsample thin.png --weights naf.safetensors") == 1
    assert "over the limit of 4 megapixels" in capsys.readouterr().err
    assert not list(tmp_path.glob("thin-*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("upsample cat.png", "github.com/valeoai/NAF. To train your own, run `jaxops train-naf"),
        ("upsample cat.png --weights none.pth", "none.pth is not a file"),
        ("upsample cat.png --weights cat.png", "is named twice"),
        ("upsample cat.png --weights w --features out.txt", "must end in one of .npy"),
        ("upsample cat.png --weights w --size 5000", "--size is at most 2048"),
        ("train-naf cat.png dog.png --output w.safetensors", "dog.png is not a file"),
        ("train-naf cat.png --output w.safetensors --rate nan", "--rate must be between"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(run, tmp_path, capsys, line, message):
    assert run(line) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cat.png", "dino"]


def test_feature_pictures_share_their_colours():
    first = np.array([[[0.0, 5], [4, 5]]])
    left, right = feature_pictures(first, np.array([[[2.0, 5], [9, 5], [-9, 5]]]))
    assert left[..., 0].tolist() == [[0, 255]]
    assert right[..., 0].tolist() == [[128, 255, 0]]
