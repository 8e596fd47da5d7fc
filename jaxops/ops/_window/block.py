"""`window_block`, and the packing of its weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxops._core import options
from jaxops._core.op import Decomposition, Rule
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import align, gathered
from jaxops._core.signature import FLOAT_NAMES, FP8, as_array, as_typed
from jaxops.ops._fp8 import WITH_FP8
from jaxops.ops._int8 import Int8Weight, as_floats
from jaxops.ops._samples import window as samples
from jaxops.ops._window import parts
from jaxops.ops._window.declare import check, declare, pack
from jaxops.ops._window.layout import (
    FP8_KIND,
    HIERA,
    KINDS,
    L2,
    LARGEST_WINDOW,
    SWIN,
    WIDEST,
    Layout,
)
from jaxops.ops._window.reference import Stages

Kind: TypeAlias = Literal["swin", "hiera", "l2", "fp8"]
Offset: TypeAlias = int | tuple[Any, Any] | Int[Array, "*#b 2"]

Pair: TypeAlias = Iterable[Array | None]  # A tuple of two, or an `nn.Linear`.

_OP = "window_block"
_MOST_CPU_WEIGHTS = 2**22  # The two tie at 512 channels, and smaller ops win at 768.
# That of "l2" only keeps a token of zeros from becoming NaN.
_EPS = {SWIN: 1e-5, HIERA: 1e-6, L2: 1e-12, FP8_KIND: 2.0**-13}
_PARTS = {SWIN: (3,), HIERA: (3,), L2: (3, 1), FP8_KIND: (2,)}
_ONLY_FOR = {"shortcut": (HIERA,), "table": (SWIN, L2, FP8_KIND)} | dict.fromkeys(
    ("embed", "expand", "merge"), (L2, FP8_KIND)
)
_AXES = {
    "norm1": ("c", "c"),
    "qkv": ("c qkv", "qkv"),
    "projection": ("inner o", "o"),
    "norm2": ("o", "o"),
    "up": ("o hidden", "hidden"),
    "down": ("hidden o", "o"),
    "shortcut": ("c o", "o"),
    "embed1": ("features e", "e"),
    "embed2": ("e c", "c"),
    "expand": ("low 4c", "4c"),
    "merge": ("4o merged", "merged"),
}


def _outgrows_the_cache(kind: int, matrices: Any, **_: Any) -> bool:
    """The kernel reads all its weights again for every few tokens."""
    return kind in (SWIN, HIERA) and matrices.shape[-2] * matrices.shape[-1] > _MOST_CPU_WEIGHTS


def _is_better_in_layers(kind: int, channels: int, dtype: Any, **o: Any) -> bool:
    is_wide = channels > (64 if dtype == "float32" else 96)
    return kind in (SWIN, HIERA) and (o["is_differentiated"] or o["pools"] or is_wide)


def _is_better_plain(kind: int, channels: int, dtype: Any, **o: Any) -> bool:
    return o["is_differentiated"] or (kind == L2 and channels > (64 if dtype == "float32" else 128))


_window_block: Callable[..., Any] = declare(
    _OP,
    {
        "x": "*b h w c",
        "coarse": "*b y x low",
        "offset": "*#b 2",
        "branch_scales": "*#b 2",
        "table": "heads t t",
    },
    ("out", "merged"),
    samples.WINDOW_BLOCK,
    optional=("coarse", "offset", "branch_scales", "table"),
    decomposition=Decomposition(
        lambda **arguments: parts.in_parts(_window_block, **arguments),
        parts.applies,
        is_per_item=True,
    ),
    rules=[
        Rule(
            "cpu",
            'for a "swin" or "hiera" block of more than 2^22 weights, which outgrow the cache',
            _outgrows_the_cache,
            "parts",
        ),
        Rule(
            "gpu",
            'for a "swin" or "hiera" block under a gradient, for which there is no backward '
            "kernel; one that pools, where the kernel works out each cell four times; or one of "
            "over 96 channels (64 in f32), where it reads too many weights for each window",
            _is_better_in_layers,
            "parts",
        ),
        Rule(
            "gpu",
            'for an "l2" or "fp8" block under a gradient, or an "l2" one of over 128 channels (64 '
            "in f32), for the same reasons",
            _is_better_plain,
        ),
    ],
    gpu_gain="since it reads the map once and writes it once",
)


@pytree
class WindowWeights:
    """What `pack_window_weights` makes. The leaves' layout may change between releases."""

    _matrices: Array | None
    _vectors: Array
    _table: Array | None
    _layout: Layout = static()
    _rounded: dict[str, Int8Weight] | None = None  # If given, these take the matrices' place.


