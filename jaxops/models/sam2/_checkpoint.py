"""Between SAM 2 and its tensors, under the names and in the layout of transformers."""

import hashlib
import os
import shutil
import weakref
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops._core.files import replacing
from jaxops.checkpoint._files import write_tensors
from jaxops.checkpoint._folder import CONFIG, WEIGHTS, Checkpoint
from jaxops.checkpoint._state_dict import Slots, StateDict
from jaxops.models.sam2 import _weights
from jaxops.models.sam2._config import IMAGE_TYPE, VIDEO_TYPE, Config, parse_config, sizes_of
from jaxops.models.sam2._video_weights import VIDEO_PARTS, video_parts

# transformers ties these two, and some of its versions save only one.
_TIED = (
    "shared_image_embedding.positional_embedding",
    "prompt_encoder.shared_embedding.positional_embedding",
)
_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _fields(state: StateDict, config: Config, tracks: bool) -> tuple:
    return (
        _weights.image_encoder(state, config),
        _weights.prompt_encoder(state, config),
        _weights.mask_decoder(state, config),
        state.take("no_memory_embedding", 1, 1, config.width)[0, 0],
        video_parts(state, config.video, config.width) if config.video and tracks else None,
        config.image_size,
    )


def read(name: str | os.PathLike, revision: str | None) -> tuple:
    """The fields of `Sam2`."""
    checkpoint = Checkpoint(name, revision, "SAM 2", IMAGE_TYPE, VIDEO_TYPE)
    config = parse_config(checkpoint.settings)
    return checkpoint.load(
        lambda state, _: _fields(state, config, state.has(VIDEO_PARTS)),
        _weights.IMAGE_PARTS + (VIDEO_PARTS if config.video else ()),
        tied=_TIED,
    )


def write(folder: Path, sam: Any, base: str | os.PathLike, revision: str | None) -> None:
    checkpoint = Checkpoint(base, revision, "SAM 2", IMAGE_TYPE, VIDEO_TYPE)
    config, tensors = parse_config(checkpoint.settings), checkpoint.read_tensors()
    slots = Slots(checkpoint.name)
    blank = type(sam)(*_fields(slots, config, StateDict(tensors, "").has(VIDEO_PARTS)))
    expected: object = jax.tree.structure(blank)
    if expected != jax.tree.structure(sam):
        raise slots.mismatch()
    tensors |= slots.filled(blank, sam)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG) as draft:
        shutil.copyfile(checkpoint.folder / CONFIG, draft)
        write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})


def digest(sam: Any) -> str:
    """The SHA-256 of all the weights. Stored files hold it; docs/tracking.md defines it."""
    if sam not in _digests:
        slots, total = Slots("any SAM 2"), hashlib.sha256()
        tensors = slots.filled(_fields(slots, sizes_of(sam), tracks=True)[:-1], sam)
        for name, tensor in sorted(tensors.items()):
            total.update(f"{name}:{','.join(map(str, tensor.shape))}\n".encode())
            total.update(np.ascontiguousarray(tensor, "<f4").data)
        _digests[sam] = total.hexdigest()
    return _digests[sam]
