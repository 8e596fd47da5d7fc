"""U-Nets of "l2" or "fp8" window layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxops import ops
from jaxops._core import options
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.signature import as_array
from jaxops.nn import Linear, PackedWindowBlock, WindowBlock
from jaxops.nn._dropout import split_key
from jaxops.nn._window import layer_to_fp8, normal_layer

Layer: TypeAlias = WindowBlock | PackedWindowBlock

_NAME = "WindowUNet"
_WINDOWS = {"l2": 8, "fp8": 4}
# The offset of the deepest "l2" level on each frame. One level up it is (2 * offset + 4) mod 8.
_L2_CYCLE = ((0, 2), (5, 6), (4, 0), (1, 4), (7, 5), (2, 1), (3, 7), (6, 3))
_FP8 = {"inputs": 32, "outputs": 13, "kind": "fp8", "middle": 6}
_FP8 |= {"channels": (32, 64, 96, 128), "heads": (2, 2, 4, 4)}
_PRESETS: dict[str, dict[str, Any]] = {
    "l2": {
        "inputs": 16,
        "outputs": 40,
        "channels": (32, 64, 64, 96, 128, 160),
        "heads": (2, 2, 2, 4, 4, 8),
        "static_layers": (2, 1),
    },
    "fp8": _FP8,
    "fp8-m": _FP8 | {"outer_blocks": False},
}


@pytree
class WindowUNet:
    """Encoder layers that halve the map, plain ones, and decoder layers that double it again.

    Attributes:
      encoders: From the finest level down.
      decoders: Likewise, so they run last to first.
      outer: The merge and the expansion that stand in for the finest level's blocks, if any do.
      head: The last layer of an "l2" net. An "fp8" net keeps its first `outputs` channels.
    """

    encoders: tuple[Layer, ...]
    middle: tuple[Layer, ...]
    decoders: tuple[Layer, ...]
    outer: tuple[Linear, Linear] | None
    head: Linear | None
    kind: Literal["l2", "fp8"] = static()
    inputs: int = static()
    outputs: int = static()

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        outputs: int,
        *,
        channels: Sequence[int],
        heads: Sequence[int],
        kind: Literal["l2", "fp8"] = "l2",
        middle: int = 1,
        static_layers: tuple[int, int] = (0, 0),
        outer_blocks: bool = True,
        drop_rate: float = 0.0,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Makes a net with random weights.

        Args:
          channels: Of each level, finest first. There are at least two.
          heads: Likewise.
          middle: The number of plain layers, at the deepest level.
          static_layers: How many of the finest "l2" encoders, and decoders, have static attention.
          outer_blocks: False leaves only a merge and an expansion at the finest level.
          drop_rate: The stochastic depth of every layer.
          dtype: Of the weights. FP8 gives what `to_fp8` does.
        """
        if not isinstance(kind, str) or kind not in _WINDOWS:
            raise ValueError(f'{_NAME}: `kind` must be "l2" or "fp8", got {kind!r}.')
        if not len(channels) == len(heads) >= 2:
            raise ValueError(
                f"{_NAME}: `channels` and `heads` must be of one length, at least 2; "
                f"got {len(channels)} and {len(heads)}."
            )
        channels = [options.integer(_NAME, "channels", width, 1) for width in channels]
        inputs = options.integer(_NAME, "inputs", inputs, 1)
        most = channels[0] if kind == "fp8" else options.LARGEST
        outputs = options.integer(_NAME, "outputs", outputs, 1, most)
        middle = options.integer(_NAME, "middle", middle, 1)
        statics = options.pair(_NAME, "static_layers", static_layers, 0)
        is_fp8 = kind == "fp8" and jnp.dtype(dtype) == jnp.float8_e4m3fn
        dtype = jnp.float32 if is_fp8 else dtype
        keys = iter(jax.random.split(key, 2 * len(channels) + middle + 1))

        def layer(level: int, **form: Any) -> WindowBlock:
            shared: dict[str, Any] = {"kind": kind, "window": _WINDOWS[kind], "dtype": dtype}
            return WindowBlock.init(
                next(keys),
                channels[level],
                heads=heads[level],
                drop_rate=drop_rate,
                **shared,
                **form,
            )

        has_outer_blocks = options.flag(_NAME, "outer_blocks", outer_blocks)
        levels = range(0 if has_outer_blocks else 1, len(channels) - 1)
        encoders = [
            layer(
                i,
                embed_from=None if i else inputs,
                merge_to=channels[i + 1],
                static_attention=i < statics[0],
            )
            for i in levels
        ]
        plain = [layer(-1) for _ in range(middle)]
        decoders = [
            layer(i, expand_from=channels[i + 1], static_attention=i < statics[1]) for i in levels
        ]
        outer, head = None, None
        if not has_outer_blocks:
            merge = normal_layer(next(keys), 4 * inputs, channels[1], dtype)
            outer = merge, normal_layer(next(keys), channels[1], 4 * channels[0], dtype)
        if kind == "l2":
            head = normal_layer(next(keys), channels[0], outputs, dtype)
        net = cls(
            tuple(encoders), tuple(plain), tuple(decoders), outer, head, kind, inputs, outputs
        )
        return net.to_fp8() if is_fp8 else net

    @classmethod
    def preset(cls, key: Array, name: Literal["l2", "fp8", "fp8-m"], **changes: Any) -> Self:
        """A full-size net with random weights. `changes` override the arguments of `init`."""
        if not isinstance(name, str) or name not in _PRESETS:
            raise ValueError(f"{_NAME}: `name` must be one of {list(_PRESETS)}, got {name!r}.")
        return cls.init(key, **_PRESETS[name] | changes)

    def _map_layers(self, function: Callable[[WindowBlock], Layer], **changes: Any) -> Self:
        if not isinstance(self.middle[0], WindowBlock):
            raise ValueError(f"{_NAME}: this net is packed, and can only be called.")
        for name in ("encoders", "middle", "decoders"):
            changes[name] = tuple(map(function, getattr(self, name)))
        return replace(self, **changes)

    def pack(self, dtype: DTypeLike | None = None) -> Self:
        """The net with each layer packed once; see `WindowBlock.pack`."""
        return self._map_layers(lambda block: block.pack(dtype))

    def to_fp8(self) -> Self:
        """An "fp8" net with matrices in FP8 and all else in f16. Its results do not change."""
        outer = self.outer and tuple(map(layer_to_fp8, self.outer))
        return self._map_layers(WindowBlock.to_fp8, outer=outer)

    def _offsets(self, role: str, index: int) -> np.ndarray:
        """A layer's offset on each frame of its cycle, in the layer's own unit."""
        if self.kind == "fp8":
            base = {"encoder": 2, "middle": 2 - 2 * (index % 2), "decoder": 0}[role]
            offsets = np.array([(base, base), (base ^ 2, base)])
        elif role == "middle":
            offsets = (np.array(_L2_CYCLE) + 4 * index) % 8
        else:
            offsets = np.array(_L2_CYCLE)
            for _ in range(len(self.encoders) - index):
                offsets = (2 * offsets + 4) % 8
        return offsets if role == "middle" else offsets // 2

    def __call__(
        self,
        x: Float[Array, "*b h w inputs"],
        *,
        frame: int | Int[Array, "*#b"] = 0,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b h w outputs"]:
        """Runs the net on a map of any size. Maps between the layers have the dtype of `x`.

        Args:
          x: An "fp8" net takes FP8 too, and then returns f16.
          frame: Chooses the windows' offsets, which cycle over a video. It may be traced.
          key: Turns stochastic depth on.
        """
        x = as_array(_NAME, "x", x)
        if x.ndim < 3 or x.shape[-1] != self.inputs:
            raise ValueError(f"{_NAME}: `x` must be [*b, h, w, {self.inputs}], got {x.shape}.")
        if not isinstance(frame, Array | np.ndarray):
            frame = options.integer(_NAME, "frame", frame, -(2**63), 2**63)
        elif not jnp.issubdtype(frame.dtype, jnp.integer):
            raise TypeError(f"{_NAME}: `frame` must be an integer, got {frame.dtype}.")
        (h, w), unit = x.shape[-3:-1], 2 ** (len(self.encoders) + bool(self.outer))
        if h % unit or w % unit:
            margins = [(0, 0)] * (x.ndim - 3) + [(0, -h % unit), (0, -w % unit), (0, 0)]
            x = jnp.pad(x, margins, "reflect" if h and w else "constant")
        with scope(implementation):
            return self._run(x, frame, key)[..., :h, :w, : self.outputs]

    def _run(self, x: Array, frame: Any, key: Array | None) -> Array:
        count = 2 * len(self.encoders) + len(self.middle)
        keys = iter(split_key(key, count))

        def run(layer: Layer, role: str, index: int, *maps: Array, **more: Any) -> Any:
            cycle = self._offsets(role, index)
            if isinstance(frame, int) or (cycle == cycle[0]).all():
                offset: Any = cycle[frame % len(cycle) if isinstance(frame, int) else 0].tolist()
            else:
                offset = jnp.asarray(cycle, jnp.int32)[frame % len(cycle)]
            return layer(*maps, offset=offset, key=next(keys), **more)

        if self.outer:
            x = ops.patch_merge(x, *self.outer[0], fp8=self.kind == "fp8")
        skips = []
        for index, layer in enumerate(self.encoders):
            skip, x = run(layer, "encoder", index, x)
            skips.append(skip)
        for index, layer in enumerate(self.middle):
            x = run(layer, "middle", index, x)
        for index, layer in reversed(list(enumerate(self.decoders))):
            is_last = index == 0 and not self.outer
            x = run(layer, "decoder", index, skips[index], x, round_output=not is_last)
        if self.outer:
            x = ops.patch_expand(x, None, *self.outer[1], fp8=self.kind == "fp8")
        return x if self.head is None else self.head(x)
