"""Tables that say where a checkpoint keeps each of a model's weights.

A table has the shape of the model. One entry stands for each node of the model's tree:

| Node | Entry |
|---|---|
| An array, or a `Fixed` table | Its tensor's name, or a `Tensor` if it is laid out otherwise |
| A `Linear`, a `Conv2d` or a norm | The name of PyTorch's module |
| Any block | A `Module`, with an entry for each field |
| A tuple | A list of entries, or a function from a member's number to its entry |

`map_weights` walks a model and its table together, so the table serves reading and writing alike.
"""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxops._core.pytree import Fixed
from jaxops.nn import Conv2d, GroupNorm, LayerNorm, Linear, WindowNorm

Entry: TypeAlias = "str | Tensor | Module | Sequence[Entry] | Callable[[int], Entry]"
Axes: TypeAlias = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One weight in a checkpoint.

    Attributes:
      names: Of its tensor, or of several that are joined along their first axis.
      axes: For each axis of a tensor, the weight's axis that it is, or `None` for one of size 1.
        Further leading axes of a weight, such as an ensemble's, stay in front.
      starts: Where each tensor but the first starts, if they are not of one size.
      whole: The name of one tensor that a checkpoint may have in place of the several.
    """

    names: str | tuple[str, ...]
    axes: Axes = (0,)
    starts: tuple[int, ...] | None = None
    whole: str | None = None

    def resolved(self, prefix: str, present: Container[str]) -> "Tensor":
        """With whole names, in the form that a checkpoint with the `present` tensors has."""
        names = self.names if isinstance(self.names, tuple) else (self.names,)
        if self.whole and prefix + names[0] not in present:
            names = (self.whole,)
        return Tensor(tuple(prefix + name for name in names), self.axes, self.starts)

    def _order(self, rank: int) -> list[int]:
        kept = [axis for axis in self.axes if axis is not None]
        leading = rank - len(kept)
        return [*range(leading), *(leading + axis for axis in kept)]

    def _units(self) -> tuple[int, ...]:
        return tuple(i - len(self.axes) for i, axis in enumerate(self.axes) if axis is None)

    def split(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        """The weight as the checkpoint's tensors, which are views of it."""
        tensor = np.expand_dims(weight.transpose(self._order(weight.ndim)), self._units())
        if len(self.names) == 1:
            return {self.names[0]: tensor}
        parts = np.split(tensor, self.starts or len(self.names), -len(self.axes))
        return dict(zip(self.names, parts, strict=True))

    def join(self, tensors: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `split`."""
        tensor = tensors[0] if len(tensors) == 1 else np.concatenate(tensors, -len(self.axes))
        weight = tensor.squeeze(self._units())
        return weight.transpose(np.argsort(self._order(weight.ndim)).tolist())


class Module:
    """A block. Its fields' names follow `name` and a dot, unless `name` is empty."""

    def __init__(self, name: str = "", /, **fields: Entry) -> None:
        self.prefix, self.fields = f"{name}." if name else "", fields


def pointwise(name: str) -> Module:
    """A `Linear` that the checkpoint has as a 1x1 convolution."""
    return Module(name, weight=Tensor("weight", (1, 0, None, None)), bias="bias")


def joined(*names: str, whole: str | None = None) -> Module:
    """A `Linear` whose outputs are those of several modules in turn; see `Tensor` for `whole`."""

    def tensor(part: str, axes: Axes) -> Tensor:
        return Tensor(tuple(f"{x}.{part}" for x in names), axes, whole=whole and f"{whole}.{part}")

    return Module(weight=tensor("weight", (1, 0)), bias=tensor("bias", (0,)))


def numbered_layers(name: str) -> Module:
    """An `Mlp` whose layers the checkpoint has in a list."""
    return Module(name, layers=lambda i: f"layers.{i}")


def within(name: str, table: Entry) -> Module:
    """A whole model's table, for that model as a part of another."""
    assert isinstance(table, Module) and not table.prefix
    return Module(name, **table.fields)


_NORM: dict[str, Any] = {"scale": "weight"}
_LAYERS: dict[type, dict[str, Any]] = {
    Linear: {"weight": Tensor("weight", (1, 0))},
    Conv2d: {"kernel": Tensor("weight", (3, 2, 0, 1))},
    LayerNorm: _NORM,
    GroupNorm: _NORM,
    WindowNorm: _NORM,
}


def map_weights(
    function: Callable[[Any, Tensor], Any],
    node: Any,
    entry: Entry,
    prefix: str = "",
    present: Container[str] = (),
) -> Any:
    """A copy of `node` with `function(weight, tensor)` in place of each weight and fixed table."""

    def mapped(child: Any, own: Any, more: str = "") -> Any:
        return map_weights(function, child, own, prefix + more, present)

    if node is None:
        return None
    if isinstance(entry, str):
        is_layer = type(node) in _LAYERS
        entry = Module(entry, **_LAYERS[type(node)], bias="bias") if is_layer else Tensor(entry)
    if isinstance(entry, Tensor):
        if isinstance(node, Fixed):
            return Fixed.of(mapped(node.array, entry))
        return function(node, entry.resolved(prefix, present))
    if isinstance(entry, Module):
        changes = {
            x: mapped(getattr(node, x), own, entry.prefix) for x, own in entry.fields.items()
        }
        is_tuple = isinstance(node, WindowNorm)
        return node._replace(**changes) if is_tuple else dataclasses.replace(node, **changes)
    entries = map(entry, range(len(node))) if callable(entry) else entry
    return tuple(mapped(child, own) for child, own in zip(node, entries, strict=True))
