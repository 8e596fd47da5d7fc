"""The rows of the sampling ops and of neighbourhood attention. Each peer has its own layout."""

from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.runtimes import one_operator
from benchmarks.table import Job, normal, tensors, with_gradients, with_torch_gradients
from jaxops import ops

_rng = np.random.default_rng(0)


def planar(x: Any) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(np.asarray(x), -1, 1))


def _with_channels_last(name: str, results: Any) -> Any:
    """A peer's first result is a map, or the gradient of one."""
    if name in ("jaxops", "plain JAX"):
        return results
    first, *rest = jax.tree.leaves(results)
    return np.moveaxis(np.asarray(first), 1, -1), *rest


def _bind(gradients: bool) -> Any:
    return with_torch_gradients if gradients else partial


def grid_job(side: int, channels: int, mode: str, gradients: bool, scale: int) -> Job:
    """The grid is the identity, with a jitter whose deviation is one pixel."""
    x, pixels = normal(2 * scale, side, side, channels), np.indices((side, side), "f4").T
    grid = (2 * (pixels + normal(2 * scale, side, side, 2)) + 1) / side - 1

    def peers() -> dict:
        sample = partial(torch.nn.functional.grid_sample, mode=mode, align_corners=False)
        found = {"PyTorch": _bind(gradients)(sample, *tensors((planar(x), grid)))}
        return found | (
            {} if gradients else one_operator("GridSample", [planar(x), grid], mode=mode)
        )

    ours, taps = partial(ops.grid_sample, mode=mode), 16 if mode == "bicubic" else 4
    flops = 2 * taps * x.size * (3 if gradients else 1)
    function = with_gradients(ours) if gradients else ours
    # A few points lie so near a kink that their slopes differ.
    return Job(function, (x, grid), flops, peers, view=_with_channels_last, tolerance=1e-2)


def _boxes(count: int, size: tuple[int, int], sides: tuple[int, int]) -> np.ndarray:
    """Anywhere within a map of `size`, with sides that are uniform between two lengths."""
    lengths = _rng.uniform(*sides, (count, 2))
    starts = _rng.random((count, 2)) * (size[::-1] - lengths)
    return np.concatenate([starts, starts + lengths], 1).astype("f4")


def align_job(gradients: bool, scale: int) -> Job:
    x, boxes = normal(1, 200, 304, 256), _boxes(1000 * scale, (200, 304), (4, 64))

    def peers() -> dict:
        from torchvision.ops import roi_align

        run = partial(
            roi_align, boxes=[tensors(boxes)], output_size=7, sampling_ratio=2, aligned=True
        )
        found = {"torchvision": _bind(gradients)(run, tensors(planar(x)))}
        inputs = [planar(x), boxes, np.zeros(len(boxes), "i8")]
        options = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
        return found | ({} if gradients else one_operator("RoiAlign", inputs, **options))

    ours = partial(ops.roi_align, size=7)
    flops = 2 * 16 * len(boxes) * 49 * 256 * (2 if gradients else 1)
    function = with_gradients(ours, 1) if gradients else ours
    return Job(function, (x, jax.device_put(boxes[None])), flops, peers, view=_with_channels_last)


def conv_job(gradients: bool, scale: int) -> Job:
    size = (scale, 100, 152)
    x, offsets, kernel = (
        normal(*size, 128),
        normal(*size, 1, 9, 2),
        normal(3, 3, 128, 128, scale=0.03),
    )
    arrays = x, offsets, kernel, normal(128), jax.nn.sigmoid(normal(*size, 1, 9))

    def in_their_layout(x: Any, offsets: Any, kernel: Any, bias: Any, mask: Any) -> list:
        offsets, mask = (each.reshape(*size, -1) for each in (offsets[..., ::-1], mask))
        kernel = np.ascontiguousarray(kernel.transpose(3, 2, 0, 1))
        return [planar(x), planar(offsets), kernel, bias, planar(mask)]

    def peers() -> dict:
        from torchvision.ops import deform_conv2d

        def run(*given: torch.Tensor) -> torch.Tensor:
            return deform_conv2d(*given[:4], padding=1, mask=given[4])

        x, offsets, kernel, bias, mask = given = in_their_layout(*arrays)
        found = {"torchvision": _bind(gradients)(run, *tensors(given))}
        if gradients:
            return found
        return found | one_operator(
            "DeformConv", [x, offsets, mask], {1: kernel, 3: bias}, pads=[1] * 4
        )

    def ours(*given: Any) -> Any:
        return ops.deform_conv2d(*given[:4], mask=given[4], padding=1)

    def view(name: str, results: Any) -> Any:
        if name not in ("jaxops", "plain JAX"):
            return results
        return in_their_layout(*results) if gradients else planar(results)

    flops = 2 * np.prod(size) * kernel.size * (3 if gradients else 1)
    function = with_gradients(ours) if gradients else ours
    return Job(function, arrays, flops, peers, view=view, tolerance=1e-2)


def nms_job(scale: int) -> Job:
    """Every box that is not suppressed is kept, which is about half of them."""
    boxes = _boxes(10_000 * scale, (800, 1333), (16, 256))
    scores = ((_rng.permutation(len(boxes)) + 1) / len(boxes)).astype("f4")

    def peers() -> dict:
        from torchvision.ops import nms

        limits = {2: np.int64([len(boxes)]), 3: np.float32([0.5])}
        found = one_operator("NonMaxSuppression", [boxes[None], scores[None, None]], limits)
        return found | {"torchvision": partial(nms, *tensors((boxes, scores)), 0.5)}

    def view(_: str, kept: Any) -> Any:
        indices = np.asarray(jax.tree.leaves(kept)[0])
        indices = indices[:, -1] if indices.ndim == 2 else indices
        return indices[indices >= 0]

    ours = partial(ops.nms, iou_threshold=0.5, limit=len(boxes))
    return Job(ours, jax.device_put((boxes, scores)), 0, peers, view=view, tolerance=0)


def neighborhood_job(is_dilated: bool, gradients: bool, scale: int) -> Job:
    arrays = [normal(8 * scale, 56, 56, 2, 32) for _ in range(3)] + [normal(2, 13, 13)] * is_dilated

    def ours(q: Any, k: Any, v: Any, bias: Any = None) -> Any:
        options = {"kernel_size": (7, 7), "dilation": 4 if is_dilated else 1, "bias": bias}
        return ops.neighborhood_attention(q, k, v, **options)

    flops = 4 * 49 * arrays[0].size * (3 if gradients else 1)
    return Job(with_gradients(ours) if gradients else ours, tuple(arrays), flops)


_JOBS = {
    "grid_sample 2x256x256x64": partial(grid_job, 256, 64, "bilinear"),
    "grid_sample 2x256x256x64, bicubic": partial(grid_job, 256, 64, "bicubic"),
    "grid_sample 2x1024x1024x3": partial(grid_job, 1024, 3, "bilinear"),
    "roi_align, 1,000 boxes on 200x304x256": align_job,
    "deform_conv2d 3x3, 100x152x128, mask": conv_job,
    "neighborhood_attention 8x56x56, 7x7": partial(neighborhood_job, False),
    "neighborhood_attention 8x56x56, 7x7, dilated, bias": partial(neighborhood_job, True),
}
WORK = {"nms, 10,000 boxes": nms_job} | {
    f"{label}{', gradients' * gradients}": partial(make, gradients)
    for label, make in _JOBS.items()
    for gradients in (False, True)
}
