"""A run of `jaxops track` that stops leaves what it has, and goes on from there."""

import errno
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from jaxops.cli._track import journal
from jaxops.media._coco import CocoWriter
from jaxops.media._write_video import VideoWriter
from tests.cli.tracking import (
    FRAMES,
    OBJECTS,
    OUTPUTS,
    assert_masks,
    assert_outputs,
    expected,
    interrupt,
    stop_at,
)
from tests.media.videos import cut_off, spoil, write_video
from tests.models import clips, scenes

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_resumes(track, sam, monkeypatch, number):
    want = expected(sam)
    stepped = stop_at(monkeypatch, 4, lambda: interrupt(number))
    status, error = track(f"frames {OBJECTS} {OUTPUTS}")
    assert (status, error.count("\n")) == (130, 1)
    assert "Interrupted at frame 4 (frames/f_16.png). The frames before 4 are written" in error
    assert_outputs({index: want[index] for index in range(4)})
    assert not list(Path().rglob("*draft*"))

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
    assert not list(Path().rglob(".*"))


def test_a_journal_of_format_1_resumes(track, sam, monkeypatch):
    """It was left by an interrupt at frame 4. Never write it again."""
    want, stepped = expected(sam), stop_at(monkeypatch, None)
    shutil.unpack_archive(
        scenes.RECORDED / "journal_v1.tar.xz", "out/.jaxops-resume", filter="data"
    )
    assert track(f"frames {OBJECTS} {OUTPUTS} --resume") == (0, "")
    assert stepped == [4, 5, 6]
    with Image.open("out/cat/00000000.png") as first:
        assert scenes.iou(np.asarray(first) > 0, want[0]["cat"]) > 0.99
    assert not list(Path().rglob(".*"))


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


def test_a_second_interrupt_waits_for_the_outputs(track, sam, monkeypatch):
    want, close = expected(sam), CocoWriter.close
    stop_at(monkeypatch, 4)
    monkeypatch.setattr(CocoWriter, "close", lambda self: interrupt() or close(self))
    assert track(f"frames {OBJECTS} {OUTPUTS}")[0] == 130
    assert_outputs({index: want[index] for index in range(4)})


@pytest.mark.parametrize(
    ("owner", "method", "name"),
    [
        (Image.Image, "save", "out/cat/00000003.png"),
        (CocoWriter, "add", "out/m.json"),
        (VideoWriter, "add", "o.mp4"),
    ],
)
def test_a_full_disk_is_named_and_the_run_resumes(track, sam, monkeypatch, owner, method, name):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    want = expected(sam)
    with pytest.MonkeyPatch.context() as disk:
        stepped = stop_at(monkeypatch, 3, lambda: disk.setattr(owner, method, fail))
        status, error = track(f"frames {OBJECTS} {OUTPUTS}")
    assert status == 1 and f"No space left on device: '{name}'" in error
    assert not Path(name).exists() and not list(Path().rglob("*draft*"))
    assert track(f"frames {OBJECTS} {OUTPUTS}") == (0, "")
    assert stepped == [0, 1, 2, 3, 3, 4, 5, 6]
    assert_outputs(want)


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize("other_ends", [False, True])
def test_a_journal_survives_a_different_run(track, sam, monkeypatch, other_ends):
    first, other = f"frames {OBJECTS} {OUTPUTS}", f"frames {OBJECTS} {OUTPUTS} --fill-holes 3"
    want, stepped = expected(sam), stop_at(monkeypatch, 4)
    track(first)
    with pytest.MonkeyPatch.context() as patch:
        stop_at(patch, None if other_ends else 5)
        assert "differs in its fill_holes" in track(other)[1]
    stepped.clear()
    stepped.append(4)  # So that it does not stop there again.
    if not other_ends:
        assert track(f"{other} --resume") == (0, "")
    assert track(f"{first} --resume") == (0, "")
    assert stepped[1:] == [5, 6] * (not other_ends) + [4, 5, 6]
    assert_outputs(want)
    assert not list(Path().rglob(".*"))


def test_a_journal_belongs_to_its_weights_and_not_to_their_folder(track, monkeypatch):
    command, stepped = f"frames {OBJECTS} {OUTPUTS} --resume", stop_at(monkeypatch, 4)
    track(command)
    shutil.copytree("model", "renamed")
    tensors = load_file("model/model.safetensors")
    tensors["mask_decoder.conv_s0.bias"] += 1e-3
    Path("model").unlink()
    save_file(tensors, shutil.copytree("renamed", "model") + "/model.safetensors")
    assert "differs in its weights" in track(command)[1]
    assert track(f"{command} --model renamed") == (0, "")
    assert stepped == [0, 1, 2, 3, 4, 4, 5, 6]


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize("flag", ["", "--skip-damaged"])
def test_a_video_that_is_cut_off_gives_the_masks_so_far(track, sam, flag):
    cut_off(write_video(Path("in.mkv"), clips.NOISE[:40]))
    status, error = track(f"in.mkv --point 50,20 --masks out {flag}")
    count, tracker = len(list(Path("out").glob("*.png"))), sam.tracker()
    assert status == 1 and f"in.mkv is cut off: it ends before frame {count}." in error
    want = {
        i: tracker.step(clips.NOISE[i], None if i else {"a": clips.CLICK}) for i in range(count)
    }
    assert count > 16
    assert_masks("out", want, "a")
    assert "name other outputs" in track("in.mkv --point 12,40 --masks out")[1]
    assert_masks("out", want, "a")


@pytest.mark.filterwarnings("default::UserWarning")
def test_a_source_may_move_but_another_of_its_name_starts_over(track, monkeypatch):
    stepped = stop_at(monkeypatch, 4)
    track("frames --point 50,20 --masks out")
    shutil.copytree("frames", "b/frames")
    shutil.copy("frames/f_0.png", "b/frames/f_4.png")
    status, warning = track("b/frames --point 50,20 --masks out")
    assert status == 0 and "differs in its source" in warning
    shutil.move("frames", "c/frames")
    assert track("c/frames --point 50,20 --masks out --resume") == (0, "")
    assert stepped[12:] == [4, 5, 6]
