"""The masks, the JSON and the overlay of a run."""

import argparse
import os
import warnings
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path

import numpy as np

from jaxops._core.files import replacing
from jaxops.cli._track.journal import SUFFIX, Result
from jaxops.media import overlay
from jaxops.media._coco import CocoWriter
from jaxops.media._frames import Source
from jaxops.media._write import check_destination, check_distinct, write_image
from jaxops.media._write_video import CODECS, VideoWriter

_RATE = Fraction(25)  # For a folder, which has none.


def _mask_name(index: int) -> str:
    return f"{index:08}.png"


def _check_folder(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"Masks cannot go in {folder}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK):
        raise PermissionError(f"Masks cannot go in {folder}: {existing} is read-only.")


class Outputs:
    """Masks appear one by one. The other two replace their files only in `finish`."""

    def __init__(self, arguments: argparse.Namespace, names: list[str]) -> None:
        self._arguments, self._names, self._drafts = arguments, names, ExitStack()
        masks, files = arguments.masks, (arguments.json, arguments.overlay)
        self.paths = [path for path in (masks, *files) if path]
        if not self.paths:
            raise ValueError(
                "Say where the result goes with --masks DIR, --json OUT.json or --overlay OUT.mp4."
            )
        first = self.paths[0]
        self.journal = masks / SUFFIX if masks else first.with_name(f".{first.name}{SUFFIX}")
        is_named = arguments.mentions[0].name is not None
        self._folders = [masks / name if is_named else masks for name in names if masks]
        for folder in self._folders:
            _check_folder(folder)
        for path, suffixes in zip(files, ((".json",), tuple(CODECS)), strict=True):
            if path:
                check_destination(path, suffixes, will_exist=masks)
        check_distinct(arguments.source, *self._folders, *files)
        self._coco: CocoWriter | None = None
        self._video: VideoWriter | None = None

    def open(self, source: Source, size: tuple[int, int]) -> None:
        arguments, enter = self._arguments, self._drafts.enter_context
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        if arguments.json:
            self._coco = enter(closing(CocoWriter(enter(replacing(arguments.json)), self._names)))
        if arguments.overlay:
            rate = arguments.fps or source.rate or _RATE
            self._video = enter(
                closing(VideoWriter(enter(replacing(arguments.overlay)), rate, size))
            )

    def add(self, source: Source, index: int, frame: np.ndarray, result: Result) -> None:
        for folder, mask in zip(self._folders, result.masks, strict=False):
            write_image(folder / _mask_name(index), mask * np.uint8(255))
        if self._coco:
            file_name = source.files[index].name if source.files else _mask_name(index)
            self._coco.add(index, file_name, result.masks, result.scores)
        if self._video:
            self._video.add(overlay(frame, result.masks))

    def finish(self, error: BaseException | None = None) -> None:
        """With an error, the files stay as they were."""
        self._drafts.__exit__(type(error) if error else None, error, None)

    def warn_of_leftovers(self, count: int) -> None:
        for folder in self._folders:
            if (path := folder / _mask_name(count)).exists():
                warnings.warn(f"{path} and any after it are from an earlier run.", stacklevel=1)
