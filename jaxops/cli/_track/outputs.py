"""The masks, the JSON and the overlay of a run, and the results that were there before it.

Earlier results stay untouched until the run is complete, and are then replaced as a whole. Where
there are none, masks appear as they are made, and a run that stops leaves what it has.
"""

import argparse
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxops._core.files import move_into_place, writing
from jaxops.cli._track import claims, journal
from jaxops.cli._track.mask_folder import MaskFolder, check_only_masks, mask_name, stamped_masks
from jaxops.cli._track.objects import Objects
from jaxops.media import overlay
from jaxops.media._coco import CocoWriter
from jaxops.media._containers import USUAL_RATE
from jaxops.media._frames import Frame, Source
from jaxops.media._raster import Timing
from jaxops.media._write import check_destination, check_distinct
from jaxops.media._write_video import CODECS, VideoWriter


def _check_folder(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"Masks cannot go in {folder}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK):
        raise PermissionError(f"Masks cannot go in {folder}: {existing} is read-only.")


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


class _DraftFile:
    """The JSON or the overlay. It is whole once it is closed, unless a write has failed."""

    def __init__(self, path: Path, draft: Path, writer: Any) -> None:
        self.path, self._draft, self._writer = path, draft, writer
        self._is_open = self._is_sound = True

    @contextmanager
    def _writing(self) -> Iterator[None]:
        was_sound, self._is_sound = self._is_sound, False
        with writing(self.path):
            yield
        self._is_sound = was_sound

    def add(self, *frame: Any) -> None:
        with self._writing():
            self._writer.add(*frame)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with self._writing():
                self._writer.close()

    def discard(self) -> None:
        with suppress(OSError):
            self.close()

    def publish(self) -> None:
        self.close()
        if self._is_sound:
            with self._writing():
                move_into_place(self._draft, self.path)
            self._is_sound = False  # The draft is gone.


class Outputs:
    """Use it within `claimed`.

    Attributes:
      holds_back: Whether there are earlier results, which only a complete run may replace.
      dropped: The earlier masks of objects that this run does not have, by folder.
    """

    def __init__(self, arguments: argparse.Namespace, objects: Objects) -> None:
        self._arguments, self._objects = arguments, objects
        masks, files = arguments.masks, (arguments.json, arguments.overlay)
        self.paths = [path for path in (masks, *files) if path]
        if not self.paths:
            raise ValueError(
                "Say where the result goes with --masks DIR, --json OUT.json or --overlay OUT.mp4."
            )
        self.journals = masks / journal.SUFFIX if masks else _beside(self.paths[0], journal.SUFFIX)
        names = objects.names if objects.are_named else [""]
        self._mask_paths = {name: masks / name for name in names if masks}
        # A detector's objects get their folders later, within this one.
        folders = list(self._mask_paths.values() or filter(None, [masks]))
        for folder in folders:
            _check_folder(folder)
        for path, suffixes in zip(files, ((".json",), tuple(CODECS)), strict=True):
            if path:
                check_destination(path, suffixes, will_exist=masks)
        check_distinct(arguments.source, *folders, *files)
        self._folders: dict[str, MaskFolder] = {}  # By their objects' names.
        self._colours = {name: number for number, name in enumerate(objects.names)}
        self._drafts = Path()
        self._coco: _DraftFile | None = None
        self._video: _DraftFile | None = None
        self.dropped: dict[Path, list[Path]] = {}
        self.holds_back = True

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. At its end, whatever has not been published is dropped."""
        arguments = self._arguments
        with ExitStack() as stack:

            def draft_file(path: Path, writer: Any, *more: Any) -> _DraftFile:
                hidden = _beside(path.resolve(), claims.SUFFIX)
                draft = stack.enter_context(claims.claim(path, hidden)) / path.name
                with writing(path):
                    file = _DraftFile(path, draft, writer(draft, *more))
                stack.callback(file.discard)
                return file

            if arguments.masks:
                self._claim_masks(stack, arguments.masks)
            if arguments.json:
                self._coco = draft_file(arguments.json, CocoWriter, self._objects.names)
            if arguments.overlay:
                self._video = draft_file(arguments.overlay, VideoWriter)
            yield

    def _claim_masks(self, stack: ExitStack, root: Path) -> None:
        def claim(folder: Path) -> Path:
            return stack.enter_context(claims.claim(folder, folder / claims.SUFFIX))

        def remove_emptied() -> None:
            for folder in self.dropped:
                claims.remove_if_empty(folder)

        stack.callback(remove_emptied)
        self._drafts = claim(root)
        for key, (name, path) in zip(self._objects.names, self._mask_paths.items(), strict=True):
            self._folders[key] = MaskFolder(path, name, claim(path) if name else self._drafts)
        own = {_identity(folder.path) for folder in self._folders.values()}
        findable = {path.name for path in root.iterdir() if self._objects.may_be_found(path.name)}
        for name in findable:
            _check_folder(root / name)
            check_only_masks(root / name)
        others = {path.name for path in root.iterdir() if path.is_dir() and not path.is_symlink()}
        for name in ("", *sorted(x for x in others | findable if (root / x).exists())):
            if _identity(root / name) not in own and (masks := stamped_masks(root / name, name)):
                self.dropped[root / name] = masks
                # A detector's objects may be too many to hold a lock for each.
                if name and name not in findable:
                    claim(root / name)

    def _folder(self, name: str) -> MaskFolder:
        if name not in self._folders:
            path, drafts = self._arguments.masks / name, self._drafts / name
            with writing(path):
                drafts.mkdir()
            self._folders[name] = MaskFolder(path, name, drafts)
        return self._folders[name]

    @property
    def _files(self) -> list[_DraftFile]:
        return [file for file in (self._coco, self._video) if file]

    def _earlier_masks(self) -> list[Path]:
        groups = [*(folder.earlier for folder in self._folders.values()), *self.dropped.values()]
        return [path for group in groups for path in group]

    def _results(self) -> list[Path]:
        """All that is there now and that a complete run would replace or remove."""
        masks = set(self._earlier_masks()).union(
            *(folder.published for folder in self._folders.values())
        )
        return [path for path in (*sorted(masks), *(x.path for x in self._files)) if path.exists()]

    def fingerprint(self) -> str:
        """Tells the partial results that a stopped run left from any that came later."""
        total = hashlib.sha256()
        for path in self._results():
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()

    def first_foreign(self) -> Path | None:
        """The first frame's file that is in the way of a mask, if the source is that long."""
        files = (file for folder in self._folders.values() for file in folder.foreign)
        return min(files, key=lambda file: file.name, default=None)

    def protect(self, inputs: Iterable[Path]) -> None:
        at_risk = {_identity(path): path for path in self._results()}
        for path in inputs:
            if path.exists() and (output := at_risk.get(_identity(path))):
                alias = "" if output == path else f", as {output}"
                raise ValueError(
                    f"{path} is an input, and would be overwritten{alias}. Copy it elsewhere, or "
                    "name another output."
                )

    def begin(self, own_fingerprint: str | None) -> None:
        """The partial results of the very run that is resumed are not earlier results."""
        is_own = own_fingerprint is not None and own_fingerprint == self.fingerprint()
        self.holds_back = bool(self._results()) and not is_own

    def _timing(self, index: int, frame: Frame) -> Timing:
        period = 1 / (self._arguments.fps or Fraction(USUAL_RATE))
        if frame.timing is None:
            return Timing(index * period, period)
        if self._arguments.fps:
            return replace(frame.timing, start=index * period, duration=period)
        return frame.timing

    def add(self, source: Source, index: int, frame: Frame, result: journal.Result) -> None:
        folders = [self._folder(name) for name in result.names if self._arguments.masks]
        for folder, mask in zip(folders, result.masks, strict=False):
            folder.add(index, mask)
        if self._coco:
            file_name = source.files[index].name if source.files else mask_name(index)
            self._coco.add(index, file_name, result.masks, result.scores, result.names)
        colours = [self._colours.setdefault(name, len(self._colours)) for name in result.names]
        if self._video:
            picture = overlay(frame.pixels, result.masks, colours)
            self._video.add(picture, self._timing(index, frame))
        if not self.holds_back:
            for folder in folders:
                folder.publish()

    @property
    def names(self) -> list[str]:
        """Of all the objects so far."""
        return list(self._colours)

    def publish_partial(self) -> list[OSError]:
        """Publishes each file that can still be finished, and gives the others' errors."""
        errors = []
        for file in self._files:
            try:
                file.publish()
            except OSError as error:
                errors.append(error)
        return errors

    def publish(self) -> None:
        for file in self._files:  # After this, nothing needs more room on the disk.
            file.close()
        for folder in self._folders.values():
            folder.publish()
        for file in self._files:
            file.publish()
        new = set[Path]().union(*(folder.published for folder in self._folders.values()))
        for path in self._earlier_masks():
            if path not in new:
                path.unlink(missing_ok=True)
