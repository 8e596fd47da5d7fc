import dataclasses
import hashlib
import json
import re
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxops
from jaxops.media._pixels import to_pixels
from jaxops.models import Prompt, Sam2
from jaxops.models.sam2 import _pictures, _tracker
from tests.models import clips, scenes
from tests.models.clips import BLOB, BOX, CLICK, CLICKS, NOISE, SCRIPTS, play, steps
from tests.support import assert_close, relative_error

# Memories are rounded to bf16, so the last bit of f32 can move one by 0.4%.
TOLERANCE = 1e-3


def assert_as_recorded(got, label, frames=slice(None)):
    with np.load(scenes.RECORDED / "small_video.npz") as recorded:
        logits, scores = (recorded[f"{label}/{i}"][frames] for i in range(2))
    assert got[0].shape == logits.shape
    assert max(map(relative_error, got[0], logits)) <= TOLERANCE
    np.testing.assert_allclose(got[1], scores, atol=TOLERANCE)


@pytest.mark.parametrize("label", SCRIPTS)
def test_equals_transformers(sam, label):
    assert_as_recorded(play(sam.tracker(length=clips.LENGTHS.get(label)), SCRIPTS[label]), label)


def test_the_scripts_have_occlusions():
    with np.load(scenes.RECORDED / "small_video.npz") as recorded:
        for label in ("click", "corrected", "both-ways"):
            assert 0.1 < (recorded[f"{label}/1"] > 0).mean() < 0.9


def test_objects_come_and_go_without_meeting(sam, monkeypatch):
    """The three take two batches, and each size of batch is compiled once."""
    monkeypatch.setattr(_tracker, "_MOST_TOGETHER", 2)
    tracker, outputs = sam.tracker(), {"click": [], "late": []}
    tracker.step(NOISE[0], {"click": CLICK, "gone": Prompt(mask=BLOB)})
    programs = _tracker._track_together._cache_size()
    for index in range(1, 21):
        if index == 12:
            tracker.remove("gone")
        masks = tracker.step(NOISE[index], {"late": CLICKS} if index == 8 else None)
        assert list(masks) == ["click", *["gone"] * (index < 12), *["late"] * (index >= 8)]
        assert {(mask.shape, mask.dtype.name) for mask in masks.values()} == {((48, 80), "bool")}
        for name in outputs.keys() & masks:
            outputs[name].append(tracker.outputs[name])
    assert _tracker._track_together._cache_size() <= programs + 1
    for name, frames in (("click", slice(1, 21)), ("late", slice(None))):
        got = clips.summary(
            *zip(*((x.logits[0], x.object_score) for x in outputs[name]), strict=True)
        )
        assert_as_recorded(got, name, frames)


def test_the_step_runs_under_scan_and_vmap(sam):
    """One object starts with a click, and the other on frame 8."""
    pixels = np.stack([to_pixels(frame, 64) for frame in NOISE[:21]])
    points, labels = np.zeros((21, 2, 3, 2), "f4"), np.full((21, 2, 3), -1)
    points[0, 0, 0], labels[0, 0, 0] = CLICK.points[0], 1
    points[8, 1], labels[8, 1] = CLICKS.points, CLICKS.labels

    @jax.jit
    def run(sam, pixels, points, labels):
        def step(states, inputs):
            index, frame, *prompts = inputs
            track = partial(sam.track, box=jnp.full(4, jnp.nan), reverse=index < 0)
            return jax.vmap(track, (0, None, None, 0, 0))(
                states, sam.encode(frame), index, *prompts
            )

        states = jax.vmap(lambda: sam.track_state(slots=1), axis_size=2)()
        return jax.lax.scan(step, states, (jnp.arange(21), pixels, points, labels))[1]

    out = run(sam, pixels, points * 64 / np.float32([80, 48]), labels)
    assert_as_recorded(
        clips.summary(out.logits[:, 0, 0], out.object_score[:, 0]), "click", slice(21)
    )
    assert_as_recorded(clips.summary(out.logits[8:, 1, 0], out.object_score[8:, 1]), "late")
    assert (out.logits[:8, 1] < 0).all() and (out.object_score[:8, 1] < 0).all()


def test_objects_share_the_first_self_attention(sam):
    states = jax.vmap(sam.track_state, axis_size=3)()
    features = sam.encode(to_pixels(NOISE[0], 64))
    track = jax.jit(jax.vmap(Sam2.track, (None, 0, None, None)))
    text = track.lower(sam, states, features, 1).as_text()
    width = len(sam.no_memory)
    results = re.findall(
        rf"@jaxops_window_attention\(.*-> tensor<([\dx]*)1x16x1x{width}xf32>", text
    )
    assert sorted(results) == ["", *["3x"] * (len(sam.video.attention.layers) - 1)]


