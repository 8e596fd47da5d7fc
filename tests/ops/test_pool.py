import numpy as np
import pytest

from jaxops import ops
from tests.support import assert_close, both


@both
@pytest.mark.parametrize(
    ("x", "want"), [([1, 2, 3, 4, 5], [1.5, 3, 4.5]), ([1, 2, 3], [1, 1.5, 2, 2.5, 3])]
)
def test_by_hand(x, want, implementation):
    x = np.array(x, "f4")[None, :, None]
    got = ops.adaptive_avg_pool(x, (1, len(want)), implementation=implementation)
    assert_close(got.ravel(), np.array(want))


@both
def test_infinity_stays_in_its_bins(implementation):
    x = np.array([np.inf, 2, 3, 4, 5], "f4")[:, None, None]
    got = ops.adaptive_avg_pool(x, (3, 1), implementation=implementation)
    np.testing.assert_allclose(got.ravel(), [np.inf, 3, 4.5], 1e-6)


def test_refusals():
    with pytest.raises(ValueError, match=r"of size \(0, 4\), so there is nothing to average"):
        ops.adaptive_avg_pool(np.ones((0, 4, 3), "f4"), 2)
    with pytest.raises(ValueError, match="`size` must be from 0"):
        ops.adaptive_avg_pool(np.ones((4, 4, 3), "f4"), (2, -1))
