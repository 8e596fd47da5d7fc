"""A window-transformer layer as a block."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.broadcast import widened
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation
from jaxops._core.sharding.placement import gathered
from jaxops._core.signature import as_array
from jaxops.nn._dense import Linear
from jaxops.ops._fp8 import round_to_f16
from jaxops.ops._window.block import Kind, Offset, kind_code
from jaxops.ops._window.layout import LARGEST_WINDOW

_NAME = "WindowBlock"
_HEAD_WIDTH = 32  # Of "l2" and "fp8".
_NORMS = ("norm1", "norm2")
_LAYERS = ("qkv", "projection", "up", "down", "shortcut", "expand", "merge")


class WindowNorm(NamedTuple):
    """The weights of a `WindowBlock`'s norm. The block's kind says which norm it is."""

    scale: Array
    bias: Array | None


jax.export.register_namedtuple_serialization(WindowNorm, serialized_name="jaxops.WindowNorm")


@pytree
class PackedWindowBlock:
    """What `WindowBlock.pack` makes. It is called as the block is."""

    weights: ops.WindowWeights
    shift: tuple[int, int] = static()
    drop_rate: float = static()
    int8: bool = static()

    def __call__(
        self,
        x: Float[Array, "*b h w c"],
        coarse: Float[Array, "*b h/2 w/2 low"] | None = None,
        *,
        offset: Offset | None = None,
        key: Array | None = None,
        round_output: bool = True,
        implementation: Implementation = None,
    ) -> Any:
        scales = None
        if key is not None and self.drop_rate:
            keep = 1 - self.drop_rate
            batch = as_array(_NAME, "x", x).shape[:-3]
            scales = jax.random.bernoulli(key, keep, (*batch, 2)).astype("f4") / keep
        return ops.window_block(
            x,
            self.weights,
            offset=self.shift if offset is None else offset,
            coarse=coarse,
            branch_scales=scales,
            round_output=round_output,
            int8=self.int8,
            implementation=implementation,
        )


def normal_layer(key: Array, inputs: int, outputs: int, dtype: Any, gain: float = 1.0) -> Linear:
    weight = jax.random.normal(key, (inputs, outputs), "f4") * (gain * inputs**-0.5)
    return Linear(weight.astype(dtype), jnp.zeros(outputs, dtype))


def layer_to_fp8(layer: Linear) -> Linear:
    return Linear(ops.to_fp8(layer.weight), _to_f16(layer.bias))


def _named(kind: Any, part: Any) -> Any:
    """A plain pair as a `kind`."""
    return kind(*part) if type(part) in (tuple, list) and len(part) == 2 else part


def _to_f16(tree: Any) -> Any:
    return jax.tree.map(lambda x: round_to_f16(jnp.asarray(x, "f4")).astype("f2"), tree)


@partial(jax.jit, static_argnums=1, inline=True)
def _relative_table(table: Array, window: int) -> Array:
    """Swin's table by head, query and key. A window smaller than the table's takes its middle."""
    side = round(len(table) ** 0.5)
    if side**2 != len(table) or side % 2 == 0 or side < 2 * window - 1 or table.ndim != 2:
        raise ValueError(
            f"{_NAME}: `table` must be [{(2 * window - 1) ** 2}, heads], got {table.shape}."
        )
    # Products with ones and zeros, since a gather's gradient is not deterministic on a GPU.
    steps = np.subtract.outer(np.arange(window), np.arange(window)) + side // 2
    pick = np.eye(side, dtype="f4")[steps]
    square = widened(gathered(table)).reshape(side, side, -1)
    full = jnp.einsum("acy,bdx,yxh->habcd", pick, pick, square, precision="highest")
    return full.reshape(-1, window**2, window**2)


@pytree
class WindowBlock:
    """Pre-norm attention within windows, and an MLP, as one kernel.

    The fields are the arguments of `ops.pack_window_weights`, except that a "swin" `table` is
    `[(2 * window - 1) ** 2, heads]`, by relative position. A pair that is given for a norm becomes
    a `WindowNorm`, and one for a layer a `Linear`. If `qkv` has `int8`, all the layers use it.
    """

    norm1: WindowNorm
    qkv: Linear
    table: Array | None
    projection: Linear
    norm2: WindowNorm
    up: Linear
    down: Linear
    kind: Kind = static()
    window: int = static()
    heads: int = static()
    shortcut: Linear | None = None
    embed: tuple[Linear, ...] = ()
    expand: Linear | None = None
    merge: Linear | None = None
    shift: tuple[int, int] = static(default=(0, 0))
    eps: float | None = static(default=None)
    drop_rate: float = static(default=0.0)

    def __post_init__(self) -> None:
        parts = {name: _named(WindowNorm, getattr(self, name)) for name in _NORMS}
        parts |= {name: _named(Linear, getattr(self, name)) for name in _LAYERS}
        if isinstance(self.embed, tuple | list):
            parts["embed"] = tuple(_named(Linear, layer) for layer in self.embed)
        for name, part in parts.items():
            object.__setattr__(self, name, part)

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        *,
        heads: int,
        window: int,
        kind: Kind = "swin",
        shift: int | Sequence[int] = (0, 0),
        dtype: DTypeLike = jnp.float32,
        mlp_ratio: float = 4,
        drop_rate: float = 0.0,
        eps: float | None = None,
        pool_to: int | None = None,
        static_attention: bool = False,
        embed_from: int | None = None,
        expand_from: int | None = None,
        merge_to: int | None = None,
    ) -> Self:
        """Makes a block with random weights.

        Args:
          heads: They share out the channels, but those of "l2" and "fp8" are each 32 wide.
          shift: The offset of a call that gives none; see `ops.window_block`.
          dtype: Of the weights. FP8 gives what `to_fp8` does.
          drop_rate: How often a call with a `key` drops each branch, for each item of the batch.
          pool_to: For "hiera": halves the map, and widens it to this many channels.
          static_attention: For "l2": the table is the weights, and there are no queries or keys.
          embed_from: For "l2" and "fp8": takes this many features, through an embedding.
          expand_from: For those: makes a decoder layer, for a coarse map of this many channels.
          merge_to: For those: makes an encoder layer, which also gives such a map.
        """
        kind_code(_NAME, kind)
        window = options.integer(_NAME, "window", window, 1, LARGEST_WINDOW)
        widths = {"pool_to": pool_to, "embed_from": embed_from}
        widths |= {"expand_from": expand_from, "merge_to": merge_to, "channels": channels}
        for name, width in widths.items():
            options.integer(_NAME, name, 1 if width is None and name != "channels" else width, 1)
        outputs, is_plain = pool_to or channels, kind in ("swin", "hiera")
        inner = options.integer(_NAME, "heads", heads, 1) * _HEAD_WIDTH
        if is_plain:
            inner = outputs
            options.divisor(_NAME, "heads", heads, outputs)
        if options.flag(_NAME, "static_attention", static_attention) and kind != "l2":
            raise ValueError(f'{_NAME}: `static_attention` is for kind "l2", not "{kind}".')
        drop_rate = options.rate(_NAME, "drop_rate", drop_rate)
        is_fp8 = jnp.dtype(dtype) == jnp.float8_e4m3fn
        if not jnp.issubdtype(dtype, jnp.floating) or (is_fp8 and kind != "fp8"):
            raise TypeError(f'{_NAME}: kind "{kind}" cannot have `dtype` {jnp.dtype(dtype)}.')
        dtype = jnp.float32 if is_fp8 else dtype
        hidden = max(int(outputs * options.real(_NAME, "mlp_ratio", mlp_ratio, 0)), 1)
        keys = iter(jax.random.split(key, 10))

        def layer(inputs: int | None, width: int | None, gain: float = 1.0) -> Any:
            return (
                normal_layer(next(keys), inputs, width, dtype, gain) if inputs and width else None
            )

        def norm(width: int, gain: float) -> WindowNorm:
            bias = jnp.zeros(width, dtype) if is_plain else None
            return WindowNorm(jnp.full(width, gain, dtype), bias)

        # An L2 norm divides by the root of a sum, not of a mean. Scores there have no scale.
        gain = 1.0 if is_plain else channels**0.5
        parts = 1 if static_attention else 2 if kind == "fp8" else 3
        qkv = layer(channels, parts * inner, 1.0 if is_plain else 0.5)
        table = None
        if kind == "swin":
            table = 0.02 * jax.random.normal(next(keys), ((2 * window - 1) ** 2, heads), "f4")
        elif not is_plain:
            table = _local_table(heads, window, static_attention)
        second = [layer(channels, channels)] if embed_from and kind == "fp8" else []
        block = cls(
            norm(channels, gain),
            qkv if is_plain else Linear(qkv.weight),
            None if table is None else table.astype(dtype),
            layer(inner, outputs, 0.5),
            norm(outputs, gain if kind == "fp8" else 1.0),
            layer(outputs, hidden),
            layer(hidden, outputs, 0.5),
            kind,
            window,
            int(heads),
            shortcut=layer(channels, pool_to),
            embed=(layer(embed_from, channels, 2**0.5), *second) if embed_from else (),
            expand=layer(expand_from, 4 * channels, 0.5),
            merge=layer(4 * channels, merge_to),
            shift=options.pair(_NAME, "shift", shift, 0),
            eps=eps,
            drop_rate=drop_rate,
        )
        jax.eval_shape(cls.pack, block)  # It refuses what the kind does not take.
        cell = 2 if pool_to or expand_from or merge_to else 1
        if max(block.shift) * cell >= window:
            unit = ", since this layer counts it in 2x2 cells" * (cell == 2)
            raise ValueError(f"{_NAME}: `shift` must be below {window // cell}{unit}; got {shift}.")
        return block.to_fp8() if is_fp8 else block

    def pack(self, dtype: DTypeLike | None = None) -> PackedWindowBlock:
        """The block with its weights laid out for the kernel, which a call otherwise does first.

        Args:
          dtype: Of the packed matrices. On a GPU, that of the maps spares a cast in each call.
        """
        table = self.table
        if self.kind == "swin" and table is not None:
            table = _relative_table(table, self.window)
        names = ("kind", "window", "heads", "embed", "eps", *_NORMS, *_LAYERS)
        arguments = {name: getattr(self, name) for name in names}
        weights = ops.pack_window_weights(**arguments, table=table, dtype=dtype)
        return PackedWindowBlock(weights, self.shift, self.drop_rate, self.qkv.int8)

    def to_fp8(self) -> Self:
        """An "fp8" block with matrices in FP8 and all else in f16. Its results do not change."""
        if self.kind != "fp8":
            raise ValueError(
                f'{_NAME}: only kind "fp8" has FP8 weights, and this is "{self.kind}".'
            )
        changes = {name: _to_f16(getattr(self, name)) for name in (*_NORMS, "table")}
        changes |= {
            name: layer_to_fp8(getattr(self, name)) for name in _LAYERS if getattr(self, name)
        }
        return replace(self, embed=tuple(map(layer_to_fp8, self.embed)), **changes)

    def __call__(
        self,
        x: Float[Array, "*b h w c"],
        coarse: Float[Array, "*b h/2 w/2 low"] | None = None,
        *,
        offset: Offset | None = None,
        key: Array | None = None,
        round_output: bool = True,
        implementation: Implementation = None,
    ) -> Any:
        """Runs the layer; see `ops.window_block`. An encoder layer returns two maps.

        Args:
          coarse: For a decoder layer, whose `x` is the skip.
          offset: Overrides `shift`, and may be traced.
          key: Turns stochastic depth on.
        """
        return self.pack()(
            x,
            coarse,
            offset=offset,
            key=key,
            round_output=round_output,
            implementation=implementation,
        )


def _local_table(heads: int, window: int, is_static: bool) -> Array:
    """Each head starts by favouring its neighbours, over twice the distance of the one before."""
    y, x = np.divmod(np.arange(window**2), window)
    distances = np.subtract.outer(y, y) ** 2 + np.subtract.outer(x, x) ** 2
    scores = np.maximum(-distances / (2 * 4.0 ** (np.arange(heads) % 4))[:, None, None], -8)
    return jax.nn.softmax(scores.astype("f4")) if is_static else jnp.asarray(scores, "f4")
