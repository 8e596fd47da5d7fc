"""A model as transformers saves it: in a folder, or on the Hugging Face hub."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.extras import require
from jaxops._core.files import replacing
from jaxops.checkpoint._files import read_safetensors, write_tensors
from jaxops.checkpoint._settings import Config

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"  # It lists the files of weights that are sharded.


class Checkpoint:
    """Reads the configuration at once, and fetches the weights only when they are needed.

    `side_files` are read with the configuration, where the checkpoint has them.
    """

    def __init__(
        self, name: str | os.PathLike, revision: str | None, side_files: tuple[str, ...] = ()
    ) -> None:
        self.name, self.folder = str(name), Path(name).expanduser()
        self._is_on_hub = not self.folder.is_dir()
        if self._is_on_hub:
            if (
                not isinstance(name, str)
                or self.folder.exists()
                or name.startswith((".", "/", "~"))
            ):
                raise FileNotFoundError(
                    f"{name} is not a folder that holds {CONFIG} and {WEIGHTS}."
                )
            with self._explaining():
                self.folder = self._download(CONFIG, revision).parent
        elif revision is not None:
            raise ValueError(f"`revision` is for a model on the hub, but {name} is a folder.")
        contents = _read_json(self._file(CONFIG))
        for file in side_files:
            self._fetch_any(file)
        paths = (self.folder / file for file in side_files)
        texts = {x.name: x.read_text("utf-8-sig", "replace") for x in paths if x.is_file()}
        self.config = Config(contents, self.name, texts)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        errors = require("huggingface_hub.errors", "hub")
        try:
            yield
        except Exception as error:  # The hub's HTTP client raises its own kinds too.
            # The hub reports a rate limit or a failed connection as a miss in its cache.
            is_miss = isinstance(error, errors.LocalEntryNotFoundError)
            cause = (is_miss and error.__cause__) or error
            words = " ".join(str(cause).split()) or type(cause).__name__
            raise OSError(
                f"{self.name} is not a folder, and could not be fetched from the hub: {words}"
            ) from error

    def _download(self, file: str, revision: str | None) -> Path:
        hub = require("huggingface_hub", "hub")
        return Path(hub.hf_hub_download(self.name, file, revision=revision))

    def _fetch_any(self, *files: str) -> None:
        """Downloads the first of `files` that the hub has."""
        if not self._is_on_hub:
            return
        errors, misses = require("huggingface_hub.errors", "hub"), []
        with self._explaining():
            for file in files:
                try:
                    # The cache names the folder after its commit, so all files are of one commit.
                    self._download(file, self.folder.name)
                    return
                except errors.EntryNotFoundError as error:
                    misses.append(error)
            if unsure := [x for x in misses if isinstance(x, errors.LocalEntryNotFoundError)]:
                raise unsure[0]

    def _file(self, file: str) -> Path:
        if not (path := self.folder / file).is_file():
            raise FileNotFoundError(f"{self.name} has no {file}.")
        return path

    def _shards(self) -> list[str]:
        index = self._file(_INDEX)
        files = _read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(
            isinstance(file, str) and file == Path(file).name for file in files.values()
        ):
            raise ValueError(f"{index} must have a `weight_map` that names files beside it.")
        return sorted(set(files.values()))

    def read_tensors(self) -> dict[str, np.ndarray]:
        self._fetch_any(WEIGHTS, _INDEX)
        is_sharded = not (self.folder / WEIGHTS).is_file() and (self.folder / _INDEX).is_file()
        tensors: dict[str, np.ndarray] = {}
        for file in self._shards() if is_sharded else [WEIGHTS]:
            self._fetch_any(file)
            tensors |= read_safetensors(self._file(file))[0]
        return tensors

    def write_copy(self, folder: Path, tensors: dict[str, np.ndarray]) -> None:
        """Writes this configuration with other tensors. If that fails, no file changes."""
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as drafts:
            for file in (CONFIG, *self.config.files):
                shutil.copyfile(self.folder / file, drafts.enter_context(replacing(folder / file)))
            write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return contents
