"""Neighbourhood attention within one map of up to three axes, as NATTEN defines it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, as_array
from jaxops.ops import _sampler
from jaxops.ops._attention import scale_or_default
from jaxops.ops._products import wide_einsum
from jaxops.ops._samples import neighborhood as samples

_OP = "neighborhood_attention"
_LARGEST_WINDOW, _FEWEST_QUERIES = 2**24, 1024
Sides: TypeAlias = tuple[int, ...]


def _windows(size: int, taps: int, dilation: int, stride: int, is_causal: int) -> np.ndarray:
    """For each query along an axis, the offsets of its keys, in steps of the dilation."""
    index, phase = np.divmod(np.arange(size), dilation)
    length = -((phase - size) // dilation)
    leader = np.minimum(
        index - index % stride + (stride - 1 if is_causal else stride // 2), length - 1
    )
    start = (leader - (taps - 1 if is_causal else taps // 2)).clip(0, length - taps)
    return ((start - index)[:, None] + np.arange(taps)).astype("i4")


def _reference(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    kernel_size: Sides,
    dilation: Sides,
    stride: Sides,
    is_causal: Sides,
    scale: float,
    factor_dtype: Any,
) -> Array:
    sizes, (heads, width) = q.shape[:-2], v.shape[-2:]
    tables = list(map(_windows, sizes, kernel_size, dilation, stride, is_causal))
    q, k, v = (lax.collapse(x, 0, len(sizes)) for x in (q, k, v))

    def attend(tokens: Array) -> Array:
        keys = entries = jnp.zeros((len(tokens), 1), "i4")
        counts = jnp.ones_like(keys, bool)
        for axis, table in enumerate(tables):
            at = tokens // math.prod(sizes[axis + 1 :]) % sizes[axis]
            offsets, taps = jnp.asarray(table)[at][:, None], kernel_size[axis]
            keys = keys[..., None] * sizes[axis] + at[:, None, None] + dilation[axis] * offsets
            entries = entries[..., None] * (2 * taps - 1) + offsets + taps - 1
            counts = counts[..., None] & (offsets <= (0 if is_causal[axis] else taps))
            keys, entries, counts = (lax.collapse(x, 1) for x in (keys, entries, counts))
        scores = wide_einsum("nhd,nthd->hnt", q[tokens], k[keys], factor_dtype) * scale
        if bias is not None:
            scores += lax.collapse(bias, 1)[:, entries]
        scores = jnp.where(counts[None], scores, -jnp.inf)
        peak = lax.stop_gradient(scores).max(-1, keepdims=True)
        weights = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))
        total = weights.sum(-1).T[..., None]
        values = jnp.where(counts[..., None, None], v[keys], 0)
        return wide_einsum("hnt,nthe->nhe", weights, values, factor_dtype) / jnp.where(
            total == 0, 1, total
        )

    # Each step gathers about as many keys as the map has.
    count = len(q)
    steps = max(min(count // _FEWEST_QUERIES, math.prod(kernel_size)), 1)
    tokens = np.arange(count + -count % steps, dtype="i4").clip(0, count - 1).reshape(steps, -1)
    out = (
        attend(jnp.asarray(tokens[0]))[None]
        if steps == 1
        else lax.map(jax.checkpoint(attend), tokens)
    )
    return lax.collapse(out, 0, 2)[:count].reshape(*sizes, heads, width)


def _check_sizes(
    sizes: Mapping[str, int], kernel_size: Sides, dilation: Sides, **_: Any
) -> dict[str, int]:
    axes = range(len(kernel_size))
    sides, wanted = tuple(sizes[f"s{i}"] for i in axes), tuple(2 * n - 1 for n in kernel_size)
    _sampler.check_map("q", sides)
    if any(kernel_size[i] * dilation[i] > sides[i] for i in axes):
        raise ValueError(
            f"`kernel_size` {kernel_size} times `dilation` {dilation} must fit the map of `q`, "
            f"which is {sides}."
        )
    if (given := tuple(sizes.get(f"r{i}", wanted[i]) for i in axes)) != wanted:
        raise ValueError(f"`bias` must have {wanted} entries for each head, got {given}.")
    return {}


_neighborhood_attention = define_op(
    Op(
        _OP,
        Signature(
            {"q": "*b *s h d", "k": "*b *s h d", "v": "*b *s h e", "bias": "h *r"},
            "*b *s h e",
            optional=("bias",),
            same_dtype=("q", "k", "v"),
            ranks=lambda kernel_size, **_: dict.fromkeys("sr", len(kernel_size)),
            derive=_check_sizes,
        ),
        _reference,
        samples.ATTENTION,
        gpu_gain="since it gathers no keys or values, and its gradient is deterministic",
        multiplies=True,
    )
)


def window_options(
    op: str, kernel_size: Any, dilation: Any, stride: Any, is_causal: Any
) -> dict[str, Sides]:
    """Each option, checked, and with a value for each axis."""
    if not isinstance(kernel_size, tuple | list) or not 1 <= len(kernel_size) <= 3:
        raise TypeError(
            f"{op}: `kernel_size` must be a tuple with a side for each of 1 to 3 axes, such as "
            f"(7, 7); got {kernel_size!r}."
        )
    rank, given = (
        len(kernel_size),
        {"kernel_size": kernel_size, "dilation": dilation, "stride": stride},
    )
    flags = is_causal if isinstance(is_causal, tuple | list) else [is_causal] * rank
    checked = {
        name: options.per_axis(op, name, value, rank, 1, _sampler.LONGEST_SIDE)
        for name, value in given.items()
    }
    numbers = [int(options.flag(op, "is_causal", flag)) for flag in flags]
    checked["is_causal"] = options.per_axis(op, "is_causal", numbers, rank, 0, 1)
    if any(step > side for step, side in zip(checked["stride"], kernel_size, strict=True)):
        raise ValueError(f"{op}: `stride` {stride} must not exceed `kernel_size` {kernel_size}.")
    if math.prod(kernel_size) > _LARGEST_WINDOW:
        raise ValueError(f"{op}: `kernel_size` may have 2^24 taps in all, got {kernel_size}.")
    return checked


def neighborhood_attention(
    q: Float[Array, "... h d"],
    k: Float[Array, "... h d"],
    v: Float[Array, "... h dv"],
    *,
    kernel_size: Sequence[int],
    dilation: int | Sequence[int] = 1,
    stride: int | Sequence[int] = 1,
    is_causal: bool | Sequence[bool] = False,
    scale: float | None = None,
    bias: Float[Array, "h ..."] | None = None,
    implementation: Implementation = None,
) -> Float[Array, "... h dv"]:
    """Each token of a map `[*b, *s, h, d]` attends to a window around it, as in NATTEN.

    A window slides inward at the map's edge. The options after `kernel_size` are one value, or one
    for each axis.

    Args:
      kernel_size: The window's side along each of the 1 to 3 axes `*s`. It may be even.
      dilation: How far apart a window's tokens lie.
      stride: How many neighbouring queries share one window. The map keeps its size.
      is_causal: Whether a window ends at its query.
      scale: `1 / sqrt(d)` unless given.
      bias: `[h, 2 * side - 1 for each axis]`. It is added to the scores, and read at
        `(key - query) / dilation + side - 1`.
    """
    return _neighborhood_attention(
        q,
        k,
        v,
        bias,
        **window_options(_OP, kernel_size, dilation, stride, is_causal),
        scale=scale_or_default(_OP, scale, as_array(_OP, "q", q)),
        implementation=implementation,
    )
