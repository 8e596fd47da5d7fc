import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxops.media import read_frames
from jaxops.models import Prompt, Sam2
from tests.cli.tracking import (
    FRAMES,
    OBJECTS,
    OUTPUTS,
    assert_masks,
    assert_outputs,
    contents,
    expected,
)
from tests.media.scene import PALETTE
from tests.media.videos import playback, write_video
from tests.models import clips

pytestmark = pytest.mark.any_jax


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


@pytest.mark.parametrize(("count", "length"), [(8, 8), (15, 15), (16, None)])
def test_a_short_clip_tells_the_model_its_length(track, monkeypatch, count, length):
    lengths, make = [], Sam2.tracker
    monkeypatch.setattr(
        Sam2, "tracker", lambda *a, **k: lengths.append(k["length"]) or make(*a, **k)
    )
    write_video("in.mkv", clips.NOISE[:count])  # Its header gives no number of frames.
    assert track("in.mkv --point 50,20 --json m.json") == (0, "")
    assert lengths == [length]


@pytest.mark.parametrize(("flag", "names"), [("", "1 2"), ("--object car", "car-1 car-2")])
def test_a_mask_with_two_labels_gives_two_objects(track, sam, flag, names):
    corner = np.indices((48, 80)).max(0) < 16
    image = Image.fromarray((clips.BLOB + 2 * corner).astype("uint8"))
    image.putpalette(PALETTE)
    image.save("two.png")
    assert track(f"frames {flag} --from-mask two.png --masks out") == (0, "")
    assert sorted(os.listdir("out")) == names.split()
    for name, mask in zip(names.split(), (clips.BLOB, corner), strict=True):
        assert_masks(f"out/{name}", expected(sam, {0: {"x": Prompt(mask=mask)}}), "x")


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.zeros((48, 80), bool), "m.png marks no object"),
        (np.zeros((48, 80, 4), "uint8"), "m.png marks no object"),
        (np.ones((48, 80), bool), "m.png has no background"),
        (clips.BLOB.T, "m.png is 48 x 80 pixels, but the frames are 80 x 48"),
        (np.arange(300, dtype="uint16").reshape(15, 20).repeat(8, 0).repeat(8, 1), "299 labels"),
    ],
)
def test_a_mask_that_cannot_serve_is_named(track, mask, message):
    Image.fromarray(mask).save("m.png")
    status, error = track("frames --from-mask m.png --masks out")
    assert status == 1 and message in error and not Path("out").exists()


def test_a_stack_and_a_box_that_reaches_past_it(track, sam):
    tifffile.imwrite("in.tif", FRAMES * np.uint16(16))
    assert track("in.tif --box -0.4,6,80.01,40 --masks out") == (0, "")
    assert_masks("out", expected(sam, {0: {"x": Prompt(box=(0, 6, 80, 40))}}), "x")


def test_the_overlay_keeps_the_timing(track):
    write_video("in.mkv", FRAMES[:4], times=(times := [0, 0.1, 1, 4.9]))
    for flag, want in (("", [*times, 5]), ("--fps 2", [0, 0.5, 1, 1.5, 2])):
        assert track(f"in.mkv --point 50,20 --overlay o.mp4 {flag}") == (0, "")
        got, end, _ = playback("o.mp4")
        np.testing.assert_allclose([*got, end], want, atol=1e-3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("frames --masks out", "Say where the object is"),
        ("frames --point 1,1", "Say where the result goes"),
        ("frames --point 80,1 --frame 3 --masks out", "80 wide and 48 high"),
        ("frames --box 80,1,90,9 --masks out", "is outside the picture"),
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
    before = contents()
    status, error = track(command)
    assert status and message in error and error.count("\n") == 1
    assert contents() == before
