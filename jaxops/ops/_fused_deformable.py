"""Deformable attention with its projections and softmax fused in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.broadcast import added, broadcast_to, scaled, widened
from jaxops._core.op import Decomposition, Op, Rule
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, as_array
from jaxops.ops._deformable import (
    LevelShapes,
    Sampling,
    Sizes,
    check_pixels,
    deformable_attention,
    is_discrete,
    level_sizes,
    point_counts,
    sample_pyramid,
)
from jaxops.ops._dense import linear
from jaxops.ops._math import plus
from jaxops.ops._norm import softmax
from jaxops.ops._products import WITHOUT_MATRIX_UNITS, multiply, wide_einsum
from jaxops.ops._samples.deformable import FUSED

Projection: TypeAlias = tuple[Float[Array, "k n"], Float[Array, "n"] | None]

_NAME = "fused_deformable_attention"


def place_points(
    offsets: Array,
    logits: Array,
    references: Array,
    heads: int,
    rows: Sizes,
    columns: Sizes,
    points: Sizes,
    offset_scale: float,
    **_: Any,
) -> tuple[Array, Array]:
    """Locations `[*b, q, h, t, 2]` and weights `[*b, q, h, t]`, from the two projections."""
    shape = (*logits.shape[:-1], heads, sum(points))
    references = references.astype(offsets.dtype)[(None,) * (len(shape) - references.ndim)]
    if references.shape[-2] > 1:
        each = [references[..., level : level + 1, :] for level in range(len(points))]
        references = jnp.concatenate(
            [broadcast_to(x, (count, 1)) for x, count in zip(each, points, strict=True)], -2
        )
    references = references[..., None, :, :]
    is_box = references.shape[-1] == 4
    per_level = (
        offset_scale / np.maximum(points, 1)[:, None] if is_box else 1 / np.c_[columns, rows]
    )
    steps = np.repeat(per_level, points, 0).astype(offsets.dtype)[(None,) * (len(shape) - 1)]
    moves = offsets.reshape(*shape, 2) * steps
    if is_box:  # A size that is not finite must not multiply a zero cotangent.
        size, is_finite = references[..., 2:], jnp.isfinite(references[..., 2:])
        finite = scaled(moves, jnp.where(is_finite, size, 0))
        moves = jnp.where(is_finite, finite, lax.stop_gradient(moves * size))
    return added(moves, references[..., :2]), softmax(logits.reshape(shape))


def _reference(
    query: Array,
    value: Array,
    reference_points: Array,
    offset_weight: Array,
    offset_bias: Array | None,
    logit_weight: Array,
    logit_bias: Array | None,
    output_weight: Array | None,
    output_bias: Array | None,
    factor_dtype: Any,
    **layout: Any,
) -> Array:
    offsets = plus(wide_einsum("qc,co->qo", query, offset_weight, factor_dtype), offset_bias)
    logits = plus(multiply(jnp.matmul, query, logit_weight, factor_dtype), logit_bias)
    _, heads, width = value.shape
    placed = place_points(offsets, logits, reference_points, heads, **layout)
    samples = sample_pyramid(value, *placed, **layout).reshape(len(query), heads * width)
    if output_weight is None:
        return samples
    return plus(multiply(jnp.matmul, samples, output_weight, factor_dtype), output_bias)


def check_references(sizes: Mapping[str, int], levels: int) -> None:
    if sizes["r"] not in (2, 4) or sizes.get("l", levels) != levels:
        raise ValueError(
            f"`reference_points` must end in axes of {levels} or 1 levels and of 2 or 4 "
            f"coordinates, got {(sizes.get('l', 1), sizes['r'])}."
        )


def _sizes(sizes: Mapping[str, int], rows: Sizes, columns: Sizes, points: Sizes, **_: Any) -> dict:
    check_pixels(sizes["s"], rows, columns)
    check_references(sizes, len(rows))
    heads, total, channels = sizes["h"], sum(points), sizes["h"] * sizes["d"]
    if (sizes["o"], sizes["a"]) != (2 * heads * total, heads * total):
        raise ValueError(
            f"`value` has {heads} heads, so with {total} points `offsets` and `logits` must have "
            f"{2 * heads * total} and {heads * total} outputs, got {sizes['o']} and {sizes['a']}."
        )
    if sizes.get("m", channels) != channels:
        raise ValueError(
            f"`output` must take the {channels} channels of `value`, got {sizes['m']}."
        )
    return {"n": sizes.get("n", channels)}


def _project(query: Array, weight: Array, bias: Array | None, factor_dtype: Any) -> Array:
    """With the factors that the kernel has, or a gradient would sample at other locations.

    A GPU's kernel rounds the weight to the queries' dtype, and a CPU's does not.
    """
    wide = widened(query)

    def rounded() -> Array:
        product = wide_einsum("...c,co->...o", wide, widened(weight), query.dtype)
        return plus(product, None if bias is None else widened(bias))

    if query.dtype == wide.dtype:
        return linear(query, weight, bias)
    if factor_dtype == query.dtype:
        return rounded()
    # A gradient that is traced where there is only a CPU may yet be lowered for a GPU.
    return lax.platform_dependent(cpu=lambda: linear(wide, weight, bias), default=rounded)


def _in_parts(query: Array, value: Array, reference_points: Array, **o: Any) -> Array:
    heads, width = value.shape[-2:]
    offsets = _project(query, o["offset_weight"], o["offset_bias"], o["factor_dtype"])
    logits = _project(query, o["logit_weight"], o["logit_bias"], o["factor_dtype"])
    samples = deformable_attention(
        value,
        tuple(zip(o["rows"], o["columns"], strict=True)),
        *place_points(offsets, logits, reference_points, heads, **o),
        points_per_level=o["points"],
        sampling="discrete" if o["discrete"] else "bilinear",
        deterministic=o["deterministic"],
    ).reshape(*query.shape[:-1], heads * width)
    weight = o["output_weight"]
    return samples if weight is None else linear(samples, weight, o["output_bias"])


_fused = define_op(
    Op(
        _NAME,
        Signature(
            {
                "query": "*b q c",
                "value": "*b s h d",
                "reference_points": "*#b q #l r",
                "offset_weight": "c o",
                "offset_bias": "o",
                "logit_weight": "c a",
                "logit_bias": "a",
                "output_weight": "m n",
                "output_bias": "n",
            },
            "*b q n",
            optional=("offset_bias", "logit_bias", "output_weight", "output_bias"),
            same_dtype=("query", "value"),
            derive=_sizes,
        ),
        _reference,
        FUSED,
        Decomposition(_in_parts),
        rules=[
            replace(WITHOUT_MATRIX_UNITS, choice="parts"),
            Rule(
                "gpu",
                "under a gradient, for which it has no backward kernel",
                lambda is_differentiated, **_: is_differentiated,
                "parts",
            ),
        ],
        gpu_gain="since it stores no corners, locations or weights",
        multiplies=True,
        gpu_factors=("offset_weight", "logit_weight", "output_weight"),
        splits="q",
    )
)


def fused_deformable_attention(
    query: Float[Array, "*b q c"],
    value: Float[Array, "*b s h d"],
    reference_points: Float[Array, "*#b q #l r"],
    level_shapes: LevelShapes,
    *,
    points_per_level: int | Sequence[int],
    offsets: Projection,
    logits: Projection,
    output: Projection | None = None,
    offset_scale: float = 0.5,
    sampling: Sampling = "bilinear",
    deterministic: bool = True,
    implementation: Implementation = None,
) -> Float[Array, "*b q n"]:
    """Projects queries to offsets and weights, samples `value` there, and projects the result.

    It works through tiles of queries, and stores no locations, weights or samples. Under a
    derivative, and with more than 32 points a head, it runs as `linear` and `deformable_attention`.

    Args:
      value, level_shapes, sampling, deterministic: As in `deformable_attention`.
      reference_points: For each level or for all, a point (x, y), from which offsets count in the
        level's pixels; or a box (centre x, centre y, width, height), where they count in
        `offset_scale / points` of its size.
      points_per_level: One number for all levels, or one each; `t` in all.
      offsets: A (weight, bias) whose outputs are read as `[h, t, 2]`. A bias may be `None`.
      logits: Likewise, read as `[h, t]`. One softmax covers a head's points on all levels.
      output: Likewise, from the joined heads. Without it they are returned as they are.
    """
    rows, columns = level_sizes(_NAME, level_shapes)
    points = point_counts(_NAME, "points_per_level", points_per_level, len(rows))
    layout = {
        "rows": rows,
        "columns": columns,
        "points": points,
        "discrete": is_discrete(_NAME, sampling),
        "offset_scale": options.real(_NAME, "offset_scale", offset_scale),
        "deterministic": options.flag(_NAME, "deterministic", deterministic),
    }
    layers = [*options.two(_NAME, "offsets", offsets), *options.two(_NAME, "logits", logits)]
    if output is None:
        layers += [None, None]
    else:
        weight, bias = options.two(_NAME, "output", output)
        layers += [as_array(_NAME, "output", weight), bias]
    return _fused(query, value, reference_points, *layers, **layout, implementation=implementation)
