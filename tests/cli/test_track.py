import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from jaxops.cli import _main, main
from jaxops.cli._track import journal
from jaxops.media import read_frames
from jaxops.models import Prompt, Tracker
from tests.media.videos import spoil, write_video
from tests.models import clips, scenes

FRAMES = clips.NOISE[:7]
OBJECTS = "--object cat --point 50,20 --object dog --frame 2 --box 8,6,60,40"
OUTPUTS = "--masks out --json out/m.json --overlay o.mp4"
PROMPTS = {0: {"cat": clips.CLICK}, 2: {"dog": clips.BOX}}


@pytest.fixture
def track(video_checkpoint, tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds `frames`, and gives its status and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_main, "_cache_compilations", lambda: None)  # It is global.
    Path("frames").mkdir()
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(f"frames/f_{4 * index}.png")
    Path("model").symlink_to(video_checkpoint)

    def run(command):
        try:
            status = main(["track", *command.split(), "--model", "model"])
        except SystemExit as exit_:
            status = exit_.code
        return status, capsys.readouterr().err

    return run


def expected(sam, prompts=PROMPTS, skipped=None):
    tracker, masks = sam.tracker(), {}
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


def test_named_objects_in_a_folder(track, sam):
    assert track(f"frames {OBJECTS} {OUTPUTS}") == (0, "")
    assert_outputs(expected(sam))
    assert sorted(os.listdir("out")) == ["cat", "dog", "m.json"]
    assert sorted(os.listdir()) == ["frames", "model", "o.mp4", "out"]


def test_one_object_from_a_mask_in_a_rotated_video(track, sam):
    write_video("in.mov", np.rot90(FRAMES, 1, (1, 2)), turn=(-90,))
    Image.fromarray(clips.BLOB.astype("uint8")).save("blob.png")
    assert track("in.mov --from-mask blob.png --frame 1 --masks a/b") == (0, "")
    assert_masks("a/b", expected(sam, {1: {"x": Prompt(mask=clips.BLOB)}}), "x")


def test_an_overlay_of_odd_size(track):
    write_video("in.mov", FRAMES[:2, :45, :77], "png", options={})
    assert track("in.mov --point 50,20 --overlay o.webm") == (0, "")
    assert np.shape(list(read_frames("o.webm"))) == (2, 46, 78, 3)


def stop_at(monkeypatch, index, stop):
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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes(track, sam, monkeypatch, number):
    want = expected(sam)
    stepped = stop_at(monkeypatch, 4, lambda: signal.raise_signal(number))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    status, error = track(f"frames {OBJECTS} {OUTPUTS}")
    signal.signal(signal.SIGINT, before)
    assert (status, error.count("\n")) == (130, 1)
    assert "Interrupted at frame 4 (frames/f_16.png). The frames before 4 are written" in error
    assert_outputs({index: want[index] for index in range(4)})

    assert (
        "differs in its fill_holes"
        in track(f"frames {OBJECTS} {OUTPUTS} --fill-holes 3 --resume")[1]
    )
    shutil.move("frames/f_4.png", "kept.png")
    shutil.copy("frames/f_0.png", "frames/f_4.png")
    assert "frame 1 (frames/f_4.png) has changed" in track(f"frames {OBJECTS} {OUTPUTS}")[1]
    assert_outputs({index: want[index] for index in range(4)})
    shutil.move("kept.png", "frames/f_4.png")

    assert track(f"frames {OBJECTS} {OUTPUTS}") == (0, "")
    assert stepped == [0, 1, 2, 3, 4, 4, 5, 6]
    assert_outputs(want)


def test_a_killed_run_resumes(track, sam, monkeypatch):
    """What is on the disk at frame 5 is two lines ahead of the saved tracker."""
    want, commit = expected(sam), journal.Journal.commit
    monkeypatch.setattr(journal, "_SECONDS_AT_RISK", -1)
    monkeypatch.setattr(
        journal.Journal, "commit", lambda self: self._latest.index <= 3 and commit(self)
    )
    stepped = stop_at(monkeypatch, 5, lambda: shutil.copytree("out", "at-the-kill"))
    track(f"frames {OBJECTS} {OUTPUTS}")
    shutil.rmtree("out")
    shutil.move("at-the-kill", "out")
    assert track(f"frames {OBJECTS} {OUTPUTS} --resume") == (0, "")
    assert stepped[7:] == [3, 4, 5, 6]
    assert_outputs(want)


def test_a_journal_of_format_1_resumes(track, sam, monkeypatch):
    """It was left by an interrupt at frame 4. Never write it again."""
    want, stepped = expected(sam), stop_at(monkeypatch, None, None)
    shutil.unpack_archive(
        scenes.RECORDED / "journal_v1.tar.xz", "out/.jaxops-resume", filter="data"
    )
    assert track(f"frames {OBJECTS} {OUTPUTS} --resume") == (0, "")
    assert stepped == [4, 5, 6]
    with Image.open("out/cat/00000000.png") as first:
        assert scenes.iou(np.asarray(first) > 0, want[0]["cat"]) > 0.99


def test_a_mended_frame(track, sam):
    want, file = expected(sam), Path("frames/f_12.png")
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    status, error = track(f"frames {OBJECTS} {OUTPUTS}")
    assert (status, error.count("\n")) == (1, 1)
    assert "Cannot decode frame 3 (frames/f_12.png)" in error
    assert_outputs({index: want[index] for index in range(3)})
    file.write_bytes(whole)
    assert track(f"frames {OBJECTS} {OUTPUTS}") == (0, "")
    assert_outputs(want)


@pytest.mark.filterwarnings("default::UserWarning")
def test_a_skipped_frame(track, sam):
    spoil(write_video("in.mov", FRAMES, "png", options={}), 3)
    assert "Cannot decode frame 3 of in.mov" in track(f"in.mov {OBJECTS} {OUTPUTS}")[1]
    status, warning = track(f"in.mov {OBJECTS} {OUTPUTS} --skip-damaged")
    assert status == 0 and "frame 3 of in.mov" in warning
    assert_outputs(expected(sam, skipped=3))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("frames --masks out", "Say where the object is"),
        ("frames --point 1,1", "Say where the result goes"),
        ("frames --point 80,1 --frame 3 --masks out", "80 wide and 48 high"),
        ("frames --point 1,1 --frame 7 --masks out", "no frame 7: frames has 7"),
        ("frames --point 1,1 --frame 1 --frame 2 --masks out", "--frame is given 2 times"),
        ("frames --point 1,1 --object a --point 2,2 --masks out", "Put --object NAME before"),
        ("frames --object ../a --point 1,1 --masks out", "no slash"),
        ("frames --object a --point 1,1 --object A --point 1,1 --masks out", "their case"),
        ("frames --object a --point 1,1 --object a --point 2,2 --masks out", "twice on frame 0"),
        ("frames --point 1,1 --masks frames", "would be overwritten"),
        ("frames --point 1,1 --masks frames/f_0.png/x", "is not a folder"),
        ("frames --point 1,1 --overlay o.gif", "must end in one of .mp4"),
        ("frames --point 1,1 --masks out --size 100", "multiple of 32"),
        ("absent.mp4 --point 1,1 --masks out", "neither a video file nor a folder"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(track, command, message):
    before = sorted(Path().rglob("*"))
    status, error = track(command)
    assert status and message in error and error.count("\n") == 1
    assert sorted(Path().rglob("*")) == before
