"""Ops on boxes: pooling a map within them, and suppressing those that overlap."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, as_array
from jaxops.ops import _sampler
from jaxops.ops._samples import boxes as samples

_MOST_SAMPLES, _MOST_BOXES = 1024, 2**24


def _is_sound(boxes: Array, limit: float) -> Array:
    """Whether each box is not inverted, and its coordinates lie within `limit` of 0."""
    return (jnp.abs(boxes) <= limit).all(1) & (boxes[:, :2] <= boxes[:, 2:]).all(1)


def _bin_taps(start: Array, length: Array, bins: int, samples: int, size: int) -> _sampler.Taps:
    """Along one axis, as `[boxes, bins, taps]`, with weights that give each bin's mean."""
    width = (length / bins)[:, None, None]
    edges = start[:, None, None] + np.arange(bins, dtype=start.dtype)[None, :, None] * width
    count: Any = jnp.full_like(width, samples)
    indices: Any = np.arange(samples, dtype=start.dtype)[None, None]
    if not samples:
        nearest = jnp.floor(width + 0.5)
        count = nearest + (nearest * bins < length[:, None, None]).astype(start.dtype)
        # However many samples a bin has, no more than these can lie near the map.
        first = jnp.floor((-1 - edges) * count / jnp.where(width > 0, width, 1)) - 1
        indices = jnp.maximum(first, 0) + np.arange(size + 7, dtype=start.dtype)[None, None]
    share = 1 / jnp.maximum(count, 1)
    places = edges + (indices + 0.5) * (width * share)
    counts = (indices < count) & (places >= -1) & (places <= size)
    taps = _sampler.taps_along(jnp.where(counts, places, jnp.nan), size, padding="border")
    taps = taps._replace(weights=taps.weights * share[..., None])
    return _sampler.Taps(*(lax.collapse(x, 2) for x in taps))


def _as_matrix(taps: _sampler.Taps, size: int) -> Array:
    """One box's taps as `[bins, size]`."""
    weights, bins = jnp.where(taps.counts, taps.weights, 0), np.arange(len(taps.pixels))[:, None]
    return jnp.zeros((len(bins), size), weights.dtype).at[bins, taps.pixels].add(weights)


def _align_reference(
    x: Array, boxes: Array, rows: int, columns: int, scale: float, samples: int, aligned: bool
) -> Array:
    if 0 in (x.size, len(boxes), rows, columns):
        return jnp.zeros((len(boxes), rows, columns, x.shape[-1]), x.dtype)
    boxes = _sampler.rounded_product(lax.stop_gradient(boxes), scale) - 0.5 * aligned
    is_sound = _is_sound(boxes, _sampler.LONGEST_SIDE)
    starts = jnp.where(is_sound[:, None], boxes[:, :2], jnp.nan)
    lengths = jnp.maximum(jnp.where(is_sound[:, None], boxes[:, 2:] - starts, 0), 1 - aligned)
    down = _bin_taps(starts[:, 1], lengths[:, 1], rows, samples, x.shape[0])
    across = _bin_taps(starts[:, 0], lengths[:, 0], columns, samples, x.shape[1])

    def by_products(axes: tuple[_sampler.Taps, ...]) -> Array:
        matrices = map(_as_matrix, axes, x.shape)
        return jnp.einsum("yh,xw,hwc->yxc", *matrices, x, precision="highest")

    if not 0 < samples <= 2:  # There are too many taps to gather each.
        return lax.map(by_products, (down, across))
    axes = [
        _sampler.Taps(*(jnp.expand_dims(field, axis) for field in taps))
        for axis, taps in ((2, down), (1, across))
    ]
    return _sampler.interpolate(lambda row, column: x[row, column], axes)


def _align_sizes(sizes: Mapping[str, int], rows: int, columns: int, **_: Any) -> dict[str, int]:
    _sampler.check_map("x", (sizes["h"], sizes["w"]))
    return {"y": rows, "x": columns}


_roi_align = define_op(
    Op(
        "roi_align",
        Signature({"x": "*b h w c", "boxes": "*b n 4"}, "*b n y x c", derive=_align_sizes),
        _align_reference,
        samples.ROI_ALIGN,
        gpu_gain="since it stores no samples, and its gradient is deterministic",
        splits="n",
    )
)


