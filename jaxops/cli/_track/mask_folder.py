"""A folder of one object's masks, among which a user may keep other files."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.extras import require
from jaxops._core.files import writing

# A text chunk in each PNG, whose value is the object's name. It is empty if the object has none.
_STAMP = "jaxops track"
_MOST_SKIPPED = 3  # Frames in a row, among masks that have no stamp.


def mask_name(index: int) -> str:
    return f"{index:08}.png"


def not_a_mask(file: Path) -> FileExistsError:
    return FileExistsError(
        f"{file} is not a mask from `jaxops track`, and would be overwritten. Move it, or name "
        "another folder with --masks."
    )


def _numbered(folder: Path) -> list[Path]:
    files = folder.iterdir() if folder.exists() else ()
    return sorted(path for path in files if re.fullmatch(r"[0-9]{8}\.png", path.name))


def _open(path: Path) -> Any:
    return require("PIL.PngImagePlugin", "video").PngImageFile(path)


def _stamp(path: Path) -> str | None:
    try:
        with _open(path) as image:
            return image.info.get(_STAMP)
    except (OSError, SyntaxError, ValueError):
        return None


def _is_black_and_white(path: Path) -> bool:
    """As the masks of the first release are, which have no stamp."""
    try:
        with _open(path) as image:
            return image.mode == "L" and not any(image.histogram()[1:-1])
    except (OSError, SyntaxError, ValueError):
        return False


def stamped_masks(folder: Path, name: str) -> list[Path]:
    """The masks that were written for the object of that name, and not copied from another's."""
    try:
        return [path for path in _numbered(folder) if _stamp(path) == name]
    except PermissionError:
        return []


def check_only_masks(folder: Path) -> None:
    """For an object that a detector may find on any frame."""
    if foreign := next((path for path in _numbered(folder) if _stamp(path) != folder.name), None):
        raise not_a_mask(foreign)


class MaskFolder:
    """New masks wait among the drafts until they are published.

    Attributes:
      earlier: The masks that were there.
      foreign: Files that are named as masks, but are something else. They must stay.
    """

    def __init__(self, path: Path, name: str, drafts: Path) -> None:
        self.path, self._name, self._drafts = path, name, drafts
        self.earlier, self.foreign = list[Path](), list[Path]()
        reach = 0  # A run's masks start at frame 0, so one that stands apart is a user's own.
        for file in _numbered(path):
            follows = int(file.stem) <= reach
            if is_mask := _stamp(file) is not None or (follows and _is_black_and_white(file)):
                reach = int(file.stem) + 1 + _MOST_SKIPPED
            (self.earlier if is_mask else self.foreign).append(file)
        self._waiting, self.published = list[str](), set[Path]()

    def add(self, index: int, mask: np.ndarray) -> None:
        stamp = require("PIL.PngImagePlugin", "video").PngInfo()
        stamp.add_text(_STAMP, self._name)
        image = require("PIL.Image", "video").fromarray(mask * np.uint8(255))
        with writing(self.path / (file := mask_name(index))):
            image.save(self._drafts / file, pnginfo=stamp)
        self._waiting.append(file)

    def publish(self) -> None:
        for file in self._waiting:
            with writing(self.path / file):
                self.path.mkdir(exist_ok=True)
                self.published.add((self._drafts / file).replace(self.path / file))
        self._waiting.clear()
