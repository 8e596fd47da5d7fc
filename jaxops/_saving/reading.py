"""From a description and its tensors back to a tree."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxops._core.pytree import Fixed
from jaxops._saving import kinds
from jaxops.checkpoint import _tensors


class MismatchError(Exception):
    """The file differs from the template."""


class Reader:
    """It takes each tensor out of `tensors` as it uses it."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors = tensors

    def build(self, node: Any, like: Any, place: str) -> Any:
        """`like` is the template's node at this `place`, or `None`."""
        if type(node) in kinds.PLAIN:
            return node
        ((tag, content),) = node.items()
        if tag in ("tuple", "list"):
            members = self.members(dict(enumerate(content)), like, place).values()
            return tuple(members) if tag == "tuple" else list(members)
        if tag == "tensor":
            return _checked(self.tensors.pop(content), like, place)
        return self.composite(tag, content, like, place)

    def composite(self, tag: str, content: Any, like: Any, place: str) -> Any:
        if tag == "items":
            return self.members(dict(content), like, place)
        if tag == "key":
            return jax.random.wrap_key_data(self.tensors.pop(content[0]), impl=content[1])  # type: ignore[arg-type]
        if tag == "block":
            name, fields = content
            return known(kinds.BLOCKS, name)(**self.members(fields, like, place))
        if tag == "model":
            name, settings, prefix = content
            kind, table = known(kinds.MODELS, name)
            shapes = _tensors.blank(kind.init, **settings)
            model = _tensors.with_tensors(shapes, table(shapes), self.tensors.pop, prefix + ".")
            return _checked(model, like, place)
        if tag == "pytree":
            return self._pytree(content, like, place)
        raise ValueError(f"it holds a {tag}, which this jaxops does not have")

    def members(self, nodes: Mapping[Any, Any], like: Any, place: str) -> dict[Any, Any]:
        if like is None or isinstance(like, Mapping):
            templates = like or {}
        elif type(like) in (tuple, list):
            templates = dict(enumerate(like))
        else:
            templates = kinds.children_of(like)[0]
        if extra := [key for key in templates if key not in nodes]:
            raise MismatchError(f"it has no `{place}.{extra[0]}`")
        return {x: self.build(node, templates.get(x), f"{place}.{x}") for x, node in nodes.items()}

    def _pytree(self, nodes: Mapping[str, Any], like: Any, place: str) -> Any:
        if like is None:
            return self.members(nodes, None, place)
        (children, structure), tables = kinds.children_of(like), kinds.tables_of(like)
        templates = children | tables
        if set(templates) != set(nodes):
            raise MismatchError(
                f"its `{place}` has {list(nodes)}, but the template has {list(templates)}"
            )
        members = self.members(nodes, templates, place)
        tree = structure.unflatten([members[name] for name in children])
        return replace(tree, **{x: Fixed.of(members[x]) for x in tables}) if tables else tree


def known(table: Mapping[str, Any], name: str) -> Any:
    if name not in table:
        raise ValueError(f"it holds a {name}, which this jaxops does not have")
    return table[name]


def _shapes(tree: Any) -> Sequence[tuple[int, ...]]:
    return [np.shape(x) for x in jax.tree.leaves(tree)]


def _checked(tree: Any, like: Any, place: str) -> Any:
    if like is not None and _shapes(tree) != _shapes(like):
        found = f"shape {tree.shape}" if isinstance(tree, np.ndarray) else "other shapes"
        raise MismatchError(f"its `{place}` has {found}, unlike the template")
    return tree


def on_device(tree: Any) -> Any:
    """All arrays but the 64-bit ones, where JAX would narrow those."""
    if type(tree) is dict:  # JAX would sort its keys, and cannot if they are of both types.
        return {key: on_device(value) for key, value in tree.items()}
    if isinstance(tree, np.ndarray):
        return (
            jax.device_put(tree)
            if jax.dtypes.canonicalize_dtype(tree.dtype) == tree.dtype
            else tree
        )
    if jax.tree_util.all_leaves([tree]):
        return tree
    return jax.tree.map(on_device, tree, is_leaf=lambda x: x is not tree)
