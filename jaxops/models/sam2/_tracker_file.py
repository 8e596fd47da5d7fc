"""What a tracker holds, and its file. See docs/tracking.md for the format."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import options
from jaxops.checkpoint import _files
from jaxops.models.sam2._checks import LAST_FRAME, check_side
from jaxops.models.sam2._state import TrackState

if TYPE_CHECKING:
    from jaxops.models.sam2._model import Sam2

FORMAT_VERSION = 1
MAX_PROMPTED = 64  # Frames for one object.
_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Settings:
    size: int
    fill_holes: int
    length: int | None
    dtype: str


def check_settings(size: Any, fill_holes: Any, length: Any, dtype: Any) -> Settings:
    name = "Sam2.tracker"
    if jnp.dtype(dtype).name not in _DTYPES:
        raise TypeError(f"{name}: `dtype` must be one of {', '.join(_DTYPES)}, got {dtype}.")
    return Settings(
        check_side(name, size),
        options.integer(name, "fill_holes", fill_holes, 0),
        None if length is None else options.integer(name, "length", length, 1, LAST_FRAME),
        jnp.dtype(dtype).name,
    )


@dataclass(frozen=True)
class Progress:
    settings: Settings
    index: int
    reverse: bool
    objects: dict[str, TrackState]


def _named(number: int, state: TrackState) -> dict[str, Any]:
    """The fields of `TrackState` name the tensors, so renaming one changes the format."""
    leaves = jax.tree.leaves_with_path(state)
    return {f"objects.{number}{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}


def _signature(sam: "Sam2") -> np.ndarray:
    """A few weights, which tell one model's memories from another's."""
    return np.asarray(sam.no_memory, np.float32)


def write(path: Path, sam: "Sam2", progress: Progress) -> None:
    tensors = {"model": _signature(sam)}
    for number, state in enumerate(progress.objects.values()):
        tensors |= _named(number, state)
    description = dataclasses.asdict(progress.settings) | {
        "index": progress.index,
        "reverse": progress.reverse,
        "names": list(progress.objects),
    }
    _files.write_safetensors(path, tensors, FORMAT_VERSION, tracker=json.dumps(description))


def _state(sam: "Sam2", size: int, number: int, tensors: dict[str, np.ndarray]) -> TrackState:
    slots = len(tensors[f"objects.{number}.prompted.frames"])
    blank = jax.eval_shape(lambda: sam.track_state(size, slots=slots))
    for name, want in (wanted := _named(number, blank)).items():
        if (tensors[name].shape, tensors[name].dtype) != (want.shape, want.dtype):
            raise ValueError(f"{name} is not {want.dtype}{list(want.shape)}")
    leaves = [jnp.asarray(tensors[name]) for name in wanted]
    return jax.tree.unflatten(jax.tree.structure(blank), leaves)


def read(path: Path, sam: "Sam2") -> Progress:
    tensors, metadata = _files.read_safetensors(path)
    if not _files.has_format(path, metadata, FORMAT_VERSION) or "tracker" not in metadata:
        raise ValueError(f"{path} is not a saved tracker.")
    if not np.array_equal(tensors.get("model", ()), _signature(sam)):
        raise ValueError(f"{path} was saved with another model, whose memories this cannot read.")
    try:
        saved = json.loads(metadata["tracker"])
        settings = check_settings(*(saved[field.name] for field in dataclasses.fields(Settings)))
        return Progress(
            settings,
            options.integer("tracker", "index", saved["index"], -1, LAST_FRAME + 1),
            options.flag("tracker", "reverse", saved["reverse"]),
            {name: _state(sam, settings.size, i, tensors) for i, name in enumerate(saved["names"])},
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {_files.cause_of(error)}.") from None
