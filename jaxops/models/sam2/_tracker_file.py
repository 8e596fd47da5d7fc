"""What a tracker holds, and its file. See docs/tracking.md for the format."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import options
from jaxops._core.formats import cause_of, format_version
from jaxops.checkpoint import _files
from jaxops.models.sam2._checks import LAST_FRAME, check_side
from jaxops.models.sam2._names import digest
from jaxops.models.sam2._network import Network
from jaxops.models.sam2._roster import Roster
from jaxops.models.sam2._state import TrackState

FORMAT_VERSION = 2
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
    roster: Roster | None = None  # For a tracker with a detector.


def _named(number: int, state: TrackState) -> dict[str, Any]:
    """The fields of `TrackState` name the tensors, so renaming one changes the format."""
    leaves = jax.tree.leaves_with_path(state)
    return {f"objects.{number}{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}


def write(path: Path, sam: Network, progress: Progress) -> None:
    tensors: dict[str, Any] = {}
    for number, state in enumerate(progress.objects.values()):
        tensors |= _named(number, state)
    description = dataclasses.asdict(progress.settings) | {
        "index": progress.index,
        "reverse": progress.reverse,
        "names": list(progress.objects),
    }
    if progress.roster is not None:
        description["roster"] = dataclasses.asdict(progress.roster)
    metadata = {"tracker": json.dumps(description), "weights": digest(sam)}
    _files.write_safetensors(path, tensors, FORMAT_VERSION, **metadata)


def _state(sam: Network, size: int, number: int, tensors: dict[str, np.ndarray]) -> TrackState:
    slots = len(tensors[f"objects.{number}.prompted.frames"])
    blank = jax.eval_shape(lambda: sam.track_state(size, slots=slots))
    for name, want in (wanted := _named(number, blank)).items():
        if (tensors[name].shape, tensors[name].dtype) != (want.shape, want.dtype):
            raise ValueError(f"{name} is not {want.dtype}{list(want.shape)}")
    leaves = [jnp.asarray(tensors[name]) for name in wanted]
    return jax.tree.unflatten(jax.tree.structure(blank), leaves)


def read(path: Path, sam: Network) -> Progress:
    tensors, metadata = _files.read_safetensors(path)
    version = format_version(path, metadata, FORMAT_VERSION)
    if not version or "tracker" not in metadata:
        raise ValueError(f"{path} is not a saved tracker.")
    if version == 1:  # It kept only this one row of the weights.
        is_ours = np.array_equal(tensors.get("model", ()), np.asarray(sam.no_memory, np.float32))
    else:
        is_ours = metadata.get("weights") == digest(sam)
    if not is_ours:
        raise ValueError(
            f"{path} was saved with another model, whose memories this cannot read. Load it with "
            "the very same weights."
        )
    try:
        saved = json.loads(metadata["tracker"])
        settings = check_settings(*(saved[field.name] for field in dataclasses.fields(Settings)))
        return Progress(
            settings,
            options.integer("tracker", "index", saved["index"], -1, LAST_FRAME + 1),
            options.flag("tracker", "reverse", saved["reverse"]),
            {name: _state(sam, settings.size, i, tensors) for i, name in enumerate(saved["names"])},
            Roster.checked(**saved["roster"]) if "roster" in saved else None,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {cause_of(error)}.") from None
