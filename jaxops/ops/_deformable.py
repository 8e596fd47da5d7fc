"""Multi-scale deformable attention."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, Spec, as_array, match
from jaxops.ops._sampler import LONGEST_SIDE, MOST_PIXELS, interpolate, rounded_product, taps_along
from jaxops.ops._samples import deformable as samples

LevelShapes: TypeAlias = Sequence[tuple[int, int]]
Sampling: TypeAlias = Literal["bilinear", "discrete"]
Sizes: TypeAlias = tuple[int, ...]

_MOST_LEVELS = 16


def level_sizes(op: str, level_shapes: Any) -> tuple[Sizes, Sizes]:
    """Each level's rows, and each level's columns."""
    if isinstance(level_shapes, np.ndarray):
        level_shapes = level_shapes.tolist()
    if not isinstance(level_shapes, tuple | list):
        raise TypeError(
            f"{op}: `level_shapes` must be a static sequence of (height, width), "
            f"got {type(level_shapes).__name__}."
        )
    if not 1 <= len(level_shapes) <= _MOST_LEVELS:
        raise ValueError(
            f"{op}: `level_shapes` must have 1 to {_MOST_LEVELS} levels, got {len(level_shapes)}."
        )
    name = "level_shapes"
    rows, columns = zip(*(options.two(op, name, shape) for shape in level_shapes), strict=True)
    return (
        tuple(options.integer(op, name, n, 1, LONGEST_SIDE) for n in rows),
        tuple(options.integer(op, name, n, 1, LONGEST_SIDE) for n in columns),
    )


def point_counts(op: str, name: str, counts: Any, levels: int) -> Sizes:
    """Each level's points, from one number for all or a sequence."""
    if isinstance(counts, np.ndarray):
        counts = counts.tolist()
    if not isinstance(counts, tuple | list):
        counts = [counts] * levels
    if len(counts) != levels:
        raise ValueError(
            f"{op}: `{name}` must have {levels} values, one a level, got {len(counts)}."
        )
    return tuple(options.integer(op, name, n, 0, LONGEST_SIDE) for n in counts)


def is_discrete(op: str, sampling: Any) -> bool:
    if not isinstance(sampling, str) or sampling not in ("bilinear", "discrete"):
        raise ValueError(f'{op}: `sampling` must be "bilinear" or "discrete", got {sampling!r}.')
    return sampling == "discrete"


def check_pixels(pixels: int, rows: Sizes, columns: Sizes) -> None:
    total = sum(h * w for h, w in zip(rows, columns, strict=True))
    if total != pixels:
        raise ValueError(f"`level_shapes` has {total} pixels in all, but `value` has {pixels}.")
    if total >= MOST_PIXELS:
        raise ValueError(f"`value` may have at most {MOST_PIXELS - 1} pixels, got {total}.")


def sample_pyramid(
    value: Array,
    locations: Array,
    weights: Array,
    rows: Sizes,
    columns: Sizes,
    points: Sizes,
    discrete: bool,
    **_: Any,
) -> Array:
    """The reference."""
    if value.size == 0:  # Nothing can be gathered from it.
        return jnp.einsum("qht,hd->qhd", weights, value.sum(0))
    starts = np.cumsum([0, *np.multiply(rows, columns)])[:-1]
    h, w, start = (
        np.repeat(x, points).astype("int32")[None, None] for x in (rows, columns, starts)
    )
    axes = []
    for coordinate, size in ((locations[..., 1], h), (locations[..., 0], w)):
        place = rounded_product(coordinate, size.astype(value.dtype))
        if discrete:
            place = jnp.floor(jnp.clip(place + 0.5, 0, (size - 1).astype(value.dtype)))
        axes.append(
            taps_along(place, size, "nearest") if discrete else taps_along(place - 0.5, size)
        )
    heads = np.arange(value.shape[1])[None, :, None]
    return interpolate(lambda y, x: value[start + y * w + x, heads], axes, weights).sum(2)


def _sizes(sizes: Mapping[str, int], rows: Sizes, columns: Sizes, points: Sizes, **_: Any) -> dict:
    check_pixels(sizes["s"], rows, columns)
    if sum(points) != sizes["t"]:
        raise ValueError(
            f"`points_per_level` has {sum(points)} points in all, but `locations` has {sizes['t']}."
        )
    return {}


_deformable_attention = define_op(
    Op(
        "deformable_attention",
        Signature(
            {"value": "*b s h d", "locations": "*b q h t 2", "weights": "*b q h t"},
            "*b q h d",
            derive=_sizes,
        ),
        sample_pyramid,
        samples.DEFORMABLE,
        gpu_gain="since it stores none of the four corners of each point",
        splits="q",
    )
)

_BY_LEVEL = {"value": "*b s h d", "locations": "*b q h l p 2", "weights": "*b q h l p"}


def deformable_attention(
    value: Float[Array, "*b s h d"],
    level_shapes: LevelShapes,
    locations: Float[Array, "*b q h l p 2"],
    weights: Float[Array, "*b q h l p"],
    *,
    points_per_level: Sequence[int] | None = None,
    sampling: Sampling = "bilinear",
    deterministic: bool = True,
    implementation: Implementation = None,
) -> Float[Array, "*b q h d"]:
    """Sums weighted samples of a feature pyramid, in f32. No sample is ever stored.

    Args:
      value: All levels, each flattened by rows, joined along `s`.
      level_shapes: The static (height, width) of each level.
      locations: (x, y). A level spans [0, 1], and is zero outside. A point with a coordinate that
        is not finite counts for nothing. Keep them f32, whatever the dtype of `value`.
      weights: Used as given; no softmax is applied.
      points_per_level: With it, the axes `l p` are one axis of all the levels' points, in order.
      sampling: "discrete" reads the one pixel `floor(x * width + 0.5)`, clamped to the level, as
        RT-DETRv2 and D-FINE can. The locations' gradient is then zero.
      deterministic: False lets a GPU add up the gradient of `value` with atomics, in any order.
    """
    op = "deformable_attention"
    rows, columns = level_sizes(op, level_shapes)
    if points_per_level is None:
        given = {"value": value, "locations": locations, "weights": weights}
        arrays = {name: as_array(op, name, x) for name, x in given.items()}
        _, sizes = match(op, {name: Spec.parse(axes) for name, axes in _BY_LEVEL.items()}, arrays)
        if sizes["l"] != len(rows):
            raise ValueError(
                f"{op}: `level_shapes` has {len(rows)} levels, but `locations` has {sizes['l']}."
            )
        points_per_level = (sizes["p"],) * len(rows)
        shape = (*weights.shape[:-2], sizes["l"] * sizes["p"])
        locations, weights = locations.reshape(*shape, 2), weights.reshape(shape)
    return _deformable_attention(
        value,
        locations,
        weights,
        rows=rows,
        columns=columns,
        points=point_counts(op, "points_per_level", points_per_level, len(rows)),
        discrete=is_discrete(op, sampling),
        deterministic=options.flag(op, "deterministic", deterministic),
        implementation=implementation,
    )
