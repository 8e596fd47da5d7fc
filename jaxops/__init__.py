"""Fused vision kernels for JAX, and models built from them."""

import importlib
from typing import Any

from jaxops import media, models, nn, ops
from jaxops._core.choices import Choices
from jaxops._core.export import export_checks
from jaxops._core.selection import default_implementation
from jaxops._core.tuning import tune
from jaxops._saving import load, save

__all__ = [
    "Choices",
    "default_implementation",
    "export_checks",
    "load",
    "media",
    "models",
    "nn",
    "ops",
    "save",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name == "flax":  # It needs Flax, so it is imported on first use.
        return importlib.import_module("jaxops.flax")
    raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
