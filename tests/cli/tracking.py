"""What the tests of `jaxops track` share."""

import json
import signal
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from jaxops.media import read_frames
from jaxops.models import Tracker
from tests.models import clips

FRAMES = clips.NOISE[:7]
OBJECTS = "--object cat --point 50,20 --object dog --frame 2 --box 8,6,60,40"
OUTPUTS = "--masks out --json out/m.json --overlay o.mp4"
PROMPTS = {0: {"cat": clips.CLICK}, 2: {"dog": clips.BOX}}


def expected(sam, prompts=PROMPTS, skipped=None):
    tracker, masks = sam.tracker(length=len(FRAMES)), {}
    for index, frame in enumerate(FRAMES):
        if index != skipped:
            tracker.seek(index)
            masks[index] = tracker.step(frame, prompts.get(index))
    return masks


def assert_masks(folder, want, name):
    assert [path.name for path in sorted(Path(folder).glob("*.png"))] == [
        f"{index:08}.png" for index in want
    ]
    for index, masks in want.items():
        with Image.open(f"{folder}/{index:08}.png") as file:
            np.testing.assert_array_equal(file, 255 * masks.get(name, np.zeros((48, 80))))


def assert_outputs(want):
    for name in ("cat", "dog"):
        assert_masks(f"out/{name}", want, name)
    coco = json.loads(Path("out/m.json").read_text())
    assert coco["info"] == {"jaxops_format": 1}
    assert [image["id"] for image in coco["images"]] == list(want)
    names = {each["id"]: each["name"] for each in coco["categories"]}
    got = {(a["image_id"], names[a["category_id"]]): a for a in coco["annotations"]}
    shown = {(i, name): m for i, masks in want.items() for name, m in masks.items() if m.any()}
    assert got.keys() == shown.keys() != set()
    for key, mask in shown.items():
        runs = rle.encode(np.asfortranarray(mask, "uint8"))
        assert got[key]["segmentation"] == {"size": [48, 80], "counts": runs["counts"].decode()}
        assert got[key]["area"] == mask.sum()
    assert np.shape(list(read_frames("o.mp4"))) == (len(want), 48, 80, 3)


def interrupt(number=signal.SIGINT):
    signal.raise_signal(number)


def stop_at(monkeypatch, index, stop=interrupt):
    """Gives the frames that are tracked."""
    step, stepped = Tracker.step, []

    def stopping(tracker, *arguments):
        stepped.append(tracker.index)
        masks = step(tracker, *arguments)
        if stepped.count(index) == 1 and stepped[-1] == index:
            stop()
        return masks

    monkeypatch.setattr(Tracker, "step", stopping)
    return stepped


def contents(*skipped):
    """Everything under the current folder, but for paths that contain any of `skipped`."""
    paths = [path for path in Path().rglob("*") if not any(x in str(path) for x in skipped)]
    return {str(path): path.read_bytes() if path.is_file() else None for path in paths}
