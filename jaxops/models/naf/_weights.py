"""NAF's file: the official state dict, to which jaxops adds metadata. See docs/naf.md."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.formats import format_version
from jaxops.checkpoint import _files
from jaxops.checkpoint._state_dict import StateDict
from jaxops.models.naf._encoder import NORM_GROUPS, GuideLayer

FORMAT_VERSION = 2
BRANCHES = {"encoder": 1, "sem_encoder": 3}  # With the side of their kernels.
_ROOT = "image_encoder."


def _names(branch: str, blocks: int) -> Iterator[tuple[str | None, str]]:
    """Of each layer's norm and convolution."""
    yield None, f"{_ROOT}{branch}.0"
    for i in range(1, blocks + 1):
        for j in (1, 2):
            yield f"{_ROOT}{branch}.{i}.norm{j}", f"{_ROOT}{branch}.{i}.conv{j}"


def _options(metadata: dict[str, str], path: Path) -> dict[str, Any]:
    if not (version := format_version(path, metadata, FORMAT_VERSION)):
        return {}
    numbers = ("kernel_size",) if version == 1 else ("kernel_size", "heads")
    if missing := [name for name in numbers if not metadata.get(name, "").isdecimal()]:
        raise ValueError(f"{path} is damaged: its metadata has no `{missing[0]}`.")
    return {name: int(metadata[name]) for name in numbers} | {"border": metadata.get("border")}


def read(path: Path) -> dict[str, Any]:
    """The weights of `Naf`, and those of its options that the file states."""
    tensors, metadata = _files.read_state_dict(path, (_ROOT, f"naf.{_ROOT}"))
    options = _options(metadata, path)
    tensors = {name.removeprefix("naf."): tensor for name, tensor in tensors.items()}
    if not tensors:
        raise ValueError(f"{path} is not NAF: no tensor's name starts with {_ROOT!r}.")
    width = np.size(tensors.get(f"{_ROOT}encoder.0.bias", np.zeros(128)))
    count = np.size(tensors.get(f"{_ROOT}rope.periods", np.zeros(16)))
    blocks = sum(name.endswith(".conv1.weight") for name in tensors) // 2
    state = StateDict(tensors, str(path))

    def layer(norm: str | None, conv: str, side: int) -> GuideLayer:
        weights = state.conv(conv, width if norm else 3, width, side, stride=1)
        if norm is None:
            return GuideLayer(None, weights.kernel, weights.bias)
        pair = state.take(f"{norm}.weight", width), state.take(f"{norm}.bias", width)
        return GuideLayer(pair, weights.kernel, weights.bias)

    branches = tuple(
        tuple(layer(*names, side) for names in _names(branch, blocks))
        for branch, side in BRANCHES.items()
    )
    periods = state.take(f"{_ROOT}rope.periods", count)
    state.finish((_ROOT,))
    if not width * count or width % NORM_GROUPS or width % (2 * count):
        raise ValueError(
            f"{path} has branches of {width} channels and {count} periods, which do not fit."
        )
    return {"branches": branches, "periods": periods, **options}


def write(
    path: Path, branches: Sequence[Sequence[GuideLayer]], periods: Any, **options: Any
) -> None:
    tensors = {f"{_ROOT}rope.periods": periods}
    for branch, layers in zip(BRANCHES, branches, strict=True):
        for (norm, conv), layer in zip(_names(branch, len(layers) // 2), layers, strict=True):
            tensors[f"{conv}.weight"] = layer.kernel.transpose(3, 2, 0, 1)
            tensors[f"{conv}.bias"] = layer.bias
            if layer.norm:
                tensors[f"{norm}.weight"], tensors[f"{norm}.bias"] = layer.norm
    _files.write_safetensors(path, tensors, FORMAT_VERSION, **options)
