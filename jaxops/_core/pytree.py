"""How a block is declared."""

import ast
import dataclasses
from functools import partial
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.printing import outline

T = TypeVar("T")
DECLARED: list[type] = []  # Every class that `pytree` has made.


def static(**kwargs: Any) -> Any:
    """A field that is an option, and not a leaf."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclasses.dataclass(frozen=True, repr=False)
class Fixed:
    """A small table that is never trained. In a static field, no optimiser sees it."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, table: Any) -> Self:
        array = np.asarray(table)
        return cls(array.dtype.name, array.shape, array.tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, jnp.dtype(self.dtype)).reshape(self.shape)

    def __repr__(self) -> str:
        return f"fixed {outline(self.array)}"


def _options_to_bytes(options: tuple) -> bytes:
    plain = (dataclasses.astuple(x) if dataclasses.is_dataclass(type(x)) else x for x in options)
    return repr(tuple(plain)).encode()


def _options_from_bytes(cls: Any, data: bytes) -> tuple:
    kinds: Any = [field.type for field in dataclasses.fields(cls) if field.metadata.get("static")]
    pairs = zip(kinds, ast.literal_eval(data.decode()), strict=True)
    return tuple(kind(*x) if dataclasses.is_dataclass(kind) else x for kind, x in pairs)  # type: ignore[operator]


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    # Arrays give no hash and no boolean ==.
    cls = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    cls.__repr__ = outline  # type: ignore[method-assign]
    DECLARED.append(cls)
    return jax.export.register_pytree_node_serialization(
        jax.tree_util.register_dataclass(cls),
        serialized_name=f"jaxops.{cls.__name__}",
        serialize_auxdata=_options_to_bytes,
        deserialize_auxdata=partial(_options_from_bytes, cls),
    )
