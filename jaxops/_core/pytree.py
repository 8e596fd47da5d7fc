"""How a block is declared."""

import ast
import dataclasses
from functools import partial
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(**kwargs: Any) -> Any:
    """A field that is an option, and not a leaf."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


def _options_to_bytes(options: tuple) -> bytes:
    plain = (dataclasses.astuple(x) if dataclasses.is_dataclass(type(x)) else x for x in options)
    return repr(tuple(plain)).encode()


def _options_from_bytes(cls: Any, data: bytes) -> tuple:
    fields = [field for field in dataclasses.fields(cls) if field.metadata.get("static")]
    values = ast.literal_eval(data.decode())
    values += tuple(field.default for field in fields[len(values) :])  # Those added since then.
    kinds: Any = [field.type for field in fields]
    pairs = zip(kinds, values, strict=True)
    return tuple(kind(*x) if dataclasses.is_dataclass(kind) else x for kind, x in pairs)  # type: ignore[operator]


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    # Arrays give no hash and no boolean ==.
    cls = jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxops.{cls.__name__}",
        serialize_auxdata=_options_to_bytes,
        deserialize_auxdata=partial(_options_from_bytes, cls),
    )
