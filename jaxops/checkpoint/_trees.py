"""A file of any tree of blocks and arrays. See docs/saving.md for the format."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops._core.formats import cause_of, format_version
from jaxops.checkpoint import _files

FORMAT_VERSION = 1
_PLAIN = (type(None), bool, int, float, str)


def write(path: Path, tree: Any, kinds: Mapping[str, type]) -> None:
    """`kinds` are the dataclasses that may be stored, by their names in the file."""
    tensors: dict[str, Any] = {}
    names = {kind: name for name, kind in kinds.items()}

    def members(items: Any, place: str) -> dict[Any, Any]:
        return {key: describe(value, f"{place}.{key}") for key, value in items}

    def describe(node: Any, place: str) -> Any:
        kind = type(node)
        if kind in _PLAIN:
            return node
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            if str(node.dtype) not in _files.DTYPES.values():
                raise TypeError(f"save: `{place}` has dtype {node.dtype}, which cannot be stored.")
            while place in tensors:  # A dict's keys may hold dots.
                place += "'"
            tensors[place] = node
            return {"tensor": place}
        if kind in (tuple, list):
            return {kind.__name__: list(members(enumerate(node), place).values())}
        if kind is dict and all(isinstance(key, str) for key in node):
            return {"dict": members(node.items(), place)}
        if kind in names:
            fields = ((field.name, getattr(node, field.name)) for field in dataclasses.fields(node))
            return {names[kind]: members(fields, place)}
        raise TypeError(
            f"save: `{place}` is a {kind.__name__}. What can be stored is models, blocks that are "
            "not packed, arrays, numbers and strings, in tuples, lists and dicts with string keys."
        )

    description = json.dumps(describe(tree, "model"))
    _files.write_safetensors(path, tensors, FORMAT_VERSION, model=description)


def read(path: Path, kinds: Mapping[str, type]) -> Any:
    metadata = _files.read_safetensors(path, prefixes=())[1]
    if not format_version(path, metadata, FORMAT_VERSION) or "model" not in metadata:
        raise ValueError(
            f"{path} was not written by `jaxops.save`. Read a checkpoint with its model's "
            "`from_pretrained`, and a tracker with `Sam2.load_tracker`."
        )

    def build(node: Any) -> Any:
        if type(node) in _PLAIN:
            return node
        ((tag, content),) = node.items()
        if tag == "tensor":
            x = tensors.pop(content)
            return jax.device_put(x) if jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype else x
        if tag in ("tuple", "list"):
            return (tuple if tag == "tuple" else list)(map(build, content))
        members = {key: build(value) for key, value in content.items()}
        if tag == "dict":
            return members
        if tag not in kinds:
            raise ValueError(f"it holds a {tag}, which this jaxops does not have")
        return kinds[tag](**members)

    try:
        tensors = _files.read_every_dtype(path)
        tree = build(json.loads(metadata["model"]))
        if tensors:
            raise ValueError(f"{next(iter(tensors))} is not expected")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = cause_of(error)
        raise ValueError(f"{path} is damaged, or from a later release: {cause}.") from None
    return tree
