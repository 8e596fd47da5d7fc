"""The `jaxops` command."""

from jaxops.cli._main import main

__all__ = ["main"]
