"""`jaxops.save` and `jaxops.load`. See docs/saving.md for the format."""

import json
import os
from pathlib import Path
from typing import Any

from jaxops._core.formats import cause_of, format_version
from jaxops._saving import format1, reading, writing
from jaxops.checkpoint import _files

FORMAT_VERSION = 2


def save(path: str | os.PathLike, model: Any) -> None:
    """Writes a safetensors file for `load`, whole or not at all.

    Args:
      model: A model, a block, an optimiser's state, an array, a random key, a number or a string,
        or tuples, lists and dicts of those.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: the path comes first, but got a {type(path).__name__}.")
    writer = writing.Writer()
    description = json.dumps(writer.describe(model, "model"))
    path = Path(path).expanduser()
    _files.write_safetensors(path, writer.tensors, FORMAT_VERSION, model=description)


def load(path: str | os.PathLike, *, like: Any = None) -> Any:
    """What was given to `save`, with its arrays on the default device.

    No code in the file is run, and nothing that it names is imported.

    Args:
      like: A template for the pytrees that jaxops does not know, such as an optax state. It has the
        form of what was saved, but may leave out keys or have `None` for any part. Only its shapes
        are read. Without one, such a pytree comes back as nested dicts.
    """
    path = Path(path).expanduser()
    metadata = _files.read_safetensors(path, prefixes=())[1]
    version = format_version(path, metadata, FORMAT_VERSION)
    if not version or "model" not in metadata:
        raise ValueError(
            f"{path} was not written by `jaxops.save`. Read a checkpoint with its model's "
            "`from_pretrained`, and a tracker with `Sam2.load_tracker`."
        )
    try:
        tensors = _files.read_every_dtype(path)
        reader = (format1.Reader if version == 1 else reading.Reader)(tensors)
        tree = reader.build(json.loads(metadata["model"]), like, "model")
        if tensors:
            raise ValueError(f"{next(iter(tensors))} is not expected")
    except reading.MismatchError as error:
        raise ValueError(f"{path} does not fit `like`: {error}.") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = cause_of(error)
        raise ValueError(f"{path} is damaged, or from a later release: {cause}.") from None
    return reading.on_device(tree)
