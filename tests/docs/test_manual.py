"""The manual is true: its reference is the code's, its links lead somewhere, its examples run."""

import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from skimage import data

from jaxops.cli import _main
from jaxops.models import Naf
from tests.docs import kernels, reference
from tests.media import scene, videos
from tests.models import detectors
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def test_the_public_names_and_signatures_are_pinned():
    """They are a promise. Renew the page only for an addition that breaks no program."""
    assert reference.page().splitlines() == reference.PAGE.read_text().splitlines()


def test_the_tables_of_kernels_are_current():
    assert kernels.page().splitlines() == reference.KERNELS_PAGE.read_text().splitlines()
    assert kernels.gpu_table() in reference.GPU_PAGE.read_text()


def test_links_lead_somewhere():
    for page in PAGES:
        prose = BLOCK.sub("", page.read_text())
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path, anchor)


def _write_detectors():
    """Grounding DINO's few queries find fewer things than the examples' limits."""
    from tests.models import detector_peers as peers

    folder, sizes = (
        Path("IDEA-Research/grounding-dino-tiny"),
        {"encoder_layers": 1, "decoder_layers": 2},
    )
    peers.make(
        "GroundingDino", **peers.SMALL_GROUNDING | sizes | {"num_queries": 1}
    ).save_pretrained(folder)
    (folder / "vocab.txt").write_text(detectors.VOCABULARY)
    (folder / "preprocessor_config.json").write_text(
        '{"size": {"shortest_edge": 64, "longest_edge": 96}}'
    )
    peers.make("RfDetr", **peers.SMALL_RF | {"decoder_layers": 1}).save_pretrained(
        "Roboflow/rf-detr-base"
    )


@pytest.fixture
def _among_a_users_files(page, tmp_path, monkeypatch, video_checkpoint):
    """Small random models stand in for the hub's, in folders of the same names."""
    import transformers

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_main, "_cache_compilations", lambda: None)  # It is global.
    frames = [np.roll(data.astronaut(), 8 * index, 1) for index in range(10)]
    for folder in ("frames", "photos"):
        Path(folder).mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(f"frames/{index}.jpg")
    for name in ("photo.jpg", "other.jpg", "photos/a.jpg"):
        Image.fromarray(frames[0]).save(name)
    Image.fromarray(np.pad(scene.LABELS, ((208, 208), (192, 192)))).save("first.png")
    videos.write_video(Path("clip.mp4"), frames)
    jax.jit(lambda key: Naf.init(key, channels=16, blocks=0))(jax.random.key(0)).save(
        "naf.safetensors"
    )

    swin = transformers.SwinConfig(embed_dim=8, depths=[2], num_heads=[1])
    transformers.SwinForImageClassification(swin).save_pretrained(
        "microsoft/swin-tiny-patch4-window7-224"
    )
    dinov2 = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(dinov2).save_pretrained("facebook/dinov2-small")
    if "--text" in page.read_text():
        _write_detectors()
    Path("facebook/sam2.1-hiera-tiny").symlink_to(video_checkpoint)


@pytest.mark.oracle
@pytest.mark.usefixtures("_among_a_users_files")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page):
    """A page's blocks follow on from one another. `.ci/run` has the commands that install."""
    names = {"__name__": page.stem}
    for language, text in BLOCK.findall(page.read_text()):
        assert language in ("python", "sh")
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
            continue
        for line in text.replace("\\\n", "").splitlines():
            program, *words = shlex.split(line, comments=True)
            if program == "jaxops":
                assert _main.main(words) == 0, line
