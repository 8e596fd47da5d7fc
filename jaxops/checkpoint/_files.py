"""Finds and reads a model's configuration and tensors."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.extras import require

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def locate(name: str | os.PathLike) -> Path:
    """The folder `name`, or else the downloaded hub model of that name."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if not isinstance(name, str) or folder.exists() or name.startswith((".", "/", "~")):
            raise FileNotFoundError(f"{name} is not a folder that holds {CONFIG} and {WEIGHTS}.")
        hub = require("huggingface_hub", "hub")
        try:
            # The cache names a snapshot's folder after its commit, so both files are of one commit.
            folder = Path(hub.hf_hub_download(name, CONFIG)).parent
            hub.hf_hub_download(name, WEIGHTS, revision=folder.name)
        except Exception as error:  # The hub's HTTP client raises its own kinds too.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise OSError(
                f"{name} is not a folder, and could not be fetched from the hub: {cause}"
            ) from error
    if missing := [file for file in (CONFIG, WEIGHTS) if not (folder / file).is_file()]:
        raise FileNotFoundError(f"{name} has no {' and no '.join(missing)}.")
    return folder


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{folder / CONFIG} must hold a JSON object.")
    return config


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    safetensors = require("safetensors", "hub")
    try:
        with safetensors.safe_open(folder / WEIGHTS, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{folder / WEIGHTS} is cut off, damaged or not safetensors of floats: {error}."
        ) from None
