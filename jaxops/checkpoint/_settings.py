"""A model's settings: how they are declared, checked, and read from transformers' configuration."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from jaxops._core.options import LARGEST

Settings = TypeVar("Settings")
MOST_LAYERS = 1024


@dataclasses.dataclass(frozen=True)
class _Kind:
    """What values a setting may have; see `setting`."""

    default: Any
    least: int = 1
    most: int = LARGEST
    item: Any = 0

    def convert(self, value: Any) -> Any:
        """`value` in the default's type, or `None` if it is of another type or out of range."""
        is_flag = isinstance(value, bool | np.bool_)
        match self.default:
            case tuple() if isinstance(value, tuple | list):
                members = tuple(map(_Kind(self.item, self.least, self.most).convert, value))
                return None if None in members else members
            case bool():
                return bool(value) if is_flag else None
            case str() if isinstance(value, str):
                return value
            case float() if isinstance(value, numbers.Real) and not is_flag:
                return float(value) if 0 <= float(value) < math.inf else None
            case int() if isinstance(value, numbers.Integral) and not is_flag:
                return int(value) if self.least <= int(value) <= self.most else None
        return None


def setting(default: Any, path: str | None = None, **limits: Any) -> Any:
    """A field of a frozen dataclass of settings.

    Args:
      default: Gives the type too. It is also what transformers takes where `path` is left out.
      path: Where a configuration has it, with dots between the names of nested objects.
      limits: The `least` and the `most` of its integers, and for a tuple an example `item`.
    """
    return dataclasses.field(default=default, metadata={"path": path, "limits": limits})


def checked(kind: type[Settings], owner: str, given: Mapping[str, Any]) -> Settings:
    """The settings of a call to `init`, as plain hashable values."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {}
    for name, value in given.items():
        if name not in fields:
            raise TypeError(f"{owner} has no setting `{name}`. It has {', '.join(fields)}.")
        default = fields[name].default
        values[name] = _Kind(default, **fields[name].metadata["limits"]).convert(value)
        if values[name] is None:
            raise ValueError(f"{owner}: `{name}` must be a value like {default!r}, got {value!r}.")
    return kind(**values)


def width_ratio(widths: Iterable[tuple[int, ...]]) -> float:
    """The `mlp_ratio` for these (channels, hidden) widths. A model rounds the product down."""
    pairs = list(widths)
    ratio = max(hidden / channels for channels, hidden in pairs)
    is_exact = all(int(channels * ratio) >= hidden for channels, hidden in pairs)
    return ratio if is_exact else math.nextafter(ratio, math.inf)


class Config:
    """The contents of a `config.json`. `source` names it in errors."""

    def __init__(self, contents: Any, source: str) -> None:
        """`contents` is a mapping, or one of transformers' configuration objects."""
        if not isinstance(contents, Mapping) and not hasattr(contents, "to_dict"):
            raise TypeError(
                "`config` must be a transformers configuration or the contents of its "
                f"config.json, got {type(contents).__name__}."
            )
        self._contents = contents if isinstance(contents, Mapping) else contents.to_dict()
        self.source = source
        self.model_type: Any = self._contents.get("model_type")

    def require_type(self, title: str, types: Iterable[str]) -> None:
        if self.model_type not in list(types):
            raise ValueError(
                f"{self.source} is not {title} as transformers saves it: its `model_type` must be "
                f"one of {list(types)}, got {self.model_type!r}."
            )

    def find(self, path: str, default: Any = None) -> Any:
        """The value as it is, unchecked."""
        value: Any = self._contents
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return default if value is None else value

    def get(self, path: str, default: Any, **limits: Any) -> Any:
        """A value of the default's type; see `setting`."""
        value = self.find(path, default)
        if (converted := _Kind(default, **limits).convert(value)) is None:
            raise ValueError(
                f"{self.source} sets {path} to {value!r}, not a value like {default!r}."
            )
        return converted

    def choose(self, path: str, default: str, meanings: Mapping[str, Any]) -> Any:
        if (value := self.get(path, default)) not in meanings:
            raise ValueError(
                f"{self.source} sets {path} to {value!r}; only {list(meanings)} are supported."
            )
        return meanings[value]

    def activation(self, path: str, default: str) -> Any:
        """By its name in jaxops."""
        names = {name: name for name in ("gelu", "relu", "silu")} | {"swish": "silu"}
        tanh = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh")
        return self.choose(path, default, names | tanh)

    def require(self, fixed: Mapping[str, Any]) -> None:
        """Checks the values that transformers lets vary, but that a model here is built on."""
        for path, wanted in fixed.items():
            value = self.find(path, wanted)
            if (list(value) if isinstance(value, tuple) else value) != wanted:
                raise ValueError(
                    f"{self.source} sets {path} to {value!r}; only {wanted!r} is supported."
                )

    def read(self, kind: type, **defaults: Any) -> dict[str, Any]:
        """Each setting of `kind` that has a path. `defaults` replace the declared ones."""
        return {
            field.name: self.get(
                path, defaults.get(field.name, field.default), **field.metadata["limits"]
            )
            for field in dataclasses.fields(kind)
            if (path := field.metadata["path"])
        }
