"""Makes layers from the tensors of a PyTorch state dict, and puts their weights back."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.nn._layers import Conv2d, LayerNorm, Linear

_LISTED = 5


class StateDict:
    """Hands out tensors as f32 NumPy arrays, and gathers every fault for `finish` to report."""

    def __init__(
        self,
        tensors: Mapping[str, np.ndarray],
        source: str,
        renamed: Mapping[str, str] | None = None,
        tied: tuple[str, ...] = (),
    ) -> None:
        """
        Args:
          renamed: Regular expressions, and what replaces each in the tensors' names.
          tied: The names of one tensor, which a file may hold under any of them.
        """
        self._unused = dict(tensors)
        for pattern, text in (renamed or {}).items():
            self._unused = {re.sub(pattern, text, name): x for name, x in self._unused.items()}
        if stored := [self._unused[name] for name in tied if name in self._unused]:
            self._unused = dict.fromkeys(tied, stored[0]) | self._unused
        self._source = source
        self._faults: list[str] = []
        self._not_finite: list[str] = []

    def has(self, prefixes: tuple[str, ...]) -> bool:
        return any(name.startswith(prefixes) for name in self._unused)

    def size_of(self, name: str) -> int:
        """The number of a tensor's elements, or 0 if there is no such tensor."""
        return np.size(self._unused.get(name, ()))

    def take(self, name: str, *shape: int) -> Any:
        tensor = self._unused.pop(name, None)
        if tensor is None:
            self._faults.append(f"{name} is missing")
        elif tensor.shape != shape:
            self._faults.append(f"{name} has shape {tensor.shape}, not {shape}")
        elif not jnp.issubdtype(tensor.dtype, jnp.floating):
            self._faults.append(f"{name} is {tensor.dtype}, not floating-point")
        else:
            with np.errstate(over="ignore"):
                tensor = tensor.astype(np.float32, copy=False)
            if not np.isfinite(tensor).all():
                self._not_finite.append(name)
            return tensor
        return np.broadcast_to(np.float32(0), shape)

    def stacked(self, rows: Mapping[str, int], width: int) -> Any:
        """Tensors with these numbers of rows, one below another."""
        return np.concatenate([self.take(name, count, width) for name, count in rows.items()])

    def _layer(self, name: str, outputs: int, *rest: int) -> tuple:
        return self.take(f"{name}.weight", outputs, *rest), self.take(f"{name}.bias", outputs)

    def linear(self, name: str, inputs: int, outputs: int) -> Linear:
        weight, bias = self._layer(name, outputs, inputs)
        return Linear(weight.T, bias)

    def pointwise(self, name: str, inputs: int, outputs: int) -> Linear:
        """A 1x1 convolution."""
        weight, bias = self._layer(name, outputs, inputs, 1, 1)
        return Linear(weight[:, :, 0, 0].T, bias)

    def conv(
        self, name: str, inputs: int, outputs: int, side: int, stride: int, padding: int = 0
    ) -> Conv2d:
        weight, bias = self._layer(name, outputs, inputs, side, side)
        return Conv2d(weight.transpose(2, 3, 1, 0), bias, stride, padding)

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        scale, bias = self._layer(name, width)
        return LayerNorm(scale, bias, eps)

    def finish(self, owned: tuple[str, ...]) -> None:
        """Raises if a tensor was at fault, or one whose name starts with `owned` was not taken."""
        unused = [f"{name} is not expected" for name in self._unused if name.startswith(owned)]
        if faults := self._faults + unused:
            raise ValueError(
                f"The tensors of {self._source} do not fit its configuration: {_listed(faults)}."
            )
        if self._not_finite:
            raise ValueError(
                f"{self._source} has weights that are NaN or infinite, so it may be damaged or its "
                f"training may have diverged: {_listed(self._not_finite)}."
            )


def _listed(items: list[str]) -> str:
    more = [f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    return "; ".join(items[:_LISTED] + more)


class Slots(StateDict):
    """Hands out blank tensors, so that a loader's table of names also works in reverse.

    A loader makes each weight as a view of a tensor. Writing a model's weights into those views
    therefore puts each value where it belongs in the file.
    """

    def __init__(self, source: str) -> None:
        super().__init__({}, source)
        self._tensors: dict[str, np.ndarray] = {}

    def take(self, name: str, *shape: int) -> Any:
        return self._tensors.setdefault(name, np.zeros(shape, np.float32))

    def stacked(self, rows: Mapping[str, int], width: int) -> Any:
        whole = np.zeros((sum(rows.values()), width), np.float32)
        self._tensors |= zip(rows, np.split(whole, np.cumsum([*rows.values()])[:-1]), strict=True)
        return whole

    def mismatch(self) -> ValueError:
        return ValueError(f"The model has other layers or sizes than {self._source}.")

    def filled(self, blank: Any, model: Any) -> dict[str, np.ndarray]:
        """The weights of `model`, by name and in f32. `blank` is what the loader made of this."""
        views, weights = jax.tree.leaves(blank), jax.tree.leaves_with_path(model)
        if [x.shape for x in views] != [np.shape(x) for _, x in weights]:
            raise self.mismatch()
        owners = {id(_owner(tensor)) for tensor in self._tensors.values()}
        for view, (path, weight) in zip(views, weights, strict=True):
            if id(_owner(view)) in owners:
                view[...] = np.asarray(weight, np.float32)
            elif np.any(weight):  # The loader's zeros stand in for a layer that the file lacks.
                raise ValueError(
                    f"{self._source} has no place for model{jax.tree_util.keystr(path)}."
                )
        return self._tensors


def _owner(array: np.ndarray) -> np.ndarray:
    return array if array.base is None else array.base
