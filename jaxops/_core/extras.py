"""Imports of optional libraries."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports `module`, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. It comes with the `{extra}` extra: in the jaxops checkout, "
            f'run `pip install ".[{extra}]"`.',
            name=error.name,
        ) from None
