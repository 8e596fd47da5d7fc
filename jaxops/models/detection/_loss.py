"""The set loss of the DETR family, on padded targets."""

from dataclasses import asdict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxops._core import options
from jaxops._core.extras import require
from jaxops._core.signature import FLOAT_NAMES, as_typed
from jaxops.checkpoint._settings import checked
from jaxops.models.detection._parts import check_integers, for_each_item
from jaxops.models.detection._types import DetectorOutput, LossSettings

_NAME = "detection_loss"
_MATCHING_ALPHA = 0.25  # The matching's focal cost does not follow the loss's `alpha`.
_HIGHEST_COST = 1e4  # Stands for NaN and infinity, on which the matching would never end.
_LEAST_QUALITY = 0.01


def detection_loss(
    out: DetectorOutput,
    boxes: Float[Array, "*b m 4"],
    labels: Int[Array, "*b m"],
    valid: Bool[Array, "*b m"],
    *,
    return_terms: bool = False,
    **settings: Any,
) -> Any:
    """The training loss of a detector's output: a scalar, for each target box of the batch.

    The targets are matched to queries afresh for the last layer, for the proposals and, if
    `auxiliary`, for each other layer. It needs optax.

    Args:
      boxes: In the form of `out.boxes`: (centre x, centre y, width, height) from 0 to 1.
      labels: Each box's class or, for Grounding DINO, the number of its phrase in the text. One
        that the output does not have makes the loss NaN.
      valid: False for padding, whose boxes and labels may hold anything.
      return_terms: Also gives the three parts of the sum, under "class", "l1" and "giou".
      settings: Take the place of the model's `loss` settings, such as `auxiliary=True`.
    """
    if not isinstance(out, DetectorOutput):
        raise TypeError(f"{_NAME}: `out` must be a detector's output, got {type(out).__name__}.")
    boxes, batch = as_typed(_NAME, "boxes", boxes, FLOAT_NAMES), out.boxes.shape[:-2]
    if boxes.ndim < 2 or (boxes.shape[:-2], boxes.shape[-1]) != (batch, 4):
        wanted = ", ".join(map(str, (*batch, "m", 4)))
        raise ValueError(f"{_NAME}: `boxes` must be [{wanted}], got {boxes.shape}.")
    labels = check_integers(_NAME, "labels", labels, boxes.shape[:-1]).astype("i4")
    valid = check_integers(_NAME, "valid", valid, boxes.shape[:-1]).astype(bool)
    chosen = checked(LossSettings, _NAME, asdict(out.loss) | settings)
    compute: Any = partial(_terms, s=chosen)
    if axes := jax.sharding.get_abstract_mesh().explicit_axes:
        # JAX cannot map the matching's loops over an axis that is sharded explicitly.
        compute = jax.sharding.auto_axes(compute, axes=axes, out_sharding=jax.P())
    terms = compute(out, jnp.asarray(boxes), labels, valid)
    total = terms["class"] + terms["l1"] + terms["giou"]
    return (total, terms) if options.flag(_NAME, "return_terms", return_terms) else total


