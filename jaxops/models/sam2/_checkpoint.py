"""Reads and writes SAM 2's folder, in the layout of transformers."""

import os
import shutil
from pathlib import Path
from typing import Any

from jaxops._core.files import replacing
from jaxops.checkpoint import _files
from jaxops.checkpoint._settings import Settings
from jaxops.checkpoint._state_dict import Positions, StateDict
from jaxops.models.sam2 import _weights
from jaxops.models.sam2._config import parse_config
from jaxops.models.sam2._video_weights import VIDEO_PARTS, video_parts


def _settings(folder: Path, name: str | os.PathLike) -> Settings:
    return Settings(_files.read_config(folder), str(name), "SAM 2", "sam2", "sam2_video")


def _fields(state: StateDict, settings: Settings) -> tuple:
    config = parse_config(settings)
    tracks = settings.find("model_type", None) == "sam2_video" and state.has(VIDEO_PARTS)
    fields = (
        _weights.image_encoder(state, config),
        _weights.prompt_encoder(state, config),
        _weights.mask_decoder(state, config),
        state.take("no_memory_embedding", 1, 1, config.width)[0, 0],
        video_parts(state, settings, config.width) if tracks else None,
        config.image_size,
    )
    state.finish(_weights.IMAGE_PARTS + (VIDEO_PARTS if tracks else ()))
    return fields


def read(name: str | os.PathLike) -> tuple:
    """The fields of `Sam2`."""
    folder = _files.locate(name)
    settings = _settings(folder, name)
    return _fields(StateDict(_files.read_tensors(folder), str(name)), settings)


def write(folder: Path, sam: Any, base: str | os.PathLike) -> None:
    source = _files.locate(base)
    settings = _settings(source, base)
    state = Positions(_files.read_tensors(source), str(base))
    tensors = state.filled(type(sam)(*_fields(state, settings)), sam)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / _files.CONFIG) as config:
        shutil.copyfile(source / _files.CONFIG, config)
        _files.write_tensors(folder / _files.WEIGHTS, tensors, {"format": "pt"})
