"""From a video, a stack, an animation or a folder of pictures to upright frames, one at a time."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
from jaxtyping import UInt8

from jaxops.media import _picture, _pillow, _tiff, _video
from jaxops.media._raster import CutOffError, Raster, Timing, cause_of, naming
from jaxops.media._write import FORMATS

_PICTURES = (*FORMATS, ".avif", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".pgm", ".ppm", ".tga")


@dataclass(frozen=True)
class Frame:
    pixels: np.ndarray
    timing: Timing | None  # A folder and a stack have none.


Decoded: TypeAlias = Frame | Exception  # A frame, or why it is damaged.


@dataclass(frozen=True)
class Source:
    """`files` is empty unless it is a folder. A video's `count` is only what its header says."""

    path: Path
    rasters: Callable[[], Generator[Raster | Exception]]
    files: tuple[Path, ...] = ()
    count: int | None = None

    def name(self, index: int) -> str:
        if index < len(self.files):
            return f"frame {index} ({self.files[index]})"
        return f"frame {index} of {self.path}"

    def damaged(self, index: int, cause: Exception) -> str:
        return f"Cannot decode {self.name(index)}: {cause_of(cause)}."

    @functools.cached_property
    def _depth(self) -> int:
        """One scale for all 16-bit frames, so that a dark one is not brightened by itself."""
        depth = _picture.DEPTHS[0]
        with contextlib.closing(self.rasters()) as rasters, contextlib.suppress(CutOffError):
            for raster in rasters:
                if isinstance(raster, Raster) and _picture.is_deep(raster):
                    with contextlib.suppress(ValueError):  # It is reported in its turn.
                        depth = max(depth, _picture.depth_of(raster))
                if depth == _picture.DEPTHS[-1]:
                    break
        return depth

    def _frame(self, raster: Raster) -> Decoded:
        depth = self._depth if _picture.is_deep(raster) else None
        try:
            return Frame(_picture.to_picture(raster, depth), raster.timing)
        except ValueError as error:
            return error

    def decode(self) -> Generator[Decoded]:
        """Raises `CutOffError` after the last whole frame of a file that is cut off."""
        count, damaged = 0, list[Exception]()
        try:
            with contextlib.closing(self.rasters()) as rasters:
                for raster in rasters:
                    if isinstance(raster, Exception):  # Held back, since a cut may be its cause.
                        damaged.append(raster)
                        continue
                    yield from damaged
                    yield self._frame(raster)
                    count, damaged = count + len(damaged) + 1, []
        except CutOffError:
            raise CutOffError(f"{self.path} is cut off: it ends before frame {count}.") from None
        if not count and not damaged:
            raise ValueError(f"{self.path} holds no frames that can be decoded.")
        yield from damaged


def open_source(source: str | os.PathLike) -> Source:
    path = Path(source)
    if path.is_dir():
        files = tuple(_list_frames(path))
        return Source(path, lambda: (_read_file(file) for file in files), files, len(files))
    if not path.is_file():
        raise FileNotFoundError(f"{path} is neither a video file nor a folder.")
    with path.open("rb") as file:
        start = file.read(16)
    if _tiff.is_tiff(start):
        return Source(path, functools.partial(_read_pages, _tiff.read_stack, path))
    if _pillow.may_be_animated(start):
        return Source(path, functools.partial(_read_pages, _pillow.read_animation, path))
    with _video.open_video(path) as container:
        count = container.streams.best("video").frames or None
    return Source(path, functools.partial(_video.read_video, path), count=count)


def read_frames(source: str | os.PathLike) -> Iterator[UInt8[np.ndarray, "h w 3"]]:
    """The upright frames of a video, a TIFF stack, an animation, or a folder in natural order.

    They are decoded as they are asked for. A damaged one raises a `ValueError` that names it, and
    so does the end of a file that is cut off.
    """
    opened = open_source(source)

    def checked(index: int, frame: Decoded) -> np.ndarray:
        if isinstance(frame, Exception):
            raise ValueError(opened.damaged(index, frame)) from frame
        return frame.pixels

    return itertools.starmap(checked, enumerate(opened.decode()))


def _natural(path: Path) -> tuple[str | int, ...]:
    parts = re.split(r"(\d+)", path.stem.casefold())
    return tuple(int(part) if position % 2 else part for position, part in enumerate(parts))


def _list_frames(folder: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in _PICTURES and not path.name.startswith(".") and not path.is_dir()
    ]
    if not files:
        raise ValueError(f"{folder} holds no pictures, such as .jpg or .png files.")
    files.sort(key=_natural)
    for first, second in itertools.pairwise(files):
        if _natural(first) == _natural(second):
            raise ValueError(
                f"{first} and {second.name} are named as the same frame. Move one of them away."
            )
    return files


def _read_file(path: Path) -> Raster | Exception:
    try:
        with path.open("rb") as file, naming(path):
            return _picture.read_raster(file)
    except (OSError, ValueError) as error:
        return ValueError(str(error).removeprefix(f"{path} cannot be read: "))


def _read_pages(
    read: Callable[[BinaryIO], Iterator[Raster | Exception]], path: Path
) -> Generator[Raster | Exception]:
    with path.open("rb") as file, naming(path, CutOffError):
        yield from read(file)