def kind_code(op: str, kind: Any) -> int:
    return options.choice(op, "kind", kind, KINDS)


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(f"{_OP}: {problem}.")


def _layout(kind: int, window: int, heads: int, pairs: dict, table: Any, eps: float) -> Layout:
    arrays: dict[str, tuple[Any, str]] = {}
    for name, pair in pairs.items():
        first = f"{name}_{'scale' if name.startswith('norm') else 'weight'}"
        as_array(_OP, first, pair[0])
        arrays |= {first: (pair[0], _AXES[name][0]), f"{name}_bias": (pair[1], _AXES[name][1])}
    sizes = check(_OP, **arrays, table=(table, f"{heads} {window**2} {window**2}"))
    c, o, inner = sizes["c"], sizes["o"], sizes["inner"]
    count, rest = divmod(sizes["qkv"], inner)
    _require(
        count in _PARTS[kind] and not rest,
        f"`qkv` has {sizes['qkv']} outputs, but must have {' or '.join(map(str, _PARTS[kind]))} "
        f"times the {inner} inputs of `projection`",
    )
    _require(inner % heads == 0, f"`heads` must divide the {inner} inputs of `projection`")
    _require(count > 1 or table is not None, "static attention needs a `table`")
    _require(c == o or "shortcut" in pairs, f"`projection` must have {c} outputs, not {o}")
    if "embed1" in pairs and "embed2" not in pairs:
        _require(sizes["e"] == c, f"`embed` must have {c} outputs, not {sizes['e']}")
    for name, side, axis in (("expand", "outputs", "4c"), ("merge", "inputs", "4o")):
        got = sizes.get(axis, 4 * c)
        _require(got == 4 * c, f"`{name}` must have {4 * c} {side}, not {got}")
    layout = Layout(
        kind,
        window,
        c,
        o,
        embedded=sizes["e"] if "embed2" in pairs else 0,
        heads=heads,
        head_width=inner // heads,
        parts=count,
        pools="shortcut" in pairs,
        eps=eps,
        **{name: sizes.get(name, 0) for name in ("features", "low", "hidden", "merged")},
    )
    _require(window % layout.cell == 0, f"`window` must be even to pool, expand or merge: {window}")
    _require(not (layout.features and layout.low), "`embed` and `expand` exclude each other")
    return layout


