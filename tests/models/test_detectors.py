"""What the detectors and their loss do, on small random models."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxops
from jaxops.models import DetectorOutput, GroundingDino, RfDetr, detection_loss
from jaxops.models.detection._types import LossSettings
from tests.conformance.test_sharding import make_mesh
from tests.models import clips, detectors
from tests.support import assert_close

pytestmark = pytest.mark.any_jax
PICTURE = clips.NOISE[0]


def test_phrases_become_tokens():
    model = detectors.small(GroundingDino)
    want = [101, 200, 204, 1012, 202, 203, 1012, 102] + [0] * 8
    for text in (["Cats.", " remote\tcontrol"], "cats. Remote control. ", "cats.remote control"):
        assert model.tokenize(text).tolist() == want
    assert [len(model.tokenize(["cat"] * n)) for n in (7, 8, 15)] == [16, 32, 32]


@pytest.mark.parametrize(
    ("phrases", "error", "words"),
    [
        (["cat"] * 16, ValueError, "limit of 32 tokens"),
        ("cat " * 10**6, ValueError, "limit of 32 tokens"),
        ([], ValueError, "no phrase"),
        (" . ", ValueError, "no phrase"),
        (["cat", " "], ValueError, "has no word"),
        ([["cat"]], TypeError, "must be a list such as"),
    ],
    ids=range(6),
)
def test_a_bad_text_is_refused(phrases, error, words):
    with pytest.raises(error, match=words):
        detectors.small(GroundingDino).detect(PICTURE, phrases)


def test_bad_arguments_are_refused():
    model, rf = detectors.small(GroundingDino), detectors.small(RfDetr)
    pixels, ids = np.zeros((2, 24, 24, 3), "f4"), np.ones((2, 4), "i4")
    for call, words in (
        (lambda: replace(model, tokenizer="").detect(PICTURE, "cat"), "has no tokenizer"),
        (lambda: replace(model, tokenizer="{").detect(PICTURE, "cat"), "file is damaged"),
        (lambda: model(pixels, np.ones((2, 33), "i4")), "limit of 32 tokens"),
        (lambda: model(pixels, ids[0]), r"`input_ids` must have shape \(2, 4\)"),
        (lambda: model(pixels, ids, pixel_mask=ids), "`pixel_mask` must have shape"),
        (lambda: rf(pixels[:, :22]), "multiples of 4"),
        (lambda: rf(pixels[:, :4, :4]), "the picture is too small"),
        (lambda: rf.detect(PICTURE, "cow"), "no class 'cow'"),
        (lambda: rf.detect(PICTURE, threshold=35), "from 0 to 1"),
    ):
        with pytest.raises(ValueError, match=words):
            call()


def test_pictures_are_padded_to_few_shapes():
    model, sides = detectors.small(GroundingDino), (1, 7, 30, 47, 48, 55, 64, 70, 79, 100, 900)
    shapes = set()
    for size in itertools.product(sides, sides):
        pixels, mask = model.preprocess(np.full((*size, 3), 255, "u1"))
        assert mask[0, 0] and np.array_equal(pixels[..., 0] != 0, mask)
        shapes.add(mask.shape)
    assert len(shapes) == 9


def test_a_phrase_with_a_full_stop_keeps_its_label():
    model, phrases = detectors.small(GroundingDino), ["st. dog", "cat"]
    found, (pixels, mask) = model.detect(PICTURE, phrases, 0), model.preprocess(PICTURE)
    out = model(pixels, model.tokenize(phrases), None, mask)
    logits = np.asarray(out.logits)[np.argsort(-out.logits.max(1), stable=True)]
    assert found.classes.tolist() == (logits[:, 5] > logits[:, 1:4].max(1)).tolist()
    assert found.labels == [phrases[i] for i in found.classes]
    assert np.isneginf(logits[:, 8:]).all()


def test_other_classes_and_a_saved_detector(tmp_path):
    model = detectors.small(RfDetr).with_labels(jax.random.key(0), ["bolt", "nut"])
    jaxops.save(tmp_path / "both", (model, detectors.small(GroundingDino)))
    loaded, grounding = jaxops.load(tmp_path / "both")
    assert grounding.tokenize("dog").tolist()[:4] == [101, 201, 1012, 102]
    assert loaded.detect(PICTURE, "Nut", 0).labels == ["nut"] * 5


def output(logits, boxes, phrases=None):
    """Its proposals are the same as its last layer."""
    logits, boxes = np.float32(logits), np.float32(boxes)
    none = [x[..., None, :, :][..., :0, :, :] for x in (logits, boxes)]
    return DetectorOutput(logits, boxes, *none, logits, boxes, None, phrases, 1, LossSettings())


def test_a_loss_worked_by_hand():
    """The second query is nearer. It has an IoU of 1/2, and its hull is its union."""
    boxes, target = [[0.2, 0.2, 0.1, 0.1], [0.5, 0.5, 0.4, 0.2]], np.float32([[0.5, 0.5, 0.2, 0.2]])
    out = output([[0, 0, -np.inf]] * 2, boxes, np.array([-1, 0, -1]))
    loss, terms = detection_loss(out, target, np.array([0]), np.array([True]), return_terms=True)
    focal = (0.25 + 3 * 0.75) * 0.5**2 * np.log(2)
    want = {"class": 2 * 2 * focal, "l1": 2 * 5 * 0.2, "giou": 2 * 2 * 0.5}
    assert_close((loss, terms), (sum(want.values()), want))
    assert np.isnan(detection_loss(out, target, np.array([1]), np.array([True])))


def test_padding_and_vmap_leave_a_loss_alone():
    rng, targets = np.random.default_rng(0), detectors.targets([2, 0, 4], 3, slots=7)
    out = output(rng.standard_normal((3, 5, 3)), rng.uniform(0.2, 0.5, (3, 5, 4)))
    each, gradient = jax.jit(jax.vmap(jax.value_and_grad(detection_loss)))(out, *targets)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient))
    assert_close(
        detection_loss(out, *(x[:, :4] for x in targets)), each @ np.float32([2, 1, 4]) / 6
    )
    assert np.isnan(
        detection_loss(replace(out, boxes=out.boxes * np.nan), *(x[:, :4] for x in targets))
    )


def test_a_loss_with_no_targets_and_a_sharded_batch():
    rng, targets = np.random.default_rng(0), detectors.targets([0, 0], 3)
    out = output(rng.standard_normal((2, 5, 3)), rng.uniform(0.2, 0.5, (2, 5, 4)))
    want = detection_loss(out, *(x[:, :0] for x in targets))
    with jax.set_mesh(make_mesh("explicit", (2,))):
        assert_close(detection_loss(*jax.device_put((out, *targets), jax.P("d"))), want)
