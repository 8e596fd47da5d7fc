"""The sizes of a layer's stages, and how its weights are packed. See ffi/ops/window/op.h."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

SWIN, HIERA, L2, FP8_KIND = range(4)
KINDS = ("swin", "hiera", "l2", "fp8")
GROUP = 32  # Widths are padded to this, and a matrix is cut into slabs this deep.
WIDEST, LARGEST_WINDOW = 2**16, 64

Pair: TypeAlias = tuple[Array, Array | None]  # A weight or a scale, and a bias.


def padded(width: int, unit: int = GROUP) -> int:
    return width + -width % unit


def _in_whole_groups(x: Array) -> Array:
    """Axes alternate between a number of runs and their width. This pads the widths with zeros."""
    margins = [(0, -size % GROUP if axis % 2 else 0, 0) for axis, size in enumerate(x.shape)]
    return jax.lax.pad(x, np.zeros((), x.dtype), margins) if any(map(any, margins)) else x


class Runs(NamedTuple):
    """An axis of `number` runs, such as heads, each of which is padded by itself."""

    number: int
    width: int

    @property
    def size(self) -> int:
        return self.number * padded(self.width)


@dataclass(frozen=True)
class Layout:
    """A stage whose width is 0 is left out, and so is the block if there are no `heads`.

    Attributes:
      channels: Of the map that the block takes.
      outputs: Of the map that it gives.
      features: Of the map that an embedding takes.
      embedded: Between the layers of an embedding that has two.
      low: Of the coarse map that is expanded.
      parts: 3 for queries, keys and values; 2 if the queries are the keys; 1 for values alone.
      pools: Whether the block halves the map, and has a shortcut layer.
      merged: Of the coarse map that a merge gives.
    """

    kind: int
    window: int
    channels: int
    outputs: int
    features: int = 0
    embedded: int = 0
    low: int = 0
    heads: int = 0
    head_width: int = 0
    parts: int = 0
    hidden: int = 0
    pools: bool = False
    merged: int = 0
    eps: float = 0.0

    @property
    def cell(self) -> int:
        """The unit of an offset, in tokens."""
        return 2 if self.low or self.merged or self.pools else 1

    def grid_offset(self, offset: Any) -> Any:
        """How many tokens before the map's edge the first window starts."""
        return (offset % self.window * (-1 if self.kind == SWIN else 1) * self.cell) % self.window

    def layers(self) -> dict[str, tuple[Runs, Runs]]:
        """The inputs and outputs of those that are there, in the order in which they are packed."""
        x, y, hidden = Runs(1, self.channels), Runs(1, self.outputs), Runs(1, self.hidden)
        layers = {
            "embed1": (Runs(1, self.features), Runs(1, self.embedded or self.channels)),
            "embed2": (Runs(1, self.embedded), x),
            "expand": (Runs(1, self.low), Runs(4, self.channels)),
            "qkv": (x, Runs(self.parts * self.heads, self.head_width)),
            "shortcut": (Runs(int(self.pools), self.channels), y),
            "projection": (Runs(self.heads, self.head_width), y),
            "up": (y, hidden),
            "down": (hidden, y),
            "merge": (Runs(4, self.outputs), Runs(1, self.merged)),
        }
        return {name: sides for name, sides in layers.items() if sides[0].size and sides[1].size}

    def vectors(self) -> list[tuple[str, int, Runs]]:
        """Each one's pair, place in it, and size: the layers' biases, and then the norms."""
        norms = [("norm1", self.channels), ("norm2", self.outputs)] if self.heads else []
        return [(name, 1, outputs) for name, (_, outputs) in self.layers().items()] + [
            (name, i, Runs(1, width)) for name, width in norms for i in (0, 1)
        ]

    def pack(self, pairs: Mapping[str, Pair]) -> tuple[Array, Array]:
        """All matrices, each as `[inputs / GROUP, outputs, GROUP]`, and all vectors."""
        matrices, vectors = [], []
        for name, (inputs, outputs) in self.layers().items():
            weight = _in_whole_groups(pairs[name][0].reshape(*inputs, *outputs))
            slabs = weight.reshape(-1, GROUP, outputs.size).swapaxes(1, 2)
            matrices.append(slabs.reshape(-1, GROUP))
        for name, i, runs in self.vectors():
            given = pairs[name][i]
            vector = jnp.zeros(runs, "f4") if given is None else given.reshape(runs)
            vectors.append(_in_whole_groups(vector).ravel())
        return jnp.concatenate(matrices), jnp.concatenate(vectors)

    def unpack(self, matrices: Array, vectors: Array) -> dict[str, Any]:
        """The inverse of `pack`, with zeros for a bias that was left out."""
        return self.with_vectors(self.unpack_matrices(matrices), vectors)

    def unpack_matrices(self, matrices: Array) -> dict[str, Array]:
        layers, weights = self.layers(), {}
        lines = [inputs.size // GROUP * outputs.size for inputs, outputs in layers.values()]
        for (name, (inputs, outputs)), slabs in zip(
            layers.items(), jax.lax.split(matrices, lines), strict=True
        ):
            weight = slabs.reshape(-1, outputs.size, GROUP).swapaxes(1, 2)
            weight = weight.reshape(inputs.number, padded(inputs.width), outputs.number, -1)
            weight = weight[:, : inputs.width, :, : outputs.width]
            weights[name] = weight.reshape(inputs.number * inputs.width, -1)
        return weights

    def with_vectors(self, weights: Mapping[str, Any], vectors: Array) -> dict[str, Any]:
        """Each layer's weight and bias, and each norm's scale and bias."""
        sizes = self.vectors()
        pairs = {name: [weights.get(name), None] for name, _, _ in sizes}
        pieces = jax.lax.split(vectors, [runs.size for _, _, runs in sizes])
        for (name, i, runs), piece in zip(sizes, pieces, strict=True):
            pairs[name][i] = piece.reshape(runs.number, -1)[:, : runs.width].ravel()
        return pairs
