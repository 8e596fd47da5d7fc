import numpy as np
import pytest

from jaxops import ops
from tests.ops import oracles
from tests.support import assert_close

both = pytest.mark.parametrize("implementation", ["native", "reference"])


def test_by_hand():
    y = ops.layer_norm(np.array([1.0, 5.0]), np.array([2.0, 3.0]), np.ones(2), eps=0)
    assert y.tolist() == [-1, 4]
    assert_close(ops.softmax(np.log([1.0, 3.0])), np.array([0.25, 0.75]))


@both
@pytest.mark.kernel
@pytest.mark.parametrize("width", [33, 777])
def test_layer_norm_far_from_zero(implementation, width):
    x = (10_000 + np.random.default_rng(0).uniform(-1, 1, (5, width))).astype("f4")
    scale, bias = np.ones(width, "f4"), np.zeros(width, "f4")
    got = ops.layer_norm(x, scale, bias, implementation=implementation)
    assert_close(got, oracles.layer_norm(x.astype("f8"), scale, bias))


@both
@pytest.mark.parametrize("width", [64, 4096])
def test_an_outlier_costs_the_other_channels_no_digits(implementation, width):
    x, one = np.random.default_rng(0).standard_normal((4, width), "f4"), np.ones(width, "f4")
    x[:, 0] = 3000
    got = ops.layer_norm(x, one, 0 * one, implementation=implementation)
    assert_close(got[:, 1:], oracles.layer_norm(x.astype("f8"), 1, 0)[:, 1:], 1e-6)


@both
@pytest.mark.kernel
@pytest.mark.parametrize("repeats", [1, 7, 23])
def test_softmax_extremes(implementation, repeats):
    inf, nan = np.inf, np.nan
    x = np.array([[-inf] * 3, [0, -inf, 0], [3e38, -3e38, 0], [-1e4] * 3, [0, nan, 1]], "f4")
    want = [[nan] * 3, [0.5, 0, 0.5], [1, 0, 0], [1 / 3] * 3, [nan] * 3]
    got = ops.softmax(np.tile(x, repeats), implementation=implementation)
    np.testing.assert_allclose(got, np.tile(want, repeats) / repeats, rtol=1e-6)


@pytest.mark.kernel
def test_softmax_keeps_the_digits_of_small_weights():
    x = np.stack([np.zeros(8001), np.linspace(-80, 0, 8001)], 1).astype("f4")
    want = oracles.softmax(x.astype("f8"))
    np.testing.assert_allclose(ops.softmax(x, implementation="native"), want, rtol=1e-5)
