"""Comparisons with transformers itself. Run with `pytest -m oracle`."""

import importlib
import json
from functools import partial

import jax
import numpy as np
import pytest

from jaxops.models import Sam2
from tests.models import clips, scenes
from tests.support import assert_close, relative_error

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def peer():
    return importlib.import_module("tests.models.peer")


def test_the_recording_is_current(small_checkpoint):
    record = importlib.import_module("tests.models.record")
    assert record.small_shapes() == json.loads((scenes.RECORDED / "small_shapes.json").read_text())
    with np.load(scenes.RECORDED / "small.npz") as recorded:
        assert_close(dict(recorded), record.small_values(small_checkpoint), 1e-4)


@pytest.mark.exhaustive
def test_the_recording_of_the_small_tracker_is_current(video_checkpoint):
    record = importlib.import_module("tests.models.record")
    shapes = json.loads((scenes.RECORDED / "small_video_shapes.json").read_text())
    assert record.small_video_shapes() == shapes
    with np.load(scenes.RECORDED / "small_video.npz") as recorded:
        for name, values in record.small_video_values(video_checkpoint).items():
            np.testing.assert_allclose(recorded[name], values, atol=0.01, err_msg=name)


def test_loads_what_transformers_saves(peer, small_checkpoint, tmp_path):
    peer.load(small_checkpoint).save_pretrained(tmp_path)
    assert_close(Sam2.from_pretrained(tmp_path), Sam2.from_pretrained(small_checkpoint), 0)


def test_transformers_loads_what_we_save(peer, small_checkpoint, tmp_path):
    record = importlib.import_module("tests.models.record")
    rng, (pixels, prompts) = np.random.default_rng(0), scenes.small_inputs()
    tuned = jax.tree.map(
        lambda x: np.asarray(x) + 0.05 * rng.standard_normal(x.shape, "f4"),
        Sam2.from_pretrained(small_checkpoint),
    )
    tuned.save_pretrained(tmp_path, base=small_checkpoint)
    got = tuned.decode(tuned.encode(pixels), **prompts["points"])
    assert_close(got.logits, record.small_values(tmp_path)["points/0"], 1e-4)


slow = partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("size", "photos"), [("tiny", 3), slow("small", 3), slow("base-plus", 1), slow("large", 1)]
)
def test_real_weights_on_photos(peer, size, photos):
    name = f"facebook/sam2.1-hiera-{size}"
    sam, model = Sam2.from_pretrained(name), peer.load(name)
    for label, (image, prompts) in list(scenes.photos().items())[:photos]:
        pixels = peer.preprocess(image)
        embeddings = peer.encode(model, pixels)
        got = sam.encode(pixels)
        pairs = zip(
            (got.fine, got.medium, got.coarse), peer.channels_last(model, embeddings), strict=True
        )
        error = max(relative_error(*pair) for pair in pairs)

        encoded, overlaps = sam.encode_image(image), []
        for prompt in prompts:
            masks, _ = peer.segment(model, embeddings, image.shape[:2], **prompt)
            overlaps += map(scenes.iou, sam.segment(encoded, **prompt).masks, masks)
        print(f"{size} {label}: feature error {error:.1e}, least IoU {min(overlaps):.4f}")
        assert error <= 1e-4
        assert min(overlaps) >= 0.99


@pytest.mark.parametrize("count", [3, slow(None)], ids=["start", "whole"])
def test_real_weights_track_through_an_occlusion(count):
    """Against a recording, since transformers takes minutes over the clip."""
    with np.load(scenes.RECORDED / "tiny_video.npz") as recorded:
        masks, shows = recorded["masks"], recorded["object_scores"] > 0
    assert shows[0] and shows[-1] and (~shows).sum() >= 3
    tracker, overlaps = Sam2.from_pretrained(scenes.TINY).tracker(), []
    for index, frame in enumerate(list(clips.photo_clip())[:count]):
        mask = tracker.step(frame, None if index else {"cup": clips.PHOTO_PROMPTS["cup"]})["cup"]
        assert (tracker.outputs["cup"].object_score > 0) == shows[index], index
        if shows[index]:
            overlaps.append(scenes.iou(mask, masks[index]))
    print(f"tiny: shown on {len(overlaps)} of {index + 1} frames, least IoU {min(overlaps):.4f}")
    assert min(overlaps) >= 0.98
