"""Ops that move or add the tokens of a map."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Op, Rule
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, as_array
from jaxops.ops._math import halved, partition, pool_cells, unpartition
from jaxops.ops._samples import layout as samples


def _window_count(h: int, w: int, side: int) -> int:
    return -(-h // side) * -(-w // side)


def _partition_sizes(sizes: Mapping[str, int], side: int) -> dict[str, int]:
    return {"n": _window_count(sizes["h"], sizes["w"], side), "s": side}


def _unpartition_sizes(sizes: Mapping[str, int], h: int, w: int) -> dict[str, int]:
    if sizes["s"] == 0:
        raise ValueError("the side of `windows` must be at least 1, got 0.")
    if (count := _window_count(h, w, sizes["s"])) != sizes["n"]:
        raise ValueError(
            f"`size` {(h, w)} takes {count} windows of side {sizes['s']}, "
            f"but `windows` has {sizes['n']}."
        )
    return {"h": h, "w": w}


def _max_pool2_sizes(sizes: Mapping[str, int], start: int, stop: int) -> dict[str, int]:
    if not start <= stop <= sizes["c"]:
        raise ValueError(
            f"`channels` must be a range within the {sizes['c']} of `x`, got {(start, stop)}."
        )
    return {**halved("x", sizes["h"], sizes["w"]), "o": stop - start}


def _upsample_add_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    half = halved("lateral", sizes["h"], sizes["w"])
    if (sizes["y"], sizes["x"]) != (half["y"], half["x"]):
        raise ValueError(
            f"`coarse` must be half the size of `lateral`, {(half['y'], half['x'])}, "
            f"got {(sizes['y'], sizes['x'])}."
        )
    return half


def _upsample_add_reference(lateral: Array, coarse: Array) -> Array:
    y, x, c = coarse.shape
    return (lateral.reshape(y, 2, x, 2, c) + coarse[:, None, :, None]).reshape(lateral.shape)


# These run at the speed of a copy either way.
_FUSIBLE = [Rule("cpu", "always, since XLA can fuse it into its neighbours")]

_add = define_op(
    Op(
        "add",
        Signature({"a": "*b c", "b": "*b c"}, "*b c", same_dtype=("a", "b")),
        lambda a, b: a + b,
        samples.ADD,
        rules=_FUSIBLE,
    )
)

_window_partition = define_op(
    Op(
        "window_partition",
        Signature({"x": "*b h w c"}, "*b n s s c", derive=_partition_sizes),
        lambda x, side: partition(x, side, side),
        samples.WINDOW_PARTITION,
        rules=_FUSIBLE,
    )
)

_window_unpartition = define_op(
    Op(
        "window_unpartition",
        Signature({"windows": "*b n s s c"}, "*b h w c", derive=_unpartition_sizes),
        unpartition,
        samples.WINDOW_UNPARTITION,
        rules=_FUSIBLE,
    )
)

_max_pool2 = define_op(
    Op(
        "max_pool2",
        Signature({"x": "*b h w c"}, "*b y x o", derive=_max_pool2_sizes),
        lambda x, start, stop: pool_cells(x[..., start:stop]),
        samples.MAX_POOL2,
    )
)

_upsample_add = define_op(
    Op(
        "upsample_add",
        Signature(
            {"lateral": "*b h w c", "coarse": "*b y x c"},
            "*b h w c",
            same_dtype=("lateral", "coarse"),
            derive=_upsample_add_sizes,
        ),
        _upsample_add_reference,
        samples.UPSAMPLE_ADD,
        rules=_FUSIBLE,
    )
)


def add(
    a: Float[Array, "*b"], b: Float[Array, "*b"], *, implementation: Implementation = None
) -> Float[Array, "*b"]:
    """Adds two arrays of one shape and dtype. It does not broadcast."""
    a, b = as_array("add", "a", a), as_array("add", "b", b)
    if a.shape != b.shape:
        raise ValueError(f"add: `b` must have the shape of `a`, {a.shape}, got {b.shape}.")
    if a.ndim < 2:  # A vector's only axis is its batch, and may be sharded.
        return _add(a[..., None], b[..., None], implementation=implementation)[..., 0]
    return _add(a, b, implementation=implementation)


def window_partition(
    x: Float[Array, "*b h w c"], window: int, *, implementation: Implementation = None
) -> Float[Array, "*b n window window c"]:
    """Cuts a map into square windows, in row order, with zeros below it and to its right."""
    side = options.integer("window_partition", "window", window, 1)
    return _window_partition(x, side=side, implementation=implementation)


def window_unpartition(
    windows: Float[Array, "*b n window window c"],
    size: tuple[int, int],
    *,
    implementation: Implementation = None,
) -> Float[Array, "*b h w c"]:
    """The inverse of `window_partition`, for a map whose (height, width) is `size`."""
    h, w = options.pair("window_unpartition", "size", size, 0)
    return _window_unpartition(windows, h=h, w=w, implementation=implementation)


def max_pool2(
    x: Float[Array, "*b h w c"],
    *,
    channels: tuple[int, int] | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*b h/2 w/2 o"]:
    """Takes the maximum of each 2x2 cell of a map whose height and width are even.

    Args:
      channels: The (start, stop) of the channels to pool, all unless given. `(0, c // 3)` pools
        the queries of a packed qkv map without copying them out.
    """
    if channels is None:
        channels = (0, (0, *jnp.shape(as_array("max_pool2", "x", x)))[-1])
    bounds = options.two("max_pool2", "channels", channels)
    start, stop = options.pair("max_pool2", "channels", bounds, 0)
    return _max_pool2(x, start=start, stop=stop, implementation=implementation)


def upsample_add(
    lateral: Float[Array, "*b h w c"],
    coarse: Float[Array, "*b h/2 w/2 c"],
    *,
    implementation: Implementation = None,
) -> Float[Array, "*b h w c"]:
    """Computes `lateral[y, x] + coarse[y // 2, x // 2]`, a feature pyramid's top-down step."""
    return _upsample_add(lateral, coarse, implementation=implementation)
