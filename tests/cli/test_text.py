"""`jaxops detect`, and `--text` in `segment` and `track`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import jaxops
from jaxops.cli import _detect, main
from jaxops.cli._detect import load_detector
from jaxops.media import read_frames, read_mask
from jaxops.models import Detections, GroundingDino, RfDetr
from jaxops.models.sam2._detecting import DetectingTracker
from tests.cli.tracking import FRAMES, OUTPUTS, contents, stop_at
from tests.models import detectors

pytestmark = pytest.mark.any_jax
BOXES = np.float32([[8, 6, 60, 40], [-3, 20, 30, 50]])
TEXT = "frames --text cat.../dog --every 2"


@pytest.fixture(autouse=True)
def _detector(monkeypatch, track):
    """It finds the first phrase on every frame, and the last one from frame 3 on."""

    def detect(model, image, phrases, threshold=0.35, size=None):
        is_early = any(np.array_equal(image, frame) for frame in FRAMES[:3])
        count = 0 if threshold > 0.9 else 1 if is_early else 2
        labels = [phrases[0], phrases[-1]][:count]
        return Detections(BOXES[:count], np.float32([0.9, 0.5])[:count], labels, np.arange(count))

    def small_masks(tracker):
        return {name: np.eye(2, dtype=bool)[int("dog" in name)] for name in tracker.names}

    monkeypatch.setattr(_detect, "load_detector", lambda _: detectors.small(GroundingDino))
    monkeypatch.setattr(GroundingDino, "detect", detect)
    # The masks of a random SAM 2 tell no objects apart.
    monkeypatch.setattr(DetectingTracker, "_small_masks", small_masks)
    monkeypatch.setattr(
        DetectingTracker, "_segment", lambda _, box: np.array([box[0] > 0, box[0] < 0])
    )


def run(command):
    return main(command.split())


def test_detect(capsys):
    assert run("detect frames/f_12.png --text cat.cow.Cow.dog --json b.json --overlay b.png") == 0
    assert "cat: 0.90 at 8,6,60,40\ndog: 0.50 at 0,20,30,48\n" in capsys.readouterr().out
    coco = COCO("b.json")
    assert [x["name"] for x in coco.cats.values()] == ["cat", "Cow", "dog"]
    found = [(x["category_id"], x["bbox"], x["score"]) for x in coco.anns.values()]
    assert found == [(1, [8, 6, 52, 34], 0.9), (3, [0, 20, 30, 28], 0.5)]
    drawn = np.asarray(Image.open("b.png"))
    assert (drawn[39, 50] == (0, 140, 255)).all() and (drawn[45, 70] == FRAMES[3][45, 70]).all()
    assert run("detect frames/f_0.png --text cat --threshold 1 --json b.json --overlay b.png") == 0
    assert not COCO("b.json").anns


def test_detect_with_fixed_classes(monkeypatch):
    monkeypatch.setattr(_detect, "load_detector", load_detector)
    jaxops.save("own", detectors.small(RfDetr))
    assert run("detect frames/f_0.png --model own --threshold 0 --json b.json") == 0
    coco = COCO("b.json")
    assert ([x["name"] for x in coco.cats.values()], len(coco.anns)) == (["cat", "dog", "a/b"], 5)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_segment(sam):
    outputs = "--mask m.png --json m.json --overlay o.png"
    assert run(f"segment frames/f_12.png --model model --text cat.dog {outputs}") == 0
    want, coco = [sam.segment(FRAMES[3], box=box).masks[0] for box in BOXES], COCO("m.json")
    np.testing.assert_array_equal([coco.annToMask(x) for x in coco.anns.values()], want)
    small, labels = int(want[1].sum() <= want[0].sum()), read_mask("m.png")
    np.testing.assert_array_equal(labels == small + 1, want[small])
    np.testing.assert_array_equal(labels > 0, want[0] | want[1])
    assert run("segment frames/f_0.png --text cat --threshold 1 --mask m.png --overlay o.png") == 0
    assert not read_mask("m.png").any()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("detect frames/f_0.png", "Say what to look for"),
        ("detect frames/f_0.png --text .", "has no phrase"),
        ("detect frames/f_0.png --text cat --threshold 35", "from 0 to 1"),
        ("detect frames/f_0.png --text cat --overlay frames/f_0.png", "named twice"),
        ("segment frames/f_0.png --text cat --point 1,1 --mask m.png", "cannot be combined"),
        ("segment frames/f_0.png --point 1,1 --json m.json", "--json needs --text"),
        ("track frames --point 1,1 --every 3 --masks out", "--every needs --text"),
        ("track frames --text cat --point 1,1 --masks out", "takes no --object"),
        ("track frames --text cat --every 0 --masks out", "`every` must be from 1"),
        ("track frames --text cat --masks frames", "named twice"),
    ],
)
def test_refusals(command, words, capsys):
    before = contents()
    assert run(command) == 1
    assert words in capsys.readouterr().err
    assert contents() == before


def test_track_resumes_and_replaces(track, monkeypatch):
    assert track(f"{TEXT} {OUTPUTS}") == (0, "")
    frames = {
        x.name: [int(png.stem) for png in sorted(x.iterdir())] for x in Path("out").glob("*-1")
    }
    assert frames == {"cat-1": list(range(7)), "_dog-1": [4, 5, 6]}
    names = [x["name"] for x in json.loads(Path("out/m.json").read_text())["categories"]]
    assert (names, len(list(read_frames("o.mp4")))) == (["cat-1", "_dog-1"], 7)

    whole, stepped = contents(), stop_at(monkeypatch, 5)
    assert track(f"{TEXT} {OUTPUTS}")[0] == 130
    assert contents("resume") == whole
    assert "differs in its every" in track(f"{TEXT} {OUTPUTS} --every 3 --resume")[1]
    assert track(f"{TEXT} {OUTPUTS} --resume") == (0, "")
    assert (stepped, contents()) == ([0, 1, 2, 3, 4, 5, 5, 6], whole)

    assert track(f"frames --text cat --threshold 1 {OUTPUTS}") == (0, "")
    assert [x.name for x in Path("out").iterdir()] == ["m.json"]


def test_track_spares_a_users_picture(track):
    Path("out/cat-7").mkdir(parents=True)
    Image.new("L", (80, 48)).save("out/cat-7/00000000.png")
    before = contents()
    assert "is not a mask from" in track(f"{TEXT} --masks out")[1]
    assert contents() == before
