"""Reads and writes files of tensors."""

import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._core.extras import require
from jaxops._core.files import replacing
from jaxops._core.formats import VERSION_KEY

# Before this version, a crafted file could corrupt the memory of PyTorch's weights-only loader
# (CVE-2026-24747).
_SAFE_TORCH = (2, 10)
# By their names in safetensors.
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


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
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_TORCH:
        raise ImportError(
            f"{path} is a pickle, which torch {torch.__version__} cannot read safely. Upgrade to "
            f"torch {'.'.join(map(str, _SAFE_TORCH))} or later, or use a safetensors file."
        )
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
