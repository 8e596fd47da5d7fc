"""Results and gradients beside PyTorch's and torchvision's own. `.ci/run` shows how to get that."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest

from jaxops import ops
from jaxops.ops._samples import boxes, sampling
from tests.support import assert_close

pytestmark = pytest.mark.oracle


@pytest.fixture
def vision():
    return pytest.importorskip("torchvision.ops")


def compare(ours, theirs, inputs, count=None):
    """Both take and give our layout. The first `count` inputs have gradients."""
    import torch

    def run(*inputs):
        out, pull_back = jax.vjp(partial(ours, implementation="native"), *inputs)
        return out, pull_back(jax.numpy.cos(out))[:count]

    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    want = theirs(*tensors)
    gradients = torch.autograd.grad(want, tensors[:count], want.detach().cos())
    assert_close(jax.jit(run)(*inputs), (want.detach(), gradients))


@pytest.mark.parametrize(
    ("size", "mode"),
    [
        *itertools.product([(5, 8), (2, 1)], ["nearest", "bilinear", "bicubic"]),
        ((4, 3, 8), "bilinear"),
    ],
)
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sample(size, mode, padding_mode, align_corners):
    from torch.nn import functional

    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    # Multiples of 1/16 hit the edges and the pixels' centres exactly.
    x, grid = sampling.grid(
        "", (2,), size, 3, (3,) * (len(size) - 1) + (40,), {"step": 2**-4}
    ).inputs()
    grid[1] *= 9

    def theirs(x, grid):
        return functional.grid_sample(x.movedim(-1, 1), grid, **options).movedim(1, -1)

    compare(partial(ops.grid_sample, **options), theirs, [x, grid])


@pytest.mark.parametrize("samples", [0, 1, 2, 5])
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(samples, aligned, vision):
    x, given = boxes.align("", (2,), (9, 14, 3), 60, 1, True, scale=0.5).inputs()
    given[1] = 3 * given[1] - 20
    given[..., 2:] = np.maximum(
        given[..., 2:], given[..., :2]
    )  # Those that were inverted are empty.

    def theirs(x, given):
        out = vision.roi_align(x.movedim(-1, 1), [*given], (2, 4), 0.5, samples, aligned)
        return out.movedim(1, -1).unflatten(0, (2, -1))

    ours = partial(ops.roi_align, size=(2, 4), scale=0.5, samples=samples, aligned=aligned)
    compare(ours, theirs, [x, given], 1)


@pytest.mark.parametrize(("groups", "sets"), [(1, 1), (2, 3), (6, 2)])
def test_deform_conv2d(groups, sets, vision):
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    spread = {"scale": 3.0, "step": 0.25}
    sample = sampling.deform(
        "", (2,), (7, 6), (12, 6), (3, 2), sets, spread, groups=groups, **options
    )

    def ours(*arrays, **more):
        return ops.deform_conv2d(*arrays[:4], mask=arrays[4], groups=groups, **options, **more)

    def theirs(x, offsets, kernel, bias, mask):
        x, offsets, mask = (each.flatten(3).movedim(-1, 1) for each in (x, offsets.flip(-1), mask))
        kernel = kernel.permute(3, 2, 0, 1)
        return vision.deform_conv2d(x, offsets, kernel, bias, mask=mask, **options).movedim(1, -1)

    compare(ours, theirs, sample.inputs())


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.5, 0.7])
def test_nms(threshold, vision):
    import torch

    given, scores = boxes.suppress("", (), 3000).inputs()
    given, classes = given.round(), np.arange(3000) % 2  # Many have an IoU right at the threshold.
    nms = partial(ops.nms, given, iou_threshold=threshold, limit=3000)
    want = vision.nms(torch.tensor(given), torch.tensor(scores), threshold)
    assert nms(scores).tolist() == want.tolist() + [-1] * (3000 - len(want))
    scores = np.random.default_rng(0).permutation(3000).astype("f4")
    want = vision.batched_nms(*map(torch.tensor, (given, scores, classes)), threshold)
    assert nms(scores, classes=classes).tolist() == want.tolist() + [-1] * (3000 - len(want))