@partial(jax.jit, static_argnames="s")
def _terms(
    out: DetectorOutput, boxes: Array, labels: Array, valid: Array, s: LossSettings
) -> dict[str, Array]:
    rank = valid.ndim - 1

    def sets(last: Array, proposals: Array, auxiliary: Array) -> Array:
        """Those that are matched on their own, as `[*b, sets, queries of a group, columns]`."""
        parts = [jnp.stack([last, proposals], rank), *([auxiliary] if s.auxiliary else [])]
        x = jnp.concatenate(parts, rank)
        grouped = x.reshape(*x.shape[:-2], out.groups, x.shape[-2] // out.groups, x.shape[-1])
        return lax.collapse(grouped, rank, rank + 2)

    logits = sets(out.logits, out.proposal_logits, out.auxiliary_logits)
    predicted = sets(out.boxes, out.proposal_boxes, out.auxiliary_boxes)
    # Which columns of the logits are right for each target.
    columns = jnp.arange(logits.shape[-1], dtype="i4")[(None,) * rank]
    columns = columns if out.phrases is None else out.phrases
    wanted = (columns[..., None, :] == labels[..., None]) & (valid & (labels >= 0))[..., None]
    boxes = jnp.where(valid[..., None], boxes.astype(predicted.dtype), 0.5)
    class_term = _iou_weighted if out.phrases is None else _focal

    def for_picture(logits: Array, predicted: Array, *targets: Array) -> Array:
        one_set = jax.vmap(partial(_sums, s, class_term), (0, 0, None, None, None))
        return one_set(logits, predicted, *targets).sum(0)

    sums = for_each_item(for_picture, rank, logits, predicted, boxes, wanted, valid)
    count = jnp.maximum(valid.sum(dtype=sums.dtype) * out.groups, 1)
    count = jnp.where((valid & ~wanted.any(-1)).any(), jnp.nan, count)
    weights = {"class": s.class_weight, "l1": s.l1_weight, "giou": s.giou_weight}
    means = sums.sum(range(rank)) / count
    return {
        name: weight * mean for (name, weight), mean in zip(weights.items(), means, strict=True)
    }


def _sums(
    s: LossSettings,
    class_term: Any,
    logits: Array,
    predicted: Array,
    boxes: Array,
    wanted: Array,
    valid: Array,
) -> Array:
    """The class, L1 and GIoU terms of one set of queries in one picture."""
    costs = _costs(s, *lax.stop_gradient((logits, predicted, boxes)), wanted)
    pairs = _match(costs, valid)
    is_matched = pairs.any(0)
    targets = jnp.where(pairs[..., None], boxes[:, None], 0).sum(0)
    targets = jnp.where(is_matched[:, None], targets, 0.5)
    is_right = _mixed(pairs.T.astype(logits.dtype), wanted.astype(logits.dtype)) > 0
    iou, giou = _overlaps(predicted, targets)
    is_text = ~jnp.isneginf(logits)
    classes = class_term(jnp.where(is_text, logits, 0), is_right, iou, s.alpha)
    return jnp.stack(
        [
            classes.sum(where=is_text),
            abs(predicted - targets).sum(where=is_matched[:, None]),
            (1 - giou).sum(where=is_matched),
        ]
    )


def _mixed(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _overlaps(a: Array, b: Array) -> tuple[Array, Array]:
    """The IoU and the generalised IoU of boxes that are given by their centres and sizes."""
    (a0, a1), (b0, b1) = (
        (x[..., :2] - x[..., 2:] / 2, x[..., :2] + x[..., 2:] / 2) for x in (a, b)
    )

    def area(low: Array, high: Array) -> Array:
        sides = jnp.maximum(high - low, 0)
        return sides[..., 0] * sides[..., 1]

    def ratio(part: Array, whole: Array) -> Array:
        return part / jnp.where(whole > 0, whole, 1)

    shared = area(jnp.maximum(a0, b0), jnp.minimum(a1, b1))
    union, hull = (
        area(a0, a1) + area(b0, b1) - shared,
        area(jnp.minimum(a0, b0), jnp.maximum(a1, b1)),
    )
    return ratio(shared, union), ratio(shared, union) - ratio(hull - union, hull)


def _costs(s: LossSettings, logits: Array, predicted: Array, boxes: Array, wanted: Array) -> Array:
    """Of giving each target each query, as `[targets, queries]`."""
    p = jax.nn.sigmoid(logits)
    if_right = _MATCHING_ALPHA * (1 - p) ** 2 * -jnp.log(p + 1e-8)
    if_wrong = (1 - _MATCHING_ALPHA) * p**2 * -jnp.log(jax.nn.sigmoid(-logits) + 1e-8)
    shares = wanted.astype(p.dtype) / jnp.maximum(wanted.sum(1, p.dtype, keepdims=True), 1)
    pair = boxes[:, None], predicted[None]
    return (
        s.class_cost * _mixed(shares, (if_right - if_wrong).T)
        + s.l1_cost * abs(pair[0] - pair[1]).sum(-1)
        - s.giou_cost * _overlaps(*pair)[1]
    )


def _match(costs: Array, valid: Array) -> Array:
    """Whether each target has each query, in the matching of the least cost."""
    costs = jnp.where(abs(costs) < _HIGHEST_COST, costs, _HIGHEST_COST)
    # Padding costs the same for every query, and more than any target, which it never displaces.
    costs = jnp.where(valid[:, None], costs, costs.max(initial=0) + 1)
    rows, columns = require("optax.assignment", "train").hungarian_algorithm(costs)
    return jnp.zeros_like(costs, bool).at[rows, columns].set(True) & valid[:, None]


def _focal(logits: Array, is_right: Array, iou: Array, alpha: float) -> Array:
    """Grounding DINO's: the focal loss with an exponent of 2."""
    signed = jnp.where(is_right, logits, -logits)
    errors = jax.nn.sigmoid(-signed) ** 2 * -jax.nn.log_sigmoid(signed)
    return jnp.where(is_right, alpha * errors, (1 - alpha) * errors)


def _iou_weighted(logits: Array, is_right: Array, iou: Array, alpha: float) -> Array:
    """RF-DETR's: a cross-entropy whose target for the right class grows with the box's IoU."""
    p = jax.nn.sigmoid(logits)
    quality = lax.stop_gradient(p) ** alpha * lax.stop_gradient(iou)[:, None] ** (1 - alpha)
    quality = jnp.maximum(quality, _LEAST_QUALITY)
    present, absent = jnp.where(is_right, quality, 0), jnp.where(is_right, 1 - quality, p**2)
    return -present * jax.nn.log_sigmoid(logits) - absent * jax.nn.log_sigmoid(-logits)
