"""What both networks do: check their inputs, choose proposals, and encode boxes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops import nn, ops
from jaxops._core.broadcast import widened
from jaxops._core.sharding.placement import align
from jaxops._core.signature import as_array
from jaxops.nn._positions import paired_rates

# The bias of a class that is there once in a hundred, with which a focal loss starts well.
RARE = -float(np.log(99))


def check_pixels(name: str, pixels: Any, multiple: int = 1) -> tuple[int, ...]:
    """Gives the shape without the channels."""
    shape = as_array(name, "pixels", pixels).shape
    if len(shape) < 3 or shape[-1] != 3 or any(n % multiple or not n for n in shape[-3:-1]):
        sides = f" with h and w multiples of {multiple}" if multiple > 1 else ""
        raise ValueError(f"{name}: `pixels` must be [*b, h, w, 3]{sides}, got {shape}.")
    return shape[:-1]


def check_integers(name: str, argument: str, value: Any, shape: tuple[int, ...]) -> Array:
    """For an array of numbers or a mask, which transformers' processors give as 0 and 1."""
    value = jnp.asarray(as_array(name, argument, value))
    if jnp.issubdtype(value.dtype, jnp.inexact):
        raise TypeError(f"{name}: `{argument}` must be integers or bool, got {value.dtype}.")
    if value.shape != shape:
        raise ValueError(f"{name}: `{argument}` must have shape {shape}, got {value.shape}.")
    return value


def for_each_item(function: Callable[..., Any], rank: int, *arrays: Array) -> Any:
    """Maps `function` over the first `rank` axes of the arrays."""
    for _ in range(rank):
        function = jax.vmap(function)
    return function(*align(arrays, rank))


def dot_products(x: Array, y: Array) -> Array:
    """Of each row of `[*b, m, c]` with each row of `[*b, n, c]`."""
    return for_each_item(ops.linear, x.ndim - 2, x, y.mT)


def take_rows(table: Array, indices: Array) -> Array:
    """From `[*#b, s, c]` and `[*b, q]` to `[*b, q, c]`, in f32."""
    sharding = jax.typeof(indices).sharding
    if table.ndim > 2 or sharding.mesh.empty:
        rows = jnp.expand_dims(widened(table), range(indices.ndim + 1 - table.ndim))
        return jnp.take_along_axis(rows, indices[..., None], -2)
    return widened(table).at[indices].get(mode="fill", out_sharding=sharding)


def level_masks(pixel_mask: Array | None, maps: Sequence[Array]) -> list[Array]:
    """The mask at each map's size, by PyTorch's nearest pixel."""
    if pixel_mask is None:
        return [jnp.ones_like(x[..., 0], bool) for x in maps]

    def nearest(source: int, target: int) -> np.ndarray:
        places = np.arange(target, dtype="f4") * (np.float32(source) / np.float32(target))
        return np.minimum(places.astype("i4"), source - 1)

    masks = []
    for x in maps:
        rows, columns = map(nearest, pixel_mask.shape[-2:], x.shape[-3:-1])
        sharding = jax.typeof(pixel_mask).sharding
        taken = pixel_mask.at[..., rows[:, None], columns[None]]
        masks.append(taken.get(out_sharding=None if sharding.mesh.empty else sharding))
    return masks


def anchors(masks: Sequence[Array]) -> tuple[Array, Array]:
    """A box around each pixel of each level, `[*b, s, 4]`, and whether it may be a proposal.

    Those within a hundredth of the picture's edge may not. Pixels lie exactly on that line at
    common sizes, so the test is made in integers.
    """
    boxes, usable = [], []
    for level, mask in enumerate(masks):
        y, x = np.indices(mask.shape[-2:], "i4")
        twice = jnp.expand_dims(2 * np.stack([x, y], -1) + 1, range(mask.ndim - 2))
        counts = jnp.stack([mask[..., 0, :].sum(-1, "i4"), mask[..., 0].sum(-1, "i4")], -1)
        counts, side = counts[..., None, None, :], 0.05 * 2**level
        centres = twice.astype("f4") / (2 * counts).astype("f4")
        boxes.append(jnp.concatenate([centres, jnp.full_like(centres, side)], -1))
        is_inside = (50 * twice > counts) & (50 * twice < 99 * counts)
        usable.append(mask & is_inside.all(-1) & (side < 0.99))
    return nn.flatten_pyramid(boxes)[0], nn.flatten_pyramid(usable)[0]


def select(name: str, scores: Array, count: int) -> Array:
    """The places of the `count` highest of `[*b, s]`, best first."""
    if scores.shape[-1] < count:
        raise ValueError(
            f"{name}: the picture is too small: its feature maps have {scores.shape[-1]} pixels, "
            f"and each of the {count} queries needs one."
        )
    return jnp.argsort(-lax.stop_gradient(scores), -1)[..., :count].astype("i4")


def sines(x: Array, width: int) -> Array:
    """Sines and cosines of `2 pi x` in turn, on a new last axis of `width`."""
    leading = (None,) * x.ndim
    periods, is_odd = (1 / paired_rates(width)).astype("f4"), np.arange(width) % 2 == 1
    angles = x[..., None] * (2 * np.pi) / periods[leading].astype(x.dtype)
    return jnp.where(is_odd[leading], jnp.cos(angles), jnp.sin(angles))


def query_positions(head: nn.Mlp, references: Array, dtype: Any) -> Array:
    """The position embedding of each of the boxes `[*b, q, levels, 4]` on the first level."""
    x, y, width, height = jnp.unstack(references[..., 0, :], axis=-1)
    encoded = sines(jnp.stack([y, x, width, height], -1), head.layers[-1].weight.shape[-1] // 2)
    return head(lax.collapse(encoded, -2).astype(dtype))


def position_head(key: Array, channels: int) -> nn.Mlp:
    return nn.Mlp.init(key, 2 * channels, channels, channels, activation="relu")


def box_head(key: Array, channels: int) -> nn.Mlp:
    """It gives the change to a box, and starts by giving none."""
    made = nn.Mlp.init(key, channels, (channels, channels), 4, activation="relu")
    return nn.Mlp((*made.layers[:-1], jax.tree.map(jnp.zeros_like, made.layers[-1])), "relu")
