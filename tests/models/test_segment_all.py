import jax
import numpy as np
import pytest

from jaxops.models.sam2 import _automatic
from jaxops.models.sam2._grid import GridDecoder
from tests.models.clips import NOISE
from tests.models.scenes import iou
from tests.support import assert_close


@pytest.mark.parametrize("kept_bytes", [2**20, 2000], ids=["kept", "decoded-again"])
def test_equals_a_loop_over_clicks(sam, monkeypatch, kept_bytes):
    monkeypatch.setattr(_automatic, "_KEPT_BYTES", kept_bytes)
    encoded, candidates = sam.encode_image(NOISE[0]), []
    for y, x in np.ndindex(3, 3):
        found = sam.segment(encoded, [((x + 0.5) * 80 / 3, (y + 0.5) * 48 / 3)], multimask=True)
        stabilities = (found.logits > 1).sum((1, 2)) / (found.logits > -1).sum((1, 2))
        candidates += zip(found.scores, stabilities, found.logits, found.masks, strict=True)
    # Limits that each turn some away.
    least = np.quantile([each[:2] for each in candidates], 0.2, axis=0)
    passed = [each for each in candidates if (each[:2] >= least).all()]
    kept = []
    for each in sorted(passed, key=lambda each: -each[0]):
        if all(iou(each[2] > 0, other[2] > 0) <= 0.85 for other in kept):
            kept.append(each)
    assert 2 < len(kept) < len(passed) < len(candidates) * 0.75

    got = sam.segment_all(
        NOISE[0], grid=3, min_score=least[0], min_stability=least[1], max_overlap=0.85
    )
    scores, _, logits, masks = map(np.array, zip(*kept, strict=True))
    np.testing.assert_allclose(got.scores, scores, atol=1e-5)
    np.testing.assert_allclose(got.logits, logits, atol=1e-4)
    assert (got.masks == masks).mean() > 0.999


def test_finding_nothing(sam):
    got = sam.segment_all(NOISE[0], grid=1, min_score=1)
    assert (got.masks.shape, got.scores.shape, got.logits.shape) == ((0, 48, 80), (0,), (0, 16, 16))


@pytest.mark.parametrize("option", [{"grid": 0}, {"grid": 10**6}, {"min_score": 80}])
def test_faulty_options(sam, option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` must be from"):
        sam.segment_all(NOISE[0], **option)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_grids_decoder_equals_the_usual_one_and_skips_poor_clicks(sam, dtype, tolerance):
    features = sam.encode(np.random.default_rng(0).standard_normal((64, 96, 3)).astype(dtype))
    clicks = np.float32([[5, 9], [80, 30], [40, 60], [95, 0]])
    want = sam.decode(features, clicks[:, None], multimask=True)
    run = jax.jit(lambda sam, least: GridDecoder.of(sam, features)(clicks, least))
    scores, logits = run(sam, 0.0)
    assert_close((scores, logits), (want.scores, want.logits), tolerance)

    best = np.asarray(scores).max(1)
    passes = best >= best.max()
    assert not passes.all()
    np.testing.assert_array_equal(run(sam, best.max())[1], logits * passes[:, None, None, None])