def roi_align(
    x: Float[Array, "*b h w c"],
    boxes: Float[Array, "*b n 4"],
    size: int | tuple[int, int],
    *,
    scale: float = 1.0,
    samples: int = 2,
    aligned: bool = True,
    implementation: Implementation = None,
) -> Float[Array, "*b n y x c"]:
    """Cuts each box into bins, and gives the mean of each bin's samples, as torchvision does.

    Args:
      boxes: (x0, y0, x1, y1). They get no gradient. One that is inverted or not finite gives zeros.
        Keep them f32, whatever the dtype of `x`.
      size: The bins of a box, as (height, width).
      scale: From the boxes' units to the map's pixels.
      samples: Along each side of a bin. 0 takes the bin's side in pixels, rounded up.
      aligned: Whether pixel `i` spans [i, i + 1]. False is the older rule, in which its centre is
        at `i` and a box is at least one pixel wide.
    """
    op = "roi_align"
    rows, columns = options.per_axis(op, "size", size, 2, 0, _sampler.LONGEST_SIDE)
    return _roi_align(
        x,
        lax.stop_gradient(as_array(op, "boxes", boxes)),
        rows=rows,
        columns=columns,
        scale=options.real(op, "scale", scale, 0),
        samples=options.integer(op, "samples", samples, 0, _MOST_SAMPLES),
        aligned=options.flag(op, "aligned", aligned),
        implementation=implementation,
    )


def _nms_reference(
    boxes: Array,
    scores: Array,
    classes: Array | None,
    iou_threshold: float,
    min_score: float,
    limit: int,
) -> Array:
    if len(boxes) == 0:
        return jnp.full(limit, -1, "i4")
    boxes, scores = lax.stop_gradient((boxes, scores))
    boxes = jnp.where(_is_sound(boxes, float(jnp.finfo("f4").max))[:, None], boxes, 0)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])

    def keep_the_best(is_left: Array, _: None) -> tuple[Array, Array]:
        best = jnp.argmax(is_left & (scores == scores.max(where=is_left, initial=-jnp.inf)))
        box = boxes[best][None]
        sides = jnp.minimum(boxes[:, 2:], box[:, 2:]) - jnp.maximum(boxes[:, :2], box[:, :2])
        shared = jnp.maximum(sides[:, 0], 0) * jnp.maximum(sides[:, 1], 0)
        overlaps = shared / (areas + areas[best] - shared) > iou_threshold
        if classes is not None:
            overlaps &= classes == classes[best]
        return (is_left & ~overlaps).at[best].set(False), jnp.where(is_left[best], best, -1)

    steps = min(limit, len(boxes))
    # The carry takes the type of all that it will depend on, as `shard_map` needs.
    is_left = (scores >= min_score) & (areas == areas)
    kept = lax.scan(keep_the_best, is_left, length=steps)[1]
    return jnp.pad(kept, (0, limit - steps), constant_values=-1)


def _nms_sizes(sizes: Mapping[str, int], limit: int, **_: Any) -> dict[str, int]:
    if sizes["n"] > _MOST_BOXES:
        raise ValueError(f"`boxes` may have 2^24 boxes, got {sizes['n']}.")
    return {"k": limit}


_nms = define_op(
    Op(
        "nms",
        Signature(
            {"boxes": "*b n 4", "scores": "*b n", "classes": "*b n"},
            "*b k",
            optional=("classes",),
            dtypes={"classes": ("int32",)},
            derive=_nms_sizes,
            result_dtypes=lambda **_: {"out": jnp.int32},
        ),
        _nms_reference,
        samples.NMS,
        gpu_gain="since plain JAX passes over all the boxes again for each one that it keeps",
    )
)


def _rounded_down(x: float) -> float:
    """The largest f32 that is not above `x`. Any f32 is then above both or neither."""
    nearest = np.float32(x)
    return float(nearest if float(nearest) <= x else np.nextafter(nearest, np.float32(-1)))


def nms(
    boxes: Float[Array, "*b n 4"],
    scores: Float[Array, "*b n"],
    *,
    iou_threshold: float,
    limit: int,
    classes: Int[Array, "*b n"] | None = None,
    min_score: float | None = None,
    implementation: Implementation = None,
) -> Int[Array, "*b limit"]:
    """Keeps boxes from the best score down, unless their IoU with a kept one is over the threshold.

    The result holds the indices of the first `limit` kept boxes, as int32, and then -1. Of equal
    scores, the lower index comes first. A box whose score is NaN is left out.

    Args:
      boxes: (x0, y0, x1, y1). One that is empty, inverted or not finite overlaps nothing.
      classes: With these, only boxes of one class suppress each other.
      min_score: Boxes with a lower score are left out.
    """
    op = "nms"
    if classes is not None and jnp.issubdtype(as_array(op, "classes", classes).dtype, jnp.integer):
        classes = classes.astype("i4")
    least = -np.inf if min_score is None else np.float32(options.real(op, "min_score", min_score))
    return _nms(
        boxes,
        scores,
        classes,
        iou_threshold=_rounded_down(options.fraction(op, "iou_threshold", iou_threshold)),
        min_score=float(least),
        limit=options.integer(op, "limit", limit, 0),
        implementation=implementation,
    )
