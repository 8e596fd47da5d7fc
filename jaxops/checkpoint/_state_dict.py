"""Makes layers from the tensors of a PyTorch state dict, and puts their weights back."""

import math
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
    ) -> None:
        """`renamed` has regular expressions, and what replaces each in the tensors' names."""
        self._unused = dict(tensors)
        for pattern, text in (renamed or {}).items():
            self._unused = {re.sub(pattern, text, name): x for name, x in self._unused.items()}
        self._source = source
        self._faults: list[str] = []

    def has(self, prefixes: tuple[str, ...]) -> bool:
        return any(name.startswith(prefixes) for name in self._unused)

    def take(self, name: str, *shape: int) -> Any:
        tensor = self._unused.pop(name, None)
        if tensor is None:
            self._faults.append(f"{name} is missing")
        elif tensor.shape != shape:
            self._faults.append(f"{name} has shape {tensor.shape}, not {shape}")
        elif not jnp.issubdtype(tensor.dtype, jnp.floating):
            self._faults.append(f"{name} is {tensor.dtype}, not floating-point")
        else:
            return tensor.astype(np.float32, copy=False)
        return np.broadcast_to(np.float32(0), shape)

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
            more = f"; and {len(faults) - _LISTED} more" * (len(faults) > _LISTED)
            raise ValueError(
                f"The tensors of {self._source} do not fit its configuration: "
                f"{'; '.join(faults[:_LISTED])}{more}."
            )


class Positions(StateDict):
    """Hands out each element's number in place of its value, counting from 1.

    A loader only moves elements about, so the model that it makes of these says where each weight
    belongs in the file.
    """

    def __init__(self, tensors: Mapping[str, np.ndarray], source: str) -> None:
        super().__init__(tensors, source)
        self._spans: dict[str, tuple[slice, tuple[int, ...]]] = {}
        self._end = 1

    def take(self, name: str, *shape: int) -> Any:
        super().take(name, *shape)
        start, self._end = self._end, self._end + math.prod(shape)
        self._spans[name] = slice(start, self._end), shape
        return np.arange(start, self._end, dtype=np.uint32).reshape(shape)

    def filled(self, positions: Any, model: Any) -> dict[str, np.ndarray]:
        """The state dict, with the weights of `model` in f32."""
        if _outline(positions) != _outline(model):
            raise ValueError(f"The model has other layers or sizes than {self._source}.")
        flat = np.zeros(self._end, np.float32)
        pairs = zip(jax.tree.leaves_with_path(positions), jax.tree.leaves(model), strict=True)
        for (path, places), weight in pairs:
            if places.any():
                flat[places] = np.asarray(weight, np.float32)
            elif np.any(weight):  # The loader's zeros stand in for a layer that the file lacks.
                raise ValueError(
                    f"{self._source} has no place for model{jax.tree_util.keystr(path)}."
                )
        taken = {name: flat[span].reshape(shape) for name, (span, shape) in self._spans.items()}
        return self._unused | taken


def _outline(tree: Any) -> tuple:
    return jax.tree.structure(tree), [np.shape(x) for x in jax.tree.leaves(tree)]
