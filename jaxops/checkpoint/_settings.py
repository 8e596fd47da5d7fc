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


def without(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The other settings, of the model's parts too."""
    return {
        name: without(x, *names) if isinstance(x, Mapping) else x
        for name, x in settings.items()
        if name not in names
    }


def width_ratio(widths: Iterable[tuple[int, ...]]) -> float:
    """The `mlp_ratio` for these (channels, hidden) widths. A model rounds the product down."""
    pairs = list(widths)
    ratio = max(hidden / channels for channels, hidden in pairs)
    is_exact = all(int(channels * ratio) >= hidden for channels, hidden in pairs)
    return ratio if is_exact else math.nextafter(ratio, math.inf)


class Config:
    """The contents of a `config.json`. `source` names it in errors.

    Attributes:
      files: The text of the small files that lie beside it, such as a tokenizer's, by name.
    """

    def __init__(self, contents: Any, source: str, files: Mapping[str, str] | None = None) -> None:
        """`contents` is a mapping, or one of transformers' configuration objects."""
        if not isinstance(contents, Mapping) and not hasattr(contents, "to_dict"):
            raise TypeError(
                "`config` must be a transformers configuration or the contents of its "
                f"config.json, got {type(contents).__name__}."
            )
        self._contents = contents if isinstance(contents, Mapping) else contents.to_dict()
        self.source, self.files = source, files or {}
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

    def part(self, path: str, default: Mapping[str, Any]) -> "Config":
        """The configuration of a model within this one."""
        return Config(self.find(path, default), f"The {path} of {self.source}")

    def labels(self, count: int) -> tuple[str, ...]:
        """The names of that many classes."""
        names = self.find("id2label")  # Its keys are strings in a file, and numbers otherwise.
        known = {str(i): str(x) for i, x in names.items()} if isinstance(names, Mapping) else {}
        return tuple(known.get(str(i), f"LABEL_{i}") for i in range(count))

    def stages(self, last: int) -> tuple[int, ...]:
        """Those that a backbone gives. 0 is the embedding, and the others count up to `last`."""
        names = ["stem", *(f"stage{i}" for i in range(1, last + 1))]
        if self.find("out_indices") is not None:
            chosen = self.get("out_indices", (), least=-last - 1, most=last)
            return tuple(i % (last + 1) for i in chosen)
        if unknown := set(chosen := self.get("out_features", (names[-1],), item="")) - set(names):
            raise ValueError(f"{self.source} has no stage {min(unknown)!r} for its out_features.")
        return tuple(map(names.index, chosen))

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
