"""Finds and reads a model's configuration, and reads and writes files of tensors."""

import json
import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._core.extras import require
from jaxops._core.files import replacing

CONFIG, WEIGHTS = "config.json", "model.safetensors"
VERSION_KEY = "jaxops_format"
# By their names in safetensors.
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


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
    return read_safetensors(folder / WEIGHTS)[0]


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file.")


def read_state_dict(path: Path, prefixes: tuple[str, ...]) -> tuple[dict, dict[str, str]]:
    """The tensors of one file whose names start with any of `prefixes`, and its metadata."""
    _check_file(path)
    with path.open("rb") as file:
        start = file.read(9)
    # PyTorch writes a zip archive or a pickle. Safetensors has a length, and then JSON.
    if start.endswith(b"{") or not start.startswith((b"PK\x03\x04", b"\x80")):
        return read_safetensors(path, prefixes)
    torch = require("torch", "torch")
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        chosen = {name: x for name, x in loaded.items() if name.startswith(prefixes)}
        return {name: x.detach().float().numpy() for name, x in chosen.items()}, {}
    except Exception as error:  # The unpickler raises whatever it runs into.
        raise ValueError(
            f"{path} is cut off, damaged or not a flat state dict of tensors "
            f"({type(error).__name__})."
        ) from error


def read_safetensors(path: Path, prefixes: tuple[str, ...] = ("",)) -> tuple[dict, dict[str, str]]:
    _check_file(path)
    safetensors = require("safetensors", "hub")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefixes)]  # noqa: SIM118
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is cut off, damaged or not safetensors of floats: {error}."
        ) from None


def read_every_dtype(path: Path) -> dict[str, np.ndarray]:
    """The library's NumPy reader has no FP8. This one needs twice the file's size in memory."""
    return {
        name: np.frombuffer(raw["data"], jnp.dtype(DTYPES[raw["dtype"]])).reshape(raw["shape"])
        for name, raw in require("safetensors", "hub").deserialize(path.read_bytes())
    }


def write_tensors(path: Path, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with replacing(path) as draft:
        draft.write_bytes(require("safetensors.numpy", "hub").save(arrays, metadata))


def write_safetensors(path: Path, tensors: dict[str, Any], version: int, **metadata: Any) -> None:
    """In one of jaxops' own formats."""
    text = {key: str(value) for key, value in {VERSION_KEY: version, **metadata}.items()}
    write_tensors(path, tensors, text)


def has_format(path: Path, metadata: dict[str, Any], version: int) -> bool:
    """Whether jaxops wrote the file. Raises if that was in another version of its format."""
    if (found := metadata.get(VERSION_KEY)) is not None and str(found) != str(version):
        raise ValueError(
            f"{path} has format version {found!r}, but this jaxops reads {version}. Upgrade jaxops."
        )
    return found is not None


def cause_of(error: Exception) -> str:
    """What went wrong in reading a file's contents, as part of a sentence."""
    return f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