def test_only_objects_of_one_shape_share_a_batch(sam):
    states = dict.fromkeys("abcdefg", sam.track_state()) | {"b": sam.track_state(slots=8)}
    prompts = {name: {"points": np.zeros((48 if name == "c" else 24, 2))} for name in states}
    assert _tracker._batches(states, prompts) == [["a", "d", "e", "f"], ["g"], ["b"], ["c"]]


def test_a_full_state_gives_up_its_farthest_prompt(sam):
    features = sam.encode(to_pixels(NOISE[0], 64))
    prompt, state = _pictures.to_video_model(CLICK, (48, 80), 64), sam.track_state()
    for index in (30, 2, 31, 33, 31, 20):
        state, _ = sam.track(state, features, index, **prompt)
    assert sorted(state.prompted.frames.tolist()) == [20, 30, 31, 33]


def test_a_smaller_size_in_bf16(sam):
    script = [("step", BOX), *steps(2)]
    half, full = (play(sam.tracker(size=32, dtype=dtype), script) for dtype in ("bfloat16", "f4"))
    assert half[0].shape == (3, 4, 4)
    np.testing.assert_allclose(half[1], full[1], atol=0.03)
    assert not np.array_equal(half[1], full[1])


def test_holes_are_filled_by_area():
    logits = np.ones((9, 12), "f4")
    logits[1:3, 1:3] = logits[5:8, 5:8] = -1
    logits[[0, 1, 2, 3, 4], [7, 8, 9, 10, 11]] = 0  # One patch, joined by corners.
    for largest, left in ((0, 18), (3, 18), (4, 14), (8, 9), (9, 0)):
        assert (_pictures.fill_holes(logits, largest) <= 0).sum() == left


def test_filling_holes_changes_only_the_masks(sam):
    mask = np.ones((48, 80), bool)
    mask[21:27, 35:45] = False
    plain, filling = sam.tracker(), sam.tracker(fill_holes=8)
    assert not plain.step(NOISE[0], {"a": Prompt(mask=mask)})["a"][24, 40]
    assert filling.step(NOISE[0], {"a": Prompt(mask=mask)})["a"].all()
    assert_close(play(filling, steps(2)), play(plain, steps(2)), 0)


def test_logits_serve_as_a_mask(sam):
    logits = np.where(np.arange(16) < 8, 5.0, -5.0) * np.ones((16, 1))
    mask = sam.tracker().step(NOISE[0], {"a": Prompt(mask=logits)})["a"]
    assert mask[:, :40].all() and not mask[:, 40:].any()


@pytest.mark.parametrize(("label", "stop"), [("further-prompts", 14), ("both-ways", 45)])
def test_a_resumed_run_gives_the_same_bits(sam, tmp_path, label, stop):
    tracker, name = sam.tracker(length=60, fill_holes=2), 'a "cat"/é'
    play(tracker, SCRIPTS[label][:stop], name)
    tracker.save(tmp_path / "t.safetensors")
    resumed = sam.load_tracker(tmp_path / "t.safetensors")
    assert resumed._progress.settings == tracker._progress.settings
    assert_close(*(play(each, SCRIPTS[label][stop:], name) for each in (resumed, tracker)), 0)


def test_a_file_of_format_1_opens(sam):
    """It was saved after 20 frames of the script. Never write it again."""
    tracker = sam.load_tracker(scenes.RECORDED / "tracker_v1.safetensors")
    assert (tracker.names, tracker.index) == (["a"], 20)
    assert_as_recorded(play(tracker, steps(20)), "click", slice(20, None))


def test_format_2_holds_the_digest_of_the_checkpoints_tensors(sam, video_checkpoint, tmp_path):
    """As docs/tracking.md defines it. No name in jaxops' own code has a part in it."""
    tensors, total = load_file(video_checkpoint / "model.safetensors"), hashlib.sha256()
    for name in sorted(tensors.keys() - {"no_memory_positional_encoding"}):
        total.update(f"{name}:{','.join(map(str, tensors[name].shape))}\n".encode())
        total.update(tensors[name].astype("<f4").tobytes())
    sam.tracker().save(tmp_path / "t")
    with safe_open(tmp_path / "t", "numpy") as file:
        assert file.metadata()["jaxops_format"] == "2"
        assert file.metadata()["weights"] == total.hexdigest()


