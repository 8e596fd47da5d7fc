"""What a caller may force: the `implementation` argument, and its default for a whole program."""

import contextlib
import os
from contextlib import AbstractContextManager
from typing import Literal, TypeAlias

import jax

# "native" forces kernels, "reference" forces exact plain JAX, and `None` leaves it to `dispatch`.
Implementation: TypeAlias = Literal["native", "reference"] | None

# Part of `jax.jit`'s cache key, so a function traced under one choice is not reused under another.
_default = jax.make_user_context(os.environ.get("JAXOPS_IMPLEMENTATION") or None)


def _checked(value: object, name: str) -> Implementation:
    if value is None:
        return None
    if isinstance(value, str) and value in ("native", "reference"):
        return "native" if value == "native" else "reference"
    raise ValueError(f'{name} must be "native", "reference" or left unset, got {value!r}.')


def default_implementation(implementation: Implementation) -> AbstractContextManager[None]:
    """A context in which ops, blocks and models given no `implementation` use this one.

    It overrides the environment variable `JAXOPS_IMPLEMENTATION`, and holds for the current
    thread. `None` restores the automatic choice.
    """
    return _default(_checked(implementation, "`implementation`"))


def scope(implementation: Implementation) -> AbstractContextManager[None]:
    """Passes a block's `implementation` argument to everything that the block calls."""
    if implementation is None:
        return contextlib.nullcontext()
    return default_implementation(implementation)


def resolve(implementation: Implementation) -> Implementation:
    """The argument if it is given, or else the program's default."""
    if implementation is None:
        return _checked(_default.value, "JAXOPS_IMPLEMENTATION")
    return _checked(implementation, "`implementation`")