def pack_window_weights(
    *,
    kind: Kind,
    window: int,
    heads: int,
    norm1: Pair,
    qkv: Pair,
    projection: Pair,
    norm2: Pair,
    up: Pair,
    down: Pair,
    table: Float[Array, "heads t t"] | None = None,
    shortcut: Pair | None = None,
    embed: Sequence[Pair] = (),
    expand: Pair | None = None,
    merge: Pair | None = None,
    eps: float | None = None,
    dtype: DTypeLike | None = None,
) -> WindowWeights:
    """Checks a layer's weights, and lays them out for `window_block`.

    It is plain JAX, so gradients pass through it. To train, call it in the step; otherwise, once.
    A norm is (scale, bias) and a layer is (weight, bias), where any bias may be `None`.

    Args:
      kind: Chooses the border, norms, weighting and activation. "fp8" rounds matrices to FP8, and
        all else to f16.
      window: Its side, up to 64.
      qkv: `[c, 3 * heads * d]`: all queries, then keys, then values. "fp8" has no keys, as it uses
        the queries. "l2" may have values alone, for static attention.
      projection: `[heads * d, c]`.
      up: The MLP's first layer.
      down: Its second.
      table: Added to the scores, by head, query and key. In static attention it is the weights.
      shortcut: For "hiera", `[c, c_out]`. The block then pools 2x2 cells, and widens to `c_out`.
      embed: For "l2" and "fp8", one or two layers before the block. A ReLU follows the first.
      expand: For those, `[c_coarse, 4 * c]`. It makes a decoder layer.
      merge: For those, `[4 * c, c_coarse]`. It makes an encoder layer.
      eps: Of the norms. 1e-5, 1e-6, 1e-12 and 2^-13 for the four kinds, unless given.
      dtype: Of the packed matrices; their own unless given. A GPU multiplies in the map's dtype,
        or in FP8 for "fp8", and casts other matrices on each call.
    """
    code = kind_code(_OP, kind)
    window = options.integer(_OP, "window", window, 1, LARGEST_WINDOW)
    heads = options.integer(_OP, "heads", heads, 1, WIDEST)
    eps = _EPS[code] if eps is None else options.real(_OP, "eps", eps, 0)
    _require(len(embed) <= 2, f"`embed` must be one or two layers, got {len(embed)}")
    extras = {"shortcut": shortcut, "expand": expand, "merge": merge}
    for name, value in (extras | {"table": table, "embed": embed or None}).items():
        _require(value is None or code in _ONLY_FOR[name], f'kind "{kind}" takes no `{name}`')
    given = {"norm1": norm1, "qkv": qkv, "projection": projection, "norm2": norm2, "up": up}
    given |= {"down": down} | {name: pair for name, pair in extras.items() if pair is not None}
    given |= {f"embed{i}": pair for i, pair in enumerate(embed, 1)}
    pairs = {name: options.two(_OP, name, pair) for name, pair in given.items()}
    if dtype is not None:
        dtype = jnp.dtype(dtype)
        allowed = WITH_FP8 if code == FP8_KIND else WITH_FP8[:-1]
        _require(dtype.name in allowed, f"`dtype` must be one of {allowed}, got {dtype}")
    rounded = {name: w for name, (w, _) in pairs.items() if isinstance(w, Int8Weight)}
    pairs = {name: (as_floats(weight), bias) for name, (weight, bias) in pairs.items()}
    layout = _layout(code, window, heads, pairs, table, eps)
    matrices, vectors, table = pack(layout, dtype, pairs, table)
    if rounded.keys() == layout.layers().keys() and code in (SWIN, HIERA):
        return WindowWeights(None, vectors, table, layout, rounded)
    return WindowWeights(matrices, vectors, table, layout)


def _split_offset(offset: Any, window: int) -> tuple[Array | None, tuple[int, ...]]:
    """An offset that is an array, or else one that is static."""
    if isinstance(offset, tuple | list) and any(isinstance(i, Array) for i in offset):
        offset = jnp.stack(jnp.broadcast_arrays(*options.two(_OP, "offset", offset)), -1)
    if not isinstance(offset, Array | np.ndarray):
        return None, tuple(i % window for i in options.pair(_OP, "offset", offset, -(2**31)))
    if not jnp.issubdtype(offset.dtype, jnp.integer):
        raise TypeError(f"{_OP}: `offset` must be integers, got {offset.dtype}.")
    if offset.dtype != jnp.int32:
        offset = (offset % window).astype(jnp.int32)
    return jnp.broadcast_to(offset, 2) if offset.ndim == 0 else offset, (0, 0)


