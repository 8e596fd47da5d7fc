"""Reads settings from the `config.json` that transformers writes."""

from collections.abc import Mapping
from typing import Any


def _is_like(value: Any, default: Any, least: int) -> bool:
    if isinstance(default, list | tuple):
        if not isinstance(value, list) or (
            isinstance(default, list) and len(value) != len(default)
        ):
            return False
        return all(type(member) is int and member >= least for member in value)
    if isinstance(default, bool):
        return isinstance(value, bool)
    if isinstance(default, float):
        return type(value) in (int, float) and value >= 0
    return type(value) is int and value >= least


class Settings:
    """A path names a setting, with dots between the names of nested objects."""

    def __init__(self, config: dict[str, Any], source: str, title: str, *types: str) -> None:
        self._config, self.source = config, source
        if (kind := config.get("model_type")) not in types:
            raise ValueError(
                f"{source} is not {title} as transformers saves it: its type is {kind!r}."
            )

    def find(self, path: str, default: Any) -> Any:
        value: Any = self._config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return default if value is None else value

    def get(self, path: str, default: Any, least: int = 1) -> Any:
        """A value like the default, with integers from `least`. A tuple is a list of any length."""
        value = self.find(path, list(default) if isinstance(default, tuple) else default)
        if not _is_like(value, default, least):
            raise ValueError(
                f"{self.source} sets {path} to {value!r}, not a value like {default!r}."
            )
        return value

    def require(self, fixed: Mapping[str, Any]) -> None:
        """Checks the settings that transformers lets vary, but that a model here is built on."""
        for path, wanted in fixed.items():
            if (value := self.find(path, wanted)) != wanted:
                raise ValueError(
                    f"{self.source} sets {path} to {value!r}; only {wanted!r} is supported."
                )
