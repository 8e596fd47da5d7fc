"""Between a model and its named tensors, by a table of `_names`."""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.checkpoint._names import Entry, Tensor, map_weights

Model = TypeVar("Model")
_LISTED = 5


def blank(init: Callable[..., Model], /, *arguments: Any, **settings: Any) -> Model:
    """What `init` makes, with only a shape for each weight."""
    return _traced(init, *arguments, **dict(_hashable(settings)))


def _hashable(setting: Any) -> Any:
    """A list becomes a tuple, and a mapping a tuple of pairs."""
    if isinstance(setting, Mapping):
        return tuple((name, _hashable(x)) for name, x in setting.items())
    return tuple(map(_hashable, setting)) if isinstance(setting, list) else setting


@functools.lru_cache(maxsize=16, typed=True)  # Loading a model asks twice.
def _traced(init: Callable[..., Any], /, *arguments: Any, **settings: Any) -> Any:
    return jax.eval_shape(lambda: init(jax.random.key(0), *arguments, **settings))


def blank_for(source: str, init: Callable[..., Model], /, **settings: Any) -> Model:
    """As `blank`, for the settings of a checkpoint, which an error names."""
    try:
        return blank(init, **settings)
    except ValueError as error:
        raise ValueError(f"{source} has settings that do not fit. {error}") from None


def _dotted(prefix: str) -> str:
    return f"{prefix.removesuffix('.')}." if prefix else ""


def tensors_of(
    model: Any, table: Entry, prefix: str = "", like: Mapping[str, Any] | None = None
) -> dict[str, np.ndarray]:
    """The weights and fixed tables by name. Of two forms of a tensor, it takes that in `like`."""
    if any(getattr(leaf, "dtype", None) == np.int8 for leaf in jax.tree.leaves(model)):
        raise ValueError(
            "A model from `nn.pack_int8` has lost its exact weights. Use the original."
        )
    tensors: dict[str, np.ndarray] = {}

    def note(weight: Any, tensor: Tensor) -> np.ndarray:
        tensors.update(tensor.split(np.asarray(weight)))
        return noted

    noted = np.zeros(0)
    marked = map_weights(note, model, table, _dotted(prefix), like or ())
    for path, leaf in jax.tree.leaves_with_path(marked):
        if leaf is not noted:
            raise ValueError(f"A checkpoint has no place for model{jax.tree_util.keystr(path)}.")
    return tensors


def digest_of(model: Any, table: Entry) -> str:
    """The SHA-256 of all the weights. Stored files hold it; docs/tracking.md defines it."""
    total = hashlib.sha256()
    for name, tensor in sorted(tensors_of(model, table).items()):
        total.update(f"{name}:{','.join(map(str, tensor.shape))}\n".encode())
        total.update(np.ascontiguousarray(tensor, "<f4").data)
    return total.hexdigest()


def with_tensors(
    shapes: Model, table: Entry, take: Callable[[str], Any], prefix: str = ""
) -> Model:
    """A `blank` model with the tensors that `take` gives by name, whatever their shapes."""
    return map_weights(
        lambda _, x: x.join([take(name) for name in x.names]), shapes, table, _dotted(prefix)
    )


def as_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # PyTorch's, which NumPy cannot take from a GPU or in bf16.
        tensor = tensor.detach().cpu()
        tensor = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return np.asarray(tensor)


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """`renames` are regular expressions, and what replaces each."""
    for pattern, text in renames.items():
        name = re.sub(pattern, text, name)
    return name


def under(prefix: str, tensors: Mapping[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    """The tensors whose names start with `prefix`, by what follows it, after `renames`."""
    prefix = _dotted(prefix)
    return {
        renamed(name.removeprefix(prefix), renames): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def load(
    shapes: Model, table: Entry, tensors: Mapping[str, Any], source: str, owned: tuple[str, ...]
) -> Model:
    """A `blank` model with a checkpoint's tensors, in f32 on the default device.

    One error names every tensor that is missing or does not fit, and every one that starts with
    `owned` but has no place in the model. `source` names the checkpoint there.
    """
    used: set[str] = set()
    faults, not_finite = [], []

    def take(name: str, want: np.ndarray) -> np.ndarray:
        used.add(name)
        tensor = as_numpy(tensors[name]) if name in tensors else None
        if tensor is None:
            faults.append(f"{name} is missing")
        elif tensor.shape != want.shape:
            faults.append(f"{name} has shape {tensor.shape}, not {want.shape}")
        elif not jnp.issubdtype(tensor.dtype, jnp.floating):
            faults.append(f"{name} is {tensor.dtype}, not floating-point")
        else:
            with np.errstate(over="ignore"):
                tensor = tensor.astype(np.float32, copy=False)
            if not np.isfinite(tensor).all():
                not_finite.append(name)
            return tensor
        return want

    def fill(weight: Any, tensor: Tensor) -> Any:
        zeros = np.broadcast_to(np.float32(0), weight.shape)
        parts = [take(name, want) for name, want in tensor.split(zeros).items()]
        # JAX may share an array's memory, which the caller could go on changing, so this copies.
        return weight if faults else jax.device_put(np.array(tensor.join(parts)))

    model = map_weights(fill, shapes, table, present=tensors)
    faults += [f"{x} is not expected" for x in tensors if x.startswith(owned) and x not in used]
    if faults:
        raise ValueError(
            f"The tensors of {source} do not fit its configuration: {_listed(faults)}."
        )
    if not_finite:
        raise ValueError(
            f"{source} has weights that are NaN or infinite, so it may be damaged or its training "
            f"may have diverged: {_listed(not_finite)}."
        )
    return model


def _listed(items: list[str]) -> str:
    more = [f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    return "; ".join(items[:_LISTED] + more)
