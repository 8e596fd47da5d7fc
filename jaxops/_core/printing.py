"""How a block prints: as a short tree of shapes."""

import dataclasses
import itertools
import math
import re
import reprlib
from typing import Any

import jax

_MOST_LINES, _WIDTH, _DEEPEST = 60, 100, 8


def outline(node: Any) -> str:
    """As many levels of the tree as fit a screen. Each deeper part gives its number of weights."""
    lines = _lines(node, 1)
    for depth in range(2, _DEEPEST):
        deeper = _lines(node, depth)
        if deeper == lines or len(deeper) > _MOST_LINES:
            break
        lines = deeper
    return "\n".join(lines)


def _is_array(node: Any) -> bool:
    return hasattr(node, "shape") and hasattr(node, "dtype") and not dataclasses.is_dataclass(node)


def _fields(node: Any) -> dict[str, Any] | None:
    """Those of a block or a named tuple, but for the ones that are absent or have their default."""
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return {name: x for name, x in node._asdict().items() if x is not None}
    if type(node).__repr__ is not outline:
        return None
    values = ((field, getattr(node, field.name)) for field in dataclasses.fields(node))
    return {
        field.name: x
        for field, x in values
        if x is not None and not (type(x) is type(field.default) and x == field.default)
    }


def _lines(node: Any, depth: int) -> list[str]:
    if _is_array(node):
        dtype = re.sub(r"^(b?f|u|i)(?:loat|int|nt)", r"\1", str(node.dtype))
        return [f"{dtype}[{','.join(map(str, node.shape))}]"]
    arrays = [x for x in jax.tree.leaves(node) if _is_array(x)]
    fields = _fields(node)
    if fields is not None:
        title = type(node).__name__
        is_layer = all(_is_array(x) or _is_option(x) for x in fields.values())
        if depth <= 0 and not is_layer:
            return [f"{title}({_count(arrays)})"]
        return _enclosed(title, [(f"{name}=", _lines(x, depth - 1)) for name, x in fields.items()])
    if isinstance(node, tuple | list) and arrays:
        runs = [(x, len(list(run))) for x, run in itertools.groupby(_lines(x, depth) for x in node)]
        return _enclosed("", [(f"{count} x " if count > 1 else "", x) for x, count in runs])
    return [repr(node) if dataclasses.is_dataclass(node) else reprlib.repr(node)]


def _is_option(node: Any) -> bool:
    return not any(map(_is_array, jax.tree.leaves(node)))


def _count(arrays: list) -> str:
    return f"{sum(math.prod(x.shape) for x in arrays):_} weights"


def _enclosed(title: str, members: list[tuple[str, list[str]]]) -> list[str]:
    """On one line if they fit, or else on indented lines of their own."""
    line = f"{title}({', '.join(label + lines[0] for label, lines in members)})"
    if len(line) <= _WIDTH and all(len(lines) == 1 for _, lines in members):
        return [line]
    inner = (line for label, (first, *rest) in members for line in (label + first, *rest))
    return [f"{title}(", *(f"  {line}" for line in inner), ")"]
