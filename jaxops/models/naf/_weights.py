"""NAF's file: the official state dict, to which jaxops adds metadata. See docs/naf.md."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.formats import format_version
from jaxops.checkpoint import _files, _tensors
from jaxops.checkpoint._names import Entry, Module
from jaxops.models.naf._encoder import NORM_GROUPS

FORMAT_VERSION = 2
BRANCHES = {"encoder": 1, "sem_encoder": 3}  # With the side of their kernels.
ROOT = "image_encoder."


def _layer(branch: str, index: int) -> Entry:
    """The first layer stands alone, and each block has two."""
    block, half = (index + 1) // 2, 2 - index % 2
    if index == 0:
        return Module(convolution=f"{branch}.0")
    return Module(f"{branch}.{block}", norm=f"norm{half}", convolution=f"conv{half}")


TABLE = Module(
    ROOT.removesuffix("."),
    branches=[partial(_layer, branch) for branch in BRANCHES],
    periods="rope.periods",
)


def _options(metadata: dict[str, str], path: Path) -> dict[str, Any]:
    if not (version := format_version(path, metadata, FORMAT_VERSION)):
        return {}
    numbers = ("kernel_size",) if version == 1 else ("kernel_size", "heads")
    if missing := [name for name in numbers if not metadata.get(name, "").isdecimal()]:
        raise ValueError(f"{path} is damaged: its metadata has no `{missing[0]}`.")
    given = {"border": metadata.get("border"), "kernel_size": int(metadata["kernel_size"])}
    return given if version == 1 else given | {"attention_heads": int(metadata["heads"])}


def read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors, and the settings that they and the metadata give."""
    tensors, metadata = _files.read_state_dict(path, (ROOT, f"naf.{ROOT}"))
    options = _options(metadata, path)
    tensors = _tensors.under("", tensors, {r"^naf\.": ""})
    if not tensors:
        raise ValueError(f"{path} is not NAF: no tensor's name starts with {ROOT!r}.")
    width = np.size(tensors.get(f"{ROOT}encoder.0.bias", np.zeros(128)))
    count = np.size(tensors.get(f"{ROOT}rope.periods", np.zeros(16)))
    if not width * count or width % NORM_GROUPS or width % (2 * count):
        raise ValueError(
            f"{path} has branches of {width} channels and {count} periods, which do not fit."
        )
    blocks = sum(name.endswith(".conv1.weight") for name in tensors) // 2
    return tensors, {
        "channels": 2 * width,
        "heads": width // (2 * count),
        "blocks": blocks,
        **options,
    }


def write(path: Path, naf: Any) -> None:
    options = {"kernel_size": naf.kernel_size, "border": naf.border, "heads": naf.heads}
    _files.write_safetensors(path, _tensors.tensors_of(naf, TABLE), FORMAT_VERSION, **options)
