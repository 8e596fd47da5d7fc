"""A tracker with a detector. A stand-in for SAM 2 follows coloured squares, so the rules show."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxops.models import Prompt, Sam2Masks, Tracker
from jaxops.models.sam2._detecting import DetectingTracker
from tests.models import clips

pytestmark = pytest.mark.any_jax


def picture(*things):
    """Each number is a square in its own column. 1 to 3 are cats, and 4 and 5 dogs."""
    frame = np.zeros((8, 64, 3), "u1")
    for thing in things:
        frame[2:6, 8 * thing : 8 * thing + 4] = thing
    return frame


def squares(frame):
    things = np.unique(frame)[1:].tolist()
    boxes = [(8 * x, 2, 8 * x + 4, 6) for x in things]
    return SimpleNamespace(boxes=boxes, labels=["cat" if x < 4 else "dog" for x in things])


@pytest.fixture
def follow(sam, monkeypatch):
    """Gives the thing that each name shows on each frame. SAM 2 misses all on `blind` frames."""

    def run(frames, blind=(), detect=squares, **options):
        def step(tracker, index, frame, prompts, advance):
            objects, now = dict(tracker._progress.objects), frames[index]
            things = {name: state.thing for name, state in objects.items() if advance}
            things |= {name: int(x.box[0]) // 8 for name, x in (prompts or {}).items()}
            masks = {}
            for name, thing in things.items():
                masks[name] = (now[..., 0] == thing) & (not advance or index not in blind)
                logits = Sam2Masks(masks[name][None] - 0.5, None, None)
                objects[name] = SimpleNamespace(thing=thing, output=logits)
            following = tracker.index + advance
            tracker._progress = replace(tracker._progress, objects=objects, index=following)
            tracker._latest = index, frame
            return masks

        def segment(tracker, box):
            return tracker._latest[1][..., 0] == box[0] // 8

        monkeypatch.setattr(Tracker, "_run", step)
        monkeypatch.setattr(DetectingTracker, "_segment", segment)
        tracker = sam.tracker(detect=detect, **options)
        return [
            {name: int(frame[mask].max(initial=0)) for name, mask in tracker.step(frame).items()}
            for frame in frames
        ]

    return run


def test_objects_enter_hide_and_retire(follow):
    frames = [picture(1)] * 3 + [picture(1, 4)] * 2 + [picture(4)] * 4 + [picture(1, 4)] * 2
    shown = follow(frames, every=2, patience=3)
    assert shown[:4] == [{"cat-1": 1}] * 4
    assert shown[4:8] == [{"cat-1": 1, "dog-1": 4}] + [{"cat-1": 0, "dog-1": 4}] * 3
    assert shown[8:] == [{"dog-1": 4}] * 2 + [{"dog-1": 4, "cat-2": 1}]
    assert follow(frames, every=2, patience=4)[-1] == {"cat-1": 1, "dog-1": 4}


def test_an_object_that_the_detector_sees_first_keeps_its_name(follow):
    frames = [picture(1), picture(), *[picture(1)] * 4]
    assert follow(frames, blind=(2, 3, 4), every=2)[2:] == [{"cat-1": 0}] * 3 + [{"cat-1": 1}]


def test_a_newcomer_waits_while_another_of_its_label_is_hidden(follow):
    shown = follow([picture(1), *[picture(2, 4)] * 7], every=3)
    assert shown[3:] == [{"cat-1": 0, "dog-1": 4}] * 4 + [{"cat-1": 0, "dog-1": 4, "cat-2": 2}]


def test_two_objects_on_one_thing_become_one(follow):
    shown = follow([picture(1)] * 12, blind=range(1, 6), every=1, patience=5)
    assert shown[6:] == [{"cat-1": 1, "cat-2": 1}] * 5 + [{"cat-1": 1}]


def test_the_limit(follow):
    with pytest.warns(UserWarning, match="limit of 2 objects"):
        shown = follow([picture(1, 2, 4), picture(2, 4)], every=1, limit=2)
    assert shown == [{"cat-1": 1, "cat-2": 2}, {"cat-2": 2, "dog-1": 4}]


def test_plain_boxes(follow):
    boxes = [(8, 2, 12, 6), (8, 1, 13, 7), (70, 0, 80, 8), (16, 6, 12, 2)]
    assert follow([picture(1, 2)], detect=lambda _: boxes) == [{"object-1": 1}]
    assert follow([picture(1)], detect=lambda _: []) == [{}]
    for wrong in (None, [1, 2, 3, 4], [[0, 0, np.nan, 1]], SimpleNamespace(boxes=boxes, labels=[])):
        with pytest.raises(ValueError, match="`detect` must give"):
            follow([picture(1)], detect=lambda _, wrong=wrong: wrong)


def test_a_saved_tracker_goes_on(sam, tmp_path):
    def detect(frame):
        return [clips.BOX.box]

    tracker, plain = sam.tracker(detect=detect, every=3), sam.tracker()
    want = plain.step(clips.NOISE[0], {"object-1": Prompt(box=clips.BOX.box)})
    np.testing.assert_equal(tracker.step(clips.NOISE[0]), want)
    tracker.save(tmp_path / "saved")
    with pytest.raises(TypeError, match="had a detector"):
        sam.load_tracker(tmp_path / "saved")
    loaded = sam.load_tracker(tmp_path / "saved", detect=detect)
    assert loaded._progress.roster == tracker._progress.roster
    np.testing.assert_equal(loaded.step(clips.NOISE[1]), tracker.step(clips.NOISE[1]))