@partial(jax.jit, static_argnames="shift", inline=True)
def _in_int8(weights: WindowWeights, shift: tuple, x: Array, offset: Any, scales: Any) -> Array:
    batch, weights = x.shape[:-3], gathered(weights)

    def one_map(x: Array, given: dict[str, Array]) -> Array:
        packed = {
            "matrices": weights._matrices,
            "rounded": weights._rounded,
            "vectors": weights._vectors,
        }
        form = {"shift": shift, "round_output": True, "factor_dtype": x.dtype}
        stages = Stages(
            x, table=weights._table, **packed, **given, **form, **asdict(weights._layout)
        )
        return parts.by_layers(stages, int8=True)[0]

    given = {"offset": offset, "branch_scales": scales}
    given = jax.tree.map(lambda pair: jnp.broadcast_to(pair, (*batch, 2)), given)
    function = one_map
    for _ in batch:
        function = jax.vmap(function)
    leaves, structure = jax.tree.flatten((x, given))
    return function(*jax.tree.unflatten(structure, align(leaves, len(batch))))


def window_block(
    x: Float[Array, "*b h w c"],
    weights: WindowWeights,
    *,
    offset: Offset = (0, 0),
    coarse: Float[Array, "*b h/2 w/2 low"] | None = None,
    branch_scales: Float[Array, "*#b 2"] | None = None,
    round_output: bool = True,
    int8: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Runs a whole window-transformer layer in one kernel.

    Args:
      x: The map. For a decoder layer it is the skip. With "fp8" weights it may be FP8.
      offset: (x, y), static or traced, and taken modulo the window. The first window starts this
        far before the map's edge. For "swin" it is Swin's shift, and a window starts this far after
        it. A layer that pools, expands or merges counts it in 2x2 cells.
      coarse: The map that a decoder layer expands.
      branch_scales: Multiply the attention and the MLP branch, as stochastic depth does.
      round_output: False keeps an "fp8" layer's output in f16, for a model's head.
      int8: Runs a "swin" or "hiera" layer as `attention` between the 8-bit `linear` and `mlp`.

    Returns:
      The new map, in the dtype of `x`. An encoder layer returns that and the merged map.
    """
    if not isinstance(weights, WindowWeights):
        raise TypeError(
            f"{_OP}: `weights` must come from `pack_window_weights`, got {type(weights).__name__}."
        )
    layout = weights._layout
    _require((coarse is None) == (not layout.low), "`coarse` goes with weights that have `expand`")
    check(
        _OP,
        x=(as_array(_OP, "x", x), f"*b h w {layout.features or layout.channels}"),
        coarse=(coarse, f"*b y x {layout.low}"),
    )
    if x.dtype == FP8 and layout.kind != FP8_KIND:
        raise TypeError(f'{_OP}: `x` may be FP8 only for kind "fp8", not "{KINDS[layout.kind]}".')
    if branch_scales is not None:  # Their gradient is a sum over the map, and so f32.
        branch_scales = as_typed(_OP, "branch_scales", branch_scales, FLOAT_NAMES)
        if branch_scales.dtype.itemsize < 4:
            branch_scales = branch_scales.astype("f4")
    traced, shift = _split_offset(offset, layout.window)
    if options.flag(_OP, "int8", int8):
        _require(layout.kind in (SWIN, HIERA), '`int8` is for the kinds "swin" and "hiera"')
        if x.size:
            with scope(implementation):
                return _in_int8(weights, shift, x, traced, branch_scales)
    if weights._matrices is None:
        _require(int8, "weights from `nn.pack_int8` need `int8=True`")
        size = (side // (1 + layout.pools) for side in x.shape[-3:-1])
        return jnp.zeros((*x.shape[:-3], *size, layout.outputs), x.dtype)
    return _window_block(
        x,
        coarse,
        traced,
        branch_scales,
        weights._table,
        weights._matrices,
        weights._vectors,
        shift=shift,
        round_output=options.flag(_OP, "round_output", round_output),
        implementation=implementation,
        **asdict(layout),
    )
