import numpy as np
import pytest

from jaxops import ops
from tests.support import both


def test_by_hand():
    x = np.array([[1.0, 2], [3, 4]])
    quarter_turn = np.zeros((1, 2)), np.ones((1, 2))
    assert ops.rope(x, *quarter_turn, rotated=1).tolist() == [[-2, 1], [3, 4]]


@pytest.mark.parametrize(
    ("table", "rotated", "message"),
    [((1, 3), None, "even, got 3"), ((0, 2), None, "at least 1 row"), ((1, 2), -1, "`rotated`")],
)
def test_refusals(table, rotated, message):
    with pytest.raises(ValueError, match=message):
        ops.rope(np.ones((2, table[1])), np.ones(table), np.ones(table), rotated=rotated)


@both
def test_rope2d_by_hand(implementation):
    x = np.broadcast_to(np.arange(1, 9, dtype="f4"), (3, 5, 8))
    got = ops.rope2d(x, np.array([1, 10], "f4"), heads=1, implementation=implementation)[0, 3]
    want = [-4.830127, 4.267511, -6.541548, 1.884814, -1.633975, 4.667799, -3.899763, 8.743425]
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_rope2d_refuses_channels_that_do_not_fit():
    with pytest.raises(ValueError, match="the 2 `heads` and 3 `periods`, so 24, but has 20"):
        ops.rope2d(np.ones((2, 2, 20), "f4"), np.ones(3, "f4"), heads=2)
