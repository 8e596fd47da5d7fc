"""The sampling ops, `nms` and `neighborhood_attention`, by hand and at their edges."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops import ops
from jaxops.ops._samples import boxes, neighborhood, sampling
from tests.support import Case, assert_close, both, in_float64, pull_back

pytestmark = pytest.mark.any_jax
WILD = np.float32([np.nan, np.inf, -np.inf, 1e20, -1e20])


def with_gradients(function, *inputs):
    def run(*inputs):
        out, backward = jax.vjp(function, *inputs)
        return out, backward(jax.numpy.ones_like(out))

    return jax.device_get(jax.jit(run)(*inputs))


@both
@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [15, 5, 0, 22.5]),
        ({"padding_mode": "border"}, [15, 10, 30, 30]),
        ({"padding_mode": "reflection"}, [15, 10, 20, 30]),
        ({"padding_mode": "reflection", "align_corners": True}, [15, 15, 10, 27.5]),
        ({"mode": "nearest"}, [10, 10, 0, 30]),  # A half goes to the even pixel.
        ({"mode": "bicubic"}, [15, 4.0625, 0, 24.2578125]),
    ],
)
def test_samples_by_hand(options, want, implementation):
    x, grid = np.float32([[[10], [20], [30]]]), np.float32([[0.5, 0], [-0.5, 0], [4, 0], [2.25, 0]])
    got = ops.grid_sample(x, grid, normalized=False, **options, implementation=implementation)
    np.testing.assert_allclose(got[:, 0], want, atol=1e-5)


@both
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_points_that_are_not_finite(mode, padding_mode, implementation):
    x, grid = np.ones((3, 4, 2), "f4"), np.stack([WILD, np.zeros(5, "f4")], 1)
    options = {"mode": mode, "padding_mode": padding_mode, "implementation": implementation}
    out, (d_x, d_grid) = with_gradients(partial(ops.grid_sample, **options), x, grid)
    np.testing.assert_allclose(out[:, 0], [0, *[padding_mode != "zeros"] * 4], atol=1e-6)
    np.testing.assert_allclose(d_x.sum(), out.sum(), atol=1e-5)
    np.testing.assert_allclose(d_grid, 0, atol=1e-5)


@both
def test_a_pixel_that_is_not_finite_spoils_only_its_own_samples(implementation):
    x, grid = np.ones((2, 3, 3), "f4"), np.float32([[-1.5, 0], [1, 0.5], [0.5, 0.5]])
    x[0, 0] = x[1, 0] = np.nan
    sample = partial(ops.grid_sample, normalized=False, implementation=implementation)
    out, (_, d_grid) = with_gradients(sample, x, grid)
    assert np.isnan(out).any(1).tolist() == np.isnan(d_grid).any(1).tolist() == [False, False, True]


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_colliding_points_are_summed_in_f32(dtype):
    x, grid = np.ones((3, 3, 2), dtype), np.ones((4096, 2), "f4")
    sample = partial(ops.grid_sample, normalized=False, implementation="native")
    d_x = with_gradients(sample, x, grid)[1][0].astype("f4")
    assert (d_x[1, 1].tolist(), d_x.sum()) == ([4096] * 2, 8192)


@both
def test_a_tap_that_is_not_finite_counts_for_nothing(implementation):
    x, offsets, mask = (
        np.ones((1, 5, 2), "f4"),
        np.zeros((1, 5, 1, 1, 2), "f4"),
        WILD[None, :, None, None],
    )
    offsets[0, :, 0, 0, 1] = WILD

    def convolve(x, offsets, kernel, mask):
        return ops.deform_conv2d(x, offsets, kernel, mask=mask, implementation=implementation)

    out, (d_x, _, d_kernel, d_mask) = with_gradients(
        convolve, x, offsets, np.ones((1, 1, 2, 3), "f4"), mask
    )
    assert not any(each.any() for each in (out, d_x, d_kernel, d_mask))


@both
@pytest.mark.parametrize("samples", [0, 2])
def test_boxes_that_are_empty_inverted_huge_or_not_finite(samples, implementation):
    x = np.arange(12, dtype="f4").reshape(3, 4, 1)
    sound = [[0.5, 0.5, 2.5, 2.5], [1.5, 1.5, 1.5, 1.5], [-2e6, 0.5, 2e6, 2.5]]
    given = np.float32([*sound, [3, 0, 1, 2], *([0, 0, wild, 2] for wild in WILD)])
    align = partial(ops.roi_align, size=1, samples=samples, implementation=implementation)
    out, (d_x, d_boxes) = with_gradients(align, x, given)
    # An empty box has no adaptive samples, and a huge one has few of them on the map.
    np.testing.assert_allclose(out.ravel(), [5, 5 * bool(samples), *[0] * 7], atol=1e-5)
    np.testing.assert_allclose(d_x.sum(), 1 + bool(samples), atol=1e-5)
    assert not d_boxes.any()


@both
def test_suppression_by_hand(implementation):
    given = np.float32(
        [[0, 0, 10, 1], [0, 0, 3, 1], [0, 0, 10, 1], [10, 1, 0, 0], [0, 0, np.inf, 1]]
    )
    nms = partial(ops.nms, given, limit=6, implementation=implementation)
    scores = np.float32([-0.0, -1, 0.0, 5, -np.inf])
    assert nms(scores, iou_threshold=0.31).tolist() == [3, 0, 1, 4, -1, -1]
    # As in torchvision on a CPU, an IoU of 3/10 is just over 0.3 in f32.
    assert nms(scores, iou_threshold=0.3).tolist() == [3, 0, 4, -1, -1, -1]
    classes, scores[3] = np.int64([0, 0, 7, 0, 0]), np.nan
    assert nms(scores, iou_threshold=0.5, classes=classes, min_score=-1).tolist() == [
        0,
        2,
        1,
        -1,
        -1,
        -1,
    ]


@both
def test_a_bias_may_mask_keys(implementation):
    q, v = np.zeros((4, 1, 1), "f4"), np.float32([1, 2, 3, 4]).reshape(4, 1, 1)
    bias = np.float32([[-np.inf, 0, -np.inf, -np.inf, -np.inf]])  # Only the key before the query.

    def attend(q, v, bias):
        return ops.neighborhood_attention(
            q, q, v, kernel_size=(3,), bias=bias, implementation=implementation
        )

    out, gradients = with_gradients(attend, q, v, bias)
    np.testing.assert_allclose(out.ravel(), [0, 1, 2, 3], atol=1e-6)
    assert all(np.isfinite(x).all() for x in gradients)


@pytest.mark.gpu
@pytest.mark.exhaustive
@settings(max_examples=15)
@given(st.integers(1, 3), st.data())
def test_any_neighborhood(rank, data):
    axes = []
    for _ in range(rank):
        side, dilation = (
            data.draw(st.integers(1, (70, 9, 4)[rank - 1])),
            data.draw(st.integers(1, 4 - rank)),
        )
        size = side * dilation + data.draw(st.integers(0, (70, 11, 5)[rank - 1]))
        axes.append(
            (size, side, dilation, data.draw(st.integers(1, side)), data.draw(st.booleans()))
        )
    size, sides, *rest = zip(*axes, strict=True)
    options = dict(zip(("dilation", "stride", "is_causal"), rest, strict=True))
    case = Case(neighborhood.within("any", (), size, (1, 2, 3), sides, bias=True, **options))
    inputs = case.inputs()
    out = case.oracle(*inputs).astype("f4")
    assert_close(case.using("native")(*inputs), out)
    got = jax.jit(pull_back(case, "native"))(out, *inputs)
    for each, want in zip(got, in_float64(pull_back(case, "reference"), out, *inputs), strict=True):
        np.testing.assert_allclose(each, want, atol=2e-5 * max(1, abs(want).max()))


@pytest.mark.parametrize(
    ("sample", "changes", "message"),
    [
        (sampling.grid("", (), (3, 3), 1, (2,)), {"mode": "linear"}, "`mode` must be one of"),
        (
            sampling.deform("", (), (4, 4), (4, 4), (3, 3)),
            {"padding": 1},
            r"size, \(4, 4\), but has \(2, 2\)",
        ),
        (sampling.deform("", (), (4, 4), (4, 4), (3, 3)), {"groups": 2}, "cannot have 4 inputs"),
        (boxes.suppress("", (), 3, limit=1), {"iou_threshold": 50}, "must be from 0 to 1"),
        (neighborhood.within("", (), (6,), (1, 1, 1), (3,)), {"dilation": 3}, "must fit the map"),
        (neighborhood.within("", (), (6,), (1, 1, 1), (3,)), {"stride": 4}, "must not exceed"),
        (
            neighborhood.within("", (), (6,), (1, 1, 1), (3,)),
            {"kernel_size": 3},
            r"such as \(7, 7\)",
        ),
    ],
)
def test_refusals(sample, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample.run(ops, *sample.inputs(), **changes)