def test_a_file_opens_only_with_the_very_same_weights(sam, video_checkpoint, tmp_path):
    tracker = sam.tracker()
    tracker.step(NOISE[0], {"a": CLICK})
    tracker.save(path := tmp_path / "t")
    jaxops.save(tmp_path / "model", sam)
    for same in (
        jaxops.load(tmp_path / "model"),
        Sam2.from_pretrained(video_checkpoint, int8=True),
    ):
        assert same.load_tracker(path).names == ["a"]
    leaves, tree = jax.tree.flatten(jax.device_get(sam))
    for index, leaf in enumerate(leaves):
        changed = leaf.copy()
        changed.flat[-1] += 1e-3
        with pytest.raises(ValueError, match="saved with another model"):
            tree.unflatten([*leaves[:index], changed, *leaves[index + 1 :]]).load_tracker(path)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"jaxops_format": "3"}, "format version '3'"),
        ({}, {"tracker": "{"}, "is damaged"),
        ({}, {"tracker": "{}"}, "has no 'size'"),
        ({"model": np.zeros(128, "f4")}, {}, "another model"),
        ({"objects.0.first": np.zeros(2, "i4")}, {}, r"objects\.0\.first is not int32\[\]"),
    ],
)
def test_faulty_files(sam, tmp_path, tensors, metadata, message):
    good = scenes.RECORDED / "tracker_v1.safetensors"
    with safe_open(good, "numpy") as file:
        save_file(load_file(good) | tensors, tmp_path / "t", file.metadata() | metadata)
    with pytest.raises(ValueError, match=message):
        sam.load_tracker(tmp_path / "t")


def test_a_refused_call_changes_nothing(sam, monkeypatch):
    monkeypatch.setattr(_tracker, "MAX_PROMPTED", 4)
    tracker = sam.tracker()
    with pytest.raises(ValueError, match="no frame to correct"):
        tracker.correct({"a": CLICK})
    play(tracker, [("step", CLICK)] * 4)
    before = tracker._progress
    for frame, prompts, kind, message in [
        (NOISE[4], {"b": CLICK, "a": CLICK}, ValueError, "'a' has been prompted on 4 frames"),
        (NOISE[4], {"b": Prompt([(80, 3)])}, ValueError, "80 wide and 48 high"),
        (NOISE[4], {"b": Prompt([(1, 3)], mask=BLOB)}, ValueError, "a mask, or else points"),
        (NOISE[4], {"b": Prompt(mask=BLOB.T)}, ValueError, r"shape \(48, 80\)"),
        (NOISE[4], [CLICK], TypeError, "must map names to prompts"),
        (NOISE[4] / 255, None, TypeError, "uint8"),
    ]:
        with pytest.raises(kind, match=message):
            tracker.step(frame, prompts)
    with pytest.raises(KeyError, match=r"there are \['a'\]"):
        tracker.remove("b")
    assert tracker._progress is before
    tracker.seek(0, reverse=True)
    tracker.step(NOISE[0])
    with pytest.raises(ValueError, match="passed frame 0"):
        tracker.step(NOISE[0])


def test_faulty_arguments(sam):
    features, state = sam.encode(np.zeros((64, 64, 3), "f4")), sam.track_state()
    for call, message in [
        (lambda: sam.tracker(size=500), "multiple of 32, got 500"),
        (lambda: sam.tracker(dtype="int8"), "`dtype` must be one of"),
        (lambda: sam.track(features, features, 0), "from `track_state`"),
        (lambda: sam.track(state, features, -1), "`index` must be from 0"),
        (lambda: sam.track(state, features, jnp.zeros(())), "`index` must be one integer"),
        (lambda: sam.track(state, features, 0, np.zeros((3, 1, 2))), r"\(3,\). Use `jax.vmap`"),
        (lambda: sam.track(state, features, 0, mask=np.zeros((64, 64))), "booleans or integers"),
        (lambda: sam.track(sam.track_state(32), features, 0), r"\(32, 32\), but got \(64, 64\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_checkpoints_that_cannot_track(small_checkpoint, video_checkpoint, tmp_path):
    with pytest.raises(ValueError, match="only SAM 2's image model"):
        Sam2.from_pretrained(small_checkpoint).tracker()
    folder = shutil.copytree(video_checkpoint, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(clips.SMALL_VIDEO_CONFIG | {"num_maskmem": 5}))
    with pytest.raises(ValueError, match="num_maskmem to 5; only 7"):
        Sam2.from_pretrained(folder)


def test_gradients_reach_the_memory_through_the_tracker(sam):
    features = sam.encode(np.stack([to_pixels(frame, 32) for frame in NOISE[:2]]))
    first, second = (jax.tree.map(lambda x, i=i: x[i], features) for i in range(2))

    def loss(video):
        model = dataclasses.replace(sam, video=video)
        state, _ = model.track(model.track_state(32), first, 0, np.float32([[20, 9]]))
        return model.track(state, second, 1)[1].object_score

    gradient = jax.jit(jax.grad(loss))(sam.video)
    for part in (gradient.attention.layers[0].across.value, gradient.encoder.projection):
        assert np.isfinite(part.weight).all() and part.weight.any()
