import numpy as np
import pytest

from jaxops import ops
from tests.ops import oracles
from tests.support import Case, normal


def rope(label, x, period, **options):
    tables = {name: normal(period, x[-1]) for name in ("cos", "sin")}
    return Case(label, ops.rope, oracles.rope, x=normal(*x), **tables, **options)


CASES = [
    rope("tail", (8, 7, 6), 3, rotated=5),
    rope("wide", (2, 150, 256), 64),
    rope("clamped", (3, 2), 9, rotated=10**12),
    rope("none", (3, 18), 1, rotated=0),
    rope("empty", (0, 4), 2),
]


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
