"""Samples of a map or a volume at given points."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, as_array
from jaxops.ops import _sampler
from jaxops.ops._samples import sampling as samples

_OP = "grid_sample"


def _reference(
    x: Array, grid: Array, rank: int, mode: int, padding: int, align_corners: bool, normalized: bool
) -> Array:
    if x.size == 0:  # Nothing can be gathered from it.
        return jnp.zeros((len(grid), x.shape[-1]), x.dtype)
    margin, axes = 0.0 if align_corners else 0.5, []
    for size, place in zip(x.shape[:rank], grid.T[::-1], strict=True):
        if normalized:
            place = _sampler.rounded_product(place + 1, (size - align_corners) / 2) - margin
        kind = _sampler.MODES[mode], _sampler.PADDINGS[padding]
        axes.append(_sampler.taps_along(place, size, *kind, margin))
    return _sampler.interpolate(lambda *pixel: x[pixel], axes)


def _check_sizes(sizes: Mapping[str, int], rank: int, **_: Any) -> dict[str, int]:
    _sampler.check_map("x", tuple(sizes[f"s{axis}"] for axis in range(rank)))
    return {}


_grid_sample = define_op(
    Op(
        _OP,
        Signature(
            {"x": "*b *s c", "grid": "*b n axes"},
            "*b n c",
            ranks=lambda rank, **_: {"s": rank},
            derive=_check_sizes,
        ),
        _reference,
        samples.GRID_SAMPLE,
        gpu_gain="since it stores none of a point's taps, and its gradient is deterministic",
        splits="n",
    )
)


def grid_sample(
    x: Float[Array, "*b h w c"] | Float[Array, "*b d h w c"],
    grid: Float[Array, "... 2"] | Float[Array, "... 3"],
    *,
    mode: Literal["nearest", "bilinear", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
    normalized: bool = True,
    implementation: Implementation = None,
) -> Float[Array, "... c"]:
    """Samples a map or a volume at points, as PyTorch's `grid_sample` does.

    Args:
      grid: `[*b, *p, 2]` of (x, y), or `[*b, *p, 3]` of (x, y, z). The result is `[*b, *p, c]`. A
        point with a NaN gives zeros. Keep it f32, whatever the dtype of `x`.
      mode: In a volume, "bilinear" is trilinear and "bicubic" is tricubic.
      padding_mode: What lies beyond the map.
      align_corners: Whether -1 and 1 are the centres of the outer pixels, and not their outer
        edges. A reflection's mirrors stand there too.
      normalized: False takes the grid in pixels, where 0 is the first pixel's centre.
    """
    x, grid = as_array(_OP, "x", x), as_array(_OP, "grid", grid)
    if grid.shape[-1:] not in ((2,), (3,)):
        raise ValueError(f"{_OP}: `grid` must end in (x, y) or (x, y, z), got shape {grid.shape}.")
    rank = grid.shape[-1]
    batch = x.shape[: -rank - 1]
    if x.ndim <= rank or grid.shape[:-1][: len(batch)] != batch:
        raise ValueError(
            f"{_OP}: `x` must be [*b, {'d, ' * (rank == 3)}h, w, c] and `grid` [*b, *p, {rank}], "
            f"got {x.shape} and {grid.shape}."
        )
    out = _grid_sample(
        x,
        grid.reshape(*batch, math.prod(grid.shape[len(batch) : -1]), rank),
        rank=rank,
        mode=options.choice(_OP, "mode", mode, _sampler.MODES),
        padding=options.choice(_OP, "padding_mode", padding_mode, _sampler.PADDINGS),
        align_corners=options.flag(_OP, "align_corners", align_corners),
        normalized=options.flag(_OP, "normalized", normalized),
        implementation=implementation,
    )
    return out.reshape(*grid.shape[:-1], x.shape[-1])
