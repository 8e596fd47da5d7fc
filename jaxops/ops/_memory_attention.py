"""Attention to a memory of maps, whose keys are a rotated projection of few channels."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.broadcast import broadcast_against, broadcast_to, widened
from jaxops._core.op import Decomposition, Op, Rule
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, as_array
from jaxops.ops import _int8
from jaxops.ops._attention import attention, scale_or_default
from jaxops.ops._dense import linear
from jaxops.ops._rope import rope
from jaxops.ops._samples import attention as samples


def axial_tables(row_angles: Array, column_angles: Array) -> list[Array]:
    """The cosines and sines with which `rope` turns a map's tokens, as `memory_attention` does."""

    def table(function: Callable[[Array], Array]) -> Array:
        across, down = (
            lax.collapse(broadcast_to(function(widened(angles))[..., None], (2,)), 1)
            for angles in (column_angles, row_angles)
        )
        down = down[:, None]
        halves = broadcast_against(across, down), broadcast_against(down, across)
        return lax.collapse(jnp.concatenate(halves, 2), 0, 2)

    return [table(jnp.cos), table(jnp.sin)]


def _through_keys(
    q: Array,
    source: Array,
    v: Array,
    weight: Array,
    bias: Array | None,
    row_angles: Array,
    column_angles: Array,
    key_valid: Array | None,
    maps: int,
    scale: float,
    int8: bool,
) -> Array:
    """Both the reference, where these ops are plain JAX, and the decomposition. It is exact."""
    if key_valid is not None:  # Or a NaN that is left out would reach the weight's gradient.
        keeps = key_valid[..., None]
        source = jnp.where(keeps, broadcast_against(source, keeps), 0).astype(source.dtype)
    cos, sin = axial_tables(row_angles, column_angles)
    k = rope(linear(source, weight, bias), cos, sin, rotated=maps * len(cos))
    q, k, v = (x[..., None, :] for x in (q, k, v))
    return attention(q, k, v, scale=scale, key_valid=key_valid).squeeze(-2)


def _check_sizes(sizes: Mapping[str, int], maps: int, int8: bool, **_: Any) -> dict[str, int]:
    _int8.check_terms(int8, sizes["m"])
    h, w, f = sizes["h"], sizes["w"], sizes["f"]
    if not (h and w and f):
        raise ValueError(f"the angles must not be empty, got shapes {(h, f)} and {(w, f)}.")
    if sizes["d"] != 4 * f:
        raise ValueError(
            f"`q` must have 4 channels for each of the {f} angles in a row, but has {sizes['d']}."
        )
    if maps * h * w > sizes["k"]:
        raise ValueError(
            f"{maps} `maps` of {h} by {w} are {maps * h * w} tokens, but `source` has {sizes['k']}."
        )
    return {}


def _saves_no_arithmetic(source: Any, weight: Any, row_angles: Any, **others: Any) -> bool:
    """Counts one query's multiply-adds for its scores, with and without the keys."""
    keys, (narrow, wide) = source.shape[-2], weight.shape[-2:]
    lines = row_angles.shape[-2] + others["column_angles"].shape[-2]
    return lines * narrow * wide // 2 + keys * narrow >= keys * wide


_memory_attention = define_op(
    Op(
        "memory_attention",
        Signature(
            {
                "q": "*b q d",
                "source": "*b k m",
                "v": "*b k dv",
                "weight": "m d",
                "bias": "d",
                "row_angles": "h f",
                "column_angles": "w f",
                "key_valid": "*b k",
            },
            "*b q dv",
            optional=("bias", "key_valid"),
            dtypes={"key_valid": ("bool",)},
            same_dtype=("q", "source", "v"),
            derive=_check_sizes,
        ),
        _through_keys,
        samples.MEMORY_ATTENTION,
        Decomposition(_through_keys),
        rules=[
            Rule(
                "cpu",
                "where there are so few keys that making them is less arithmetic",
                _saves_no_arithmetic,
                "parts",
            ),
            Rule("gpu", "always, since it has no kernel of its own there", choice="parts"),
        ],
    )
)


def memory_attention(
    q: Float[Array, "*b q d"],
    source: Float[Array, "*b k m"],
    v: Float[Array, "*b k dv"],
    weight: Float[Array, "m d"],
    bias: Float[Array, "d"] | None = None,
    *,
    row_angles: Float[Array, "h d/4"],
    column_angles: Float[Array, "w d/4"],
    maps: int,
    key_valid: Bool[Array, "*b k"] | None = None,
    scale: float | None = None,
    int8: bool = False,
    implementation: Implementation = None,
) -> Float[Array, "*b q dv"]:
    """One head of attention to the keys `source @ weight + bias`, under an axial rotary embedding.

    This is how SAM 2 reads its memory. The CPU's kernel moves the rotation and the projection to
    the queries, which saves arithmetic where `m` is much smaller than `d`.

    Args:
      q: The queries, which are used as they are.
      source: `maps` maps of `h` by `w` tokens, row by row, and then tokens that are not rotated.
      row_angles: For each row, the angles of the second half of a key's channels. Neighbouring
        channels turn together, as in `rope`.
      column_angles: For each column, those of the first half.
      key_valid, scale: As in `attention`.
      int8: Lets the CPU's kernel take both products in 8 bits. Without that kernel, as on a GPU or
        under a derivative, it changes nothing.
    """
    name = "memory_attention"
    return _memory_attention(
        q,
        source,
        v,
        weight,
        bias,
        row_angles,
        column_angles,
        key_valid,
        maps=options.integer(name, "maps", maps, 0),
        scale=scale_or_default(name, scale, as_array(name, "q", q)),
        int8=options.flag(name, "int8", int8),
        implementation=implementation,
    )
