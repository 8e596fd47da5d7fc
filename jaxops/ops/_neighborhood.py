"""Cross-scale neighbourhood attention, dense and at points. See docs/naf.md."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature
from jaxops.ops._products import WITHOUT_MATRIX_UNITS, multiply, wide_einsum
from jaxops.ops._sampler import check_map, taps_along
from jaxops.ops._samples import neighborhood as samples

Border: TypeAlias = Literal["shift", "zero"]

_LARGEST_KERNEL, _MOST_POINTS = 15, 2**28  # An int32 counts the points' corners.
_POINTS_AT_ONCE = 64  # In the reference, which gathers each corner's window.


def axis_taps(fine: int, coarse: int, kernel_size: int, shift: bool) -> np.ndarray:
    """Each fine pixel's coarse indices along an axis. One that is off the map is `coarse`."""
    step = fine // coarse
    cell, within = np.divmod(np.arange(fine, dtype="i8"), step)
    start = cell - kernel_size // 2
    if shift:
        start = start.clip(0, -((within - fine) // step) - kernel_size)
    taps = within[:, None] + step * (start[:, None] + np.arange(kernel_size))
    on_map = (taps >= 0) & (taps < fine)
    # PyTorch's "nearest-exact", whose f32 rounding decides the taps that lie on a cell's edge.
    nearest = (taps.astype("f4") + np.float32(0.5)) * (np.float32(coarse) / np.float32(fine))
    return np.where(on_map, nearest.astype("i4"), coarse).astype("i4")


def _attend(q: Array, k: Array, v: Array, rows: Any, columns: Any, factor_dtype: Any) -> Array:
    """Queries `[windows, n, heads, d]`, and each window's taps. `k` and `v` end in zeros."""
    windows, n, heads, d = q.shape
    k, v = (lax.collapse(x[rows[:, :, None], columns[:, None]], 1, 3) for x in (k, v))
    # Few axes: jaxlib 0.10.2 crashes on some sums over seven, which a Hessian would reach.
    q, k, v = (lax.collapse(x.swapaxes(1, 2), 0, 2) for x in (q, k, v))
    weights = jax.nn.softmax(wide_einsum("bnd,btd->bnt", q, k, factor_dtype) * max(d, 1) ** -0.5)
    out = multiply(jnp.matmul, weights, v, factor_dtype)
    return out.reshape(windows, heads, n, v.shape[-1]).swapaxes(1, 2)


def _with_zeros(x: Array) -> Array:
    return jnp.pad(x, [(0, 1), (0, 1), (0, 0), (0, 0)])


def _upsample_reference(q: Array, k: Array, v: Array, factor_dtype: Any, **window: Any) -> Array:
    sides = list(zip(q.shape[:2], k.shape[:2], strict=True))
    dy, dx = (1 if fine % coarse else fine // coarse for fine, coarse in sides)
    rows, columns = (
        axis_taps(*side, **window)[::d] for side, d in zip(sides, (dy, dx), strict=True)
    )
    k, v, heads = _with_zeros(k), _with_zeros(v), q.shape[2]

    @jax.checkpoint
    def row_of_cells(band: tuple[Array, Array]) -> Array:
        cells = lax.collapse(band[0].swapaxes(0, 1), 1, 3)
        out = _attend(cells, k, v, band[1][None], columns, factor_dtype)
        return out.reshape(len(columns), dy, dx, heads, v.shape[-1]).swapaxes(0, 1)

    bands = q.reshape(len(rows), dy, len(columns), dx, *q.shape[2:])
    return lax.map(row_of_cells, (bands, rows)).reshape(*q.shape[:3], v.shape[-1])


def _between(coordinates: Array, size: int) -> tuple[Array, Array]:
    """The two pixels around each coordinate, and their weights."""
    taps = taps_along(coordinates * size - 0.5, size, padding="border")
    return jnp.where(taps.counts, taps.pixels, size - 1), taps.weights


def _sample_reference(
    q: Array, k: Array, v: Array, uv: Array, factor_dtype: Any, **window: Any
) -> Array:
    rows, columns = (jnp.asarray(axis_taps(q.shape[i], k.shape[i], **window)) for i in (0, 1))
    k, v = _with_zeros(k), _with_zeros(v)

    def sample(points: Array) -> Array:
        is_nan = jnp.isnan(points).any(1, keepdims=True)
        across, down = jnp.where(is_nan, 0, points).T
        (ys, down), (xs, across) = _between(down, len(rows)), _between(across, len(columns))
        ys, xs = ys.repeat(2, 1).ravel(), jnp.tile(xs, 2).ravel()
        corners = _attend(q[ys, xs][:, None], k, v, rows[ys], columns[xs], factor_dtype)
        weights = (down.repeat(2, 1) * jnp.tile(across, 2)).reshape(-1, 1)
        out = (weights * lax.collapse(corners, 1)).reshape(len(points), 4, math.prod(v.shape[2:]))
        return jnp.where(is_nan, jnp.nan, out.sum(1)).reshape(len(points), *v.shape[2:])

    if len(uv) <= _POINTS_AT_ONCE:
        return sample(uv)
    groups = jnp.pad(uv, [(0, -len(uv) % _POINTS_AT_ONCE), (0, 0)]).reshape(-1, _POINTS_AT_ONCE, 2)
    return lax.collapse(lax.map(jax.checkpoint(sample), groups), 0, 2)[: len(uv)]


def _sizes(sizes: Mapping[str, int], kernel_size: int, shift: bool) -> dict[str, int]:
    fine, coarse = (sizes["Y"], sizes["X"]), (sizes["y"], sizes["x"])
    if not (1 <= coarse[0] <= fine[0] and 1 <= coarse[1] <= fine[1]):
        raise ValueError(
            f"the map of `k` must be from (1, 1) to that of `q`, {fine}; got {coarse}."
        )
    if shift and kernel_size > min(coarse):
        raise ValueError(
            f"`kernel_size` is {kernel_size}, but the map of `k` is only {coarse}. Pass a smaller "
            'one, or `border="zero"`.'
        )
    check_map("q", fine)
    if sizes.get("n", 0) > _MOST_POINTS:
        raise ValueError(f"`uv` may have 2^28 points, got {sizes['n']}.")
    return {}


_MAPS = {"q": "*b Y X h d", "k": "*b y x h d", "v": "*b y x h e"}
_signature = partial(Signature, same_dtype=tuple(_MAPS), derive=_sizes)

_GPU_GAIN = "since it gathers no copy of each neighbourhood's keys and values"

_upsample = define_op(
    Op(
        "neighborhood_upsample",
        _signature(_MAPS, "*b Y X h e"),
        _upsample_reference,
        samples.UPSAMPLE,
        rules=[WITHOUT_MATRIX_UNITS],
        gpu_gain=_GPU_GAIN,
        multiplies=True,
    )
)

_sample = define_op(
    Op(
        "neighborhood_sample",
        _signature(_MAPS | {"uv": "*b n 2"}, "*b n h e"),
        _sample_reference,
        samples.SAMPLE,
        rules=[WITHOUT_MATRIX_UNITS],
        gpu_gain=_GPU_GAIN,
        multiplies=True,
        splits="n",
    )
)


def window_options(op: str, kernel_size: Any, border: Any) -> dict[str, Any]:
    kernel_size = options.integer(op, "kernel_size", kernel_size, 1, _LARGEST_KERNEL)
    if kernel_size % 2 == 0:
        raise ValueError(f"{op}: `kernel_size` must be odd, got {kernel_size}.")
    if not isinstance(border, str) or border not in ("shift", "zero"):
        raise ValueError(f'{op}: `border` must be "shift" or "zero", got {border!r}.')
    return {"kernel_size": kernel_size, "shift": border == "shift"}


def neighborhood_upsample(
    q: Float[Array, "*b Y X h d"],
    k: Float[Array, "*b y x h d"],
    v: Float[Array, "*b y x h e"],
    *,
    kernel_size: int,
    border: Border = "shift",
    implementation: Implementation = None,
) -> Float[Array, "*b Y X h e"]:
    """Each fine pixel attends to the coarse ones around it, with scores scaled by `d ** -0.5`.

    The ratio of the sizes need not be whole. Equal sizes give plain neighbourhood attention.

    Args:
      kernel_size: The window's side in coarse pixels: odd, and at most 15.
      border: "shift" slides a window inward, as NATTEN does. With "zero", a tap off the map has a
        score and a value of 0, and still counts in the softmax.
    """
    window = window_options("neighborhood_upsample", kernel_size, border)
    return _upsample(q, k, v, **window, implementation=implementation)


def neighborhood_sample(
    q: Float[Array, "*b Y X h d"],
    k: Float[Array, "*b y x h d"],
    v: Float[Array, "*b y x h e"],
    uv: Float[Array, "*b n 2"],
    *,
    kernel_size: int,
    border: Border = "shift",
    implementation: Implementation = None,
) -> Float[Array, "*b n h e"]:
    """Bilinear samples of what `neighborhood_upsample` gives, which is never made.

    Args:
      uv: (x, y), where [0, 1] spans the map's outer edges. Points beyond them are clamped. One with
        a NaN gives a row of NaN, and no gradient. Keep them f32, whatever the dtype of `q`.
      kernel_size, border: As in `neighborhood_upsample`.
    """
    window = window_options("neighborhood_sample", kernel_size, border)
    return _sample(q, k, v, uv, **window, implementation=implementation)
