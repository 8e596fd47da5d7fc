"""Plain-JAX pieces that several references share."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.broadcast import broadcast_against

Activation: TypeAlias = Literal["gelu", "gelu_tanh", "relu", "silu"] | None

# In the order of `Activation` in ffi/common/tensor.h.
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    None: lambda x: x,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def activation_code(op: str, activation: Any, name: str = "activation") -> int:
    names = list(ACTIVATIONS)
    if not isinstance(activation, str | None) or activation not in names:
        raise ValueError(f"{op}: `{name}` must be one of {names}, got {activation!r}.")
    return names.index(activation)


def activate(x: Array, code: int) -> Array:
    return list(ACTIVATIONS.values())[code](x)


def plus(x: Array, term: Array | None) -> Array:
    return x if term is None else x + jnp.expand_dims(term, range(x.ndim - term.ndim))


def reshape_items(x: Array, rank: int, shape: tuple[int, ...]) -> Array:
    """Gives the axes after the first `rank` a new shape."""
    return x.reshape(*x.shape[:rank], *shape)


def normalize(x: Array, scale: Array | None, bias: Array | None, eps: float) -> Array:
    """Layer norm of a vector, or nothing if `scale` is `None`."""
    if scale is None:
        return x
    # The second subtraction removes the first mean's rounding error, which may dwarf the deviation.
    # Rounding that mean keeps XLA from fusing its division into some of the uses of `x` only.
    x = x - lax.reduce_precision(lax.stop_gradient(x.mean()), jnp.finfo(x.dtype).nexp, 22)
    x = x - x.mean()
    return plus(x * lax.rsqrt(jnp.square(x).mean() + eps) * scale, bias)


def pool_cells(x: Array, axis: int = 0) -> Array:
    """Maxima over the 2x2 cells of two axes, from `axis` on."""
    h, w, *rest = x.shape[axis:]
    return reshape_items(x, axis, (h // 2, 2, w // 2, 2, *rest)).max((axis + 1, axis + 3))


def partition(x: Array, rows: int, columns: int, fill: Array | None = None, axis: int = 0) -> Array:
    """[h, w, ...] to [windows, rows, columns, ...], with `fill` or zeros beyond the map."""
    h, w, *rest = x.shape[axis:]
    down, across = -(-h // rows), -(-w // columns)
    margins = [(0, down * rows - h), (0, across * columns - w)]
    x = jnp.pad(x, [(0, 0)] * axis + margins + [(0, 0)] * len(rest))
    if fill is not None and x.shape[axis : axis + 2] != (h, w):
        inside = jnp.pad(jnp.ones((h, w), bool), margins)
        inside = jnp.expand_dims(inside, (*range(axis), *range(axis + 2, x.ndim)))
        x = jnp.where(inside, x, broadcast_against(fill, x).astype(x.dtype))
    x = reshape_items(x, axis, (down, rows, across, columns, *rest)).swapaxes(axis + 1, axis + 2)
    return reshape_items(x, axis, (down * across, rows, columns, *rest))


def unpartition(windows: Array, h: int, w: int, axis: int = 0) -> Array:
    """The inverse of `partition`."""
    _, rows, columns, *rest = windows.shape[axis:]
    down, across = -(-h // rows), -(-w // columns)
    x = reshape_items(windows, axis, (down, across, rows, columns, *rest))
    x = reshape_items(x.swapaxes(axis + 1, axis + 2), axis, (down * rows, across * columns, *rest))
    return lax.slice_in_dim(lax.slice_in_dim(x, 0, h, axis=axis), 0, w, axis=axis + 1)


def map_sizes(sizes: Mapping[str, int], planar: bool) -> tuple[int, ...]:
    """The height, width and channels of a map whose axes a signature calls `h w c`."""
    return tuple(sizes[axis] for axis in ("wch" if planar else "hwc"))


def halved(name: str, h: int, w: int) -> dict[str, int]:
    """The axes `y` and `x` of a map at half the resolution."""
    if h % 2 or w % 2:
        raise ValueError(f"the height and width of `{name}` must be even, got {(h, w)}.")
    return {"y": h // 2, "x": w // 2}
