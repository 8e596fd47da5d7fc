"""Checks of static options. Each returns the value as a plain, hashable Python one."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

LARGEST = 2**31 - 1  # So that the product of two options fits the kernels' 64-bit offsets.


def integer(op: str, name: str, value: Any, lowest: int, highest: int = LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: `{name}` must be a static integer, got {value!r}.")
    if not lowest <= int(value) <= highest:
        raise ValueError(f"{op}: `{name}` must be from {lowest} to {highest}, got {value}.")
    return int(value)


def divisor(op: str, name: str, value: Any, channels: int) -> int:
    if channels % (count := integer(op, name, value, 1)):
        raise ValueError(f"{op}: `{name}` must divide the {channels} channels, got {count}.")
    return count


def two(op: str, name: str, value: Any) -> tuple[Any, Any]:
    """The two members of a tuple, a list, or a layer that unpacks as one."""
    is_layer = dataclasses.is_dataclass(value) and isinstance(value, Iterable)
    if not isinstance(value, tuple | list) and not is_layer:
        raise TypeError(f"{op}: `{name}` must be a pair, got {type(value).__name__}.")
    if len(members := tuple(value)) != 2:
        raise ValueError(f"{op}: `{name}` must be a pair, got {len(members)} values.")
    return members


def pair(op: str, name: str, value: Any, lowest: int) -> tuple[int, int]:
    """Two integers, or one that stands for both."""
    first, second = two(op, name, value) if isinstance(value, tuple | list) else (value, value)
    return integer(op, name, first, lowest), integer(op, name, second, lowest)


def per_axis(
    op: str, name: str, value: Any, axes: int, lowest: int, highest: int = LARGEST
) -> tuple[int, ...]:
    """An integer for each of `axes` axes, or one that stands for all."""
    values = value if isinstance(value, tuple | list) else [value] * axes
    if len(values) != axes:
        raise ValueError(f"{op}: `{name}` must be one value or {axes}, got {len(values)}.")
    return tuple(integer(op, name, each, lowest, highest) for each in values)


def choice(op: str, name: str, value: Any, names: tuple[str, ...]) -> int:
    """The place of `value` among `names`."""
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"{op}: `{name}` must be one of {names}, got {value!r}.")
    return names.index(value)


def real(op: str, name: str, value: Any, lowest: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: `{name}` must be a static number, got {value!r}.")
    if not math.isfinite(value) or float(value) < lowest:
        bound = f" and at least {lowest}" if math.isfinite(lowest) else ""
        raise ValueError(f"{op}: `{name}` must be finite{bound}, got {value}.")
    return float(value)


def fraction(op: str, name: str, value: Any) -> float:
    if (number := real(op, name, value, 0)) > 1:
        raise ValueError(f"{op}: `{name}` must be from 0 to 1, got {value}.")
    return number


def rate(op: str, name: str, value: Any) -> float:
    """A probability of dropping something, which leaves some of it."""
    if (number := real(op, name, value, 0)) >= 1:
        raise ValueError(f"{op}: `{name}` must be below 1, got {value}.")
    return number


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{op}: `{name}` must be a static True or False, got {value!r}.")
    return bool(value)
