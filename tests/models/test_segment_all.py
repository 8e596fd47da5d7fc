import numpy as np
import pytest

from tests.models.clips import NOISE
from tests.models.scenes import iou


def test_equals_a_loop_over_clicks(sam):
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
