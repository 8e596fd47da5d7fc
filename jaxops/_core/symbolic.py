"""Sizes that `jax.export` leaves symbolic, and that therefore cannot be compared."""

from typing import Any

import jax

_TYPICAL_SIZE = 16


def is_known(*sizes: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


def typical(size: Any) -> int:
    """The size, or a stand-in for a symbolic one. It may decide speed, but never a result."""
    return size if is_known(size) else _TYPICAL_SIZE
