"""From a tree to its tensors and its description."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxops import nn, ops
from jaxops._saving import kinds
from jaxops.checkpoint import _files, _tensors
from jaxops.ops._int8 import Int8Weight

_BLOCK_NAMES = {kind: name for name, kind in kinds.BLOCKS.items()}
_MODEL_NAMES = {model.kind: name for name, model in kinds.MODELS.items()}
_ARRAYS = jax.Array | np.ndarray | np.generic


class Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self._needs_template = False  # Within a pytree that is restored against one.

    def describe(self, node: Any, place: str) -> Any:
        """JSON for a node. `place` is its path, which names it in errors and names its tensors."""
        kind = type(node)
        if kind in kinds.PLAIN:
            return node
        if isinstance(node, _ARRAYS):
            if jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
                key: Any = node
                return {
                    "key": [
                        self._add(place, jax.random.key_data(key)),
                        str(jax.random.key_impl(key)),
                    ]
                }
            return {"tensor": self._add(place, node)}
        if kind in (tuple, list):
            return {kind.__name__: list(self._members(dict(enumerate(node)), place).values())}
        if kind is dict and all(type(key) in (str, int) for key in node):
            return {"items": list(self._members(node, place).items())}
        if kind in _BLOCK_NAMES:
            return {"block": [_BLOCK_NAMES[kind], self._members(kinds.fields_of(node), place)]}
        if kind in _MODEL_NAMES and (model := self._model(node, place)):
            return model
        return self._other(node, place)

    def _members(self, members: dict, place: str) -> dict:
        return {key: self.describe(value, f"{place}.{key}") for key, value in members.items()}

    def _add(self, name: str, array: Any) -> str:
        if str(array.dtype) not in _files.DTYPES.values():
            raise TypeError(f"save: `{name}` has dtype {array.dtype}, which cannot be stored.")
        while name in self.tensors:  # A dict's keys may hold dots.
            name += "'"
        self.tensors[name] = array
        return name

    def _model(self, model: Any, place: str) -> Any:
        """`None` if its settings and tensors do not give the model back."""
        name = _MODEL_NAMES[type(model)]
        kind, table = kinds.MODELS[name]
        if not all(isinstance(x, _ARRAYS) for x in jax.tree.leaves(model)):
            return None
        try:
            settings, tensors = model.settings, _tensors.tensors_of(model, table(model))
            shapes = _tensors.blank(kind.init, **settings)
            again = _tensors.with_tensors(shapes, table(shapes), tensors.__getitem__)
        except (AttributeError, LookupError, TypeError, ValueError):  # Its parts are of any kind.
            return None
        if jax.tree.structure(again) != jax.tree.structure(model):  # type: ignore[operator]
            return None
        while any(f"{place}.{x}" in self.tensors for x in tensors):
            place += "'"
        for tensor_name, tensor in tensors.items():
            self._add(f"{place}.{tensor_name}", tensor)
        return {"model": [name, settings, place]}

    def _other(self, node: Any, place: str) -> Any:
        """Any other pytree, by its members' names alone."""
        is_packed = isinstance(node, nn.PackedWindowBlock | ops.WindowWeights | Int8Weight)
        if is_packed or type(node) is dict or jax.tree_util.all_leaves([node]):
            raise TypeError(
                f"save: `{place}` is a {type(node).__name__}. What can be stored is models, blocks "
                "that are not packed, arrays, numbers and strings, in tuples, lists, dicts whose "
                "keys are strings or integers, and other pytrees."
            )
        if type(node) in _MODEL_NAMES and not self._needs_template:
            warnings.warn(
                f"save: `{place}` is no longer a {type(node).__name__} that its settings make. "
                "Only its tensors are stored, so pass a model of this form as `like` to `load`.",
                stacklevel=2,
            )
        outer, self._needs_template = self._needs_template, True
        members = self._members(kinds.children_of(node)[0] | kinds.tables_of(node), place)
        self._needs_template = outer
        return {"pytree": members}
