"""`jaxops track` never harms earlier results, its inputs or a user's other files."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxops.models import Prompt
from tests.cli.tracking import (
    FRAMES,
    OBJECTS,
    OUTPUTS,
    assert_masks,
    assert_outputs,
    contents,
    expected,
    stop_at,
)
from tests.media.videos import write_video
from tests.models import clips
from tests.support import run_python

pytestmark = pytest.mark.any_jax
OTHER_OBJECTS = "--object cat --box 8,6,60,40 --object dog --point 12,40"
OTHER_PROMPTS = {0: {"cat": clips.BOX, "dog": Prompt([(12, 40)])}}


@pytest.mark.parametrize("source", ["frames", "in.mkv"])
def test_a_mistake_changes_nothing(track, source):
    write_video("in.mkv", FRAMES)
    track(f"{source} {OBJECTS} {OUTPUTS}")
    before = contents()
    for mistake in ("--point 1,1 --frame 99", "--point 99,99 --frame 5", "--point 1,1 --model ./x"):
        assert track(f"{source} {OBJECTS} --object dog {mistake} {OUTPUTS}")[0] == 1
        assert contents() == before


def test_earlier_results_stay_until_a_run_is_complete(track, sam, monkeypatch):
    want = expected(sam, OTHER_PROMPTS)
    track(f"frames {OBJECTS} {OUTPUTS}")
    before, while_running = contents(), []
    stop_at(monkeypatch, 6, lambda: while_running.append(contents(".jaxops-")))
    stepped = stop_at(monkeypatch, 3)
    status, error = track(f"frames {OTHER_OBJECTS} {OUTPUTS}")
    assert status == 130 and "The earlier results stay" in error
    assert contents(".jaxops-resume") == before
    assert track(f"frames {OTHER_OBJECTS} {OUTPUTS}") == (0, "")
    assert while_running == [before]
    assert stepped == [0, 1, 2, 3, 3, 4, 5, 6]
    assert_outputs(want)


@pytest.mark.filterwarnings("default::UserWarning")
def test_a_resumed_run_spares_results_that_came_after_it(track, monkeypatch):
    stop_at(monkeypatch, 2)
    track(f"frames {OBJECTS} {OUTPUTS}")
    assert track(f"frames {OTHER_OBJECTS} {OUTPUTS}")[0] == 0
    before = contents(".jaxops-resume")
    stop_at(monkeypatch, 5)
    assert track(f"frames {OBJECTS} {OUTPUTS}")[0] == 130
    assert contents(".jaxops-resume") == before


@pytest.mark.filterwarnings("default::UserWarning")
def test_only_the_new_runs_masks_remain(track, sam):
    track(f"frames {OBJECTS} {OUTPUTS}")
    Path("frames/f_12.png").write_bytes(b"")
    assert track(f"frames {OBJECTS} {OUTPUTS} --skip-damaged")[0] == 0
    assert_outputs(expected(sam, skipped=3))
    write_video("short.mkv", FRAMES[:2])
    assert track("short.mkv --object cat --point 50,20 --masks out") == (0, "")
    assert sorted(contents("frames", "short", "model", "o.mp4")) == [
        *("out", "out/cat", "out/cat/00000000.png", "out/cat/00000001.png", "out/m.json")
    ]


def test_masks_from_the_first_release_are_replaced_too(track, sam):
    Path("out").mkdir()
    for index in range(9):
        Image.fromarray(clips.BLOB * np.uint8(255)).save(f"out/{index:08}.png")
    assert track("frames --point 50,20 --masks out") == (0, "")
    assert_masks("out", expected(sam), "cat")


def test_other_files_stay(track):
    track(f"frames {OBJECTS} --masks out")
    shutil.copytree("out/dog", "out/best")
    shutil.copy("out/cat/00000001.png", "out/cat/00000001 copy.png")
    for name in ("00000099.png", "cat/00000050.png", "dog/0.png", "cat/00000001.jpg"):
        Image.fromarray(FRAMES[0]).save(f"out/{name}")
    for name in ("00000003.png", "cat/00000500.png", "cat/20240131.png"):
        Image.fromarray(clips.BLOB * np.uint8(255)).save(f"out/{name}")
    for name in ("notes.txt", "cat/.hidden", "dog/notes.txt"):
        Path("out", name).write_text("mine")
    own = [f"out/{name}/{index:08}.png" for name in ("cat", "dog") for index in range(7)]
    before = contents(*own)
    assert track("frames --object cat --point 12,40 --masks out") == (0, "")
    assert contents(*own) == before


@pytest.mark.parametrize("picture", [FRAMES[0], clips.BLOB * np.uint8(255)], ids=["photo", "mask"])
def test_a_picture_with_the_name_of_a_mask_is_not_overwritten(track, picture):
    Path("out").mkdir()
    Image.fromarray(picture).save("out/00000004.png")
    before = contents()
    status, error = track("frames --point 50,20 --masks out")
    assert status == 1 and "out/00000004.png is not a mask" in error
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "frames --from-mask out/00000000.png --masks out",
        "frames --from-mask alias/00000000.png --masks out",
        "frames --object a --from-mask out/00000000.png --masks out",
        "links --point 1,1 --masks out",
        "hard-links --point 1,1 --masks alias",
        "out --point 1,1 --masks alias",
        "in.mp4 --point 1,1 --overlay link.mp4",
        "frames --point 1,1 --json model/config.json",
    ],
)
def test_no_input_is_overwritten(track, command):
    Image.fromarray(clips.BLOB).save("blob.png")
    track("frames --from-mask blob.png --masks out")
    Path("alias").symlink_to("out")
    Path("link.mp4").symlink_to(write_video("in.mp4", FRAMES))
    for folder, link in (("links", os.symlink), ("hard-links", os.link)):
        Path(folder).mkdir()
        for index in range(3):
            link(Path(f"out/{index:08}.png").resolve(), f"{folder}/{index}.png")
    before = contents()
    status, error = track(command)
    assert status == 1 and "would be overwritten" in error
    assert contents() == before


def test_a_second_run_on_any_of_the_outputs_is_refused(track, sam, monkeypatch):
    want, refusals = expected(sam), []

    def run_others():
        for output in ("--masks out", "--masks out/cat", "--json out/m.json", "--overlay o.mp4"):
            refusals.append(track(f"frames --point 1,1 {output}")[1])
        here = Path.cwd()
        command = ["track", here / "frames", "--point", "1,1", "--masks", here / "out"]
        refusals.append(run_python("-m", "jaxops", *command, XDG_CACHE_HOME=str(here)).stderr)

    stop_at(monkeypatch, 3, run_others)
    assert track(f"frames {OBJECTS} {OUTPUTS}") == (0, "")
    assert ["Another `jaxops track` is writing to" in each for each in refusals] == [True] * 5
    assert_outputs(want)
