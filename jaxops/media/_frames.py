"""From a video file, or a folder of pictures, to upright frames, one at a time."""

import itertools
import math
import os
import re
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import UInt8

from jaxops._core.extras import require
from jaxops.media._read import read_image
from jaxops.media._write import FORMATS
from jaxops.models.sam2._pictures import check_size

_PICTURES = (*FORMATS, ".avif", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".pgm", ".ppm", ".tga")
_SLACK = 3  # By how many frames a whole video may fall short of its stated duration.

Decoded: TypeAlias = np.ndarray | Exception  # A frame, or why it is damaged.


@dataclass(frozen=True)
class Source:
    """`files` is empty for a video, whose `count` is only what its header says."""

    path: Path
    files: list[Path]
    count: int | None
    rate: Fraction | None

    def name(self, index: int) -> str:
        if index < len(self.files):
            return f"frame {index} ({self.files[index]})"
        return f"frame {index} of {self.path}"

    def decode(self) -> Generator[Decoded]:
        if self.files:
            yield from map(_read_file, self.files)
        else:
            with _open_video(self.path) as container:
                yield from _read_video(container, self.path)

    def damaged(self, index: int, cause: Exception) -> str:
        return f"Cannot decode {self.name(index)}: {str(cause).rstrip('.')}."


def open_source(source: str | os.PathLike) -> Source:
    path = Path(source)
    if path.is_dir():
        files = _list_frames(path)
        return Source(path, files, len(files), None)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is neither a video file nor a folder.")
    with _open_video(path) as container:
        stream = container.streams.best("video")
        return Source(path, [], stream.frames or None, stream.average_rate or stream.guessed_rate)


def read_frames(source: str | os.PathLike) -> Iterator[UInt8[np.ndarray, "h w 3"]]:
    """The upright frames of a video file, or of a folder's pictures in natural order.

    They are decoded as they are asked for. A damaged one raises a `ValueError` that names it.
    """
    opened = open_source(source)

    def checked(index: int, frame: Decoded) -> np.ndarray:
        if isinstance(frame, Exception):
            raise ValueError(opened.damaged(index, frame)) from frame
        return frame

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


def _read_file(path: Path) -> Decoded:
    try:
        return read_image(path)
    except (OSError, ValueError) as error:
        return ValueError(str(error).removeprefix(f"{path} cannot be read: "))


def _open_video(path: Path) -> Any:
    av = require("av", "video")
    # Before PyAV 19, a title that is not UTF-8 is an error unless it is told otherwise.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # FFmpeg would take some names for addresses, and follow those in a playlist.
        container = av.open(
            f"file:{path}", container_options={"protocol_whitelist": "file"}, **lenient
        )
    except av.FFmpegError as error:
        raise ValueError(f"{path} cannot be read as a video: {error.strerror}.") from None
    stream = container.streams.best("video")
    try:
        if stream is None or stream.codec_context is None:
            raise ValueError(f"{path} holds no video that FFmpeg can decode.")
        check_size(stream.codec_context.height, stream.codec_context.width, str(path))
    except ValueError:
        container.close()
        raise
    return container


def _display_matrix(frame: Any) -> np.ndarray:
    """FFmpeg shows the pixel (x, y) at `(x, y) @ matrix`."""
    data = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if data is None else np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2]


def _upright(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    across, down = np.where(matrix.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(pixels[::down, ::across])


def _in_display_order(container: Any, stream: Any) -> Iterator[Any]:
    """PyAV's frames, with an error in the place of each that was lost."""
    av, lost = require("av", "video"), list[tuple[float, Exception]]()
    stream.codec_context.options = {"err_detect": "explode"}  # Or damage is painted over.
    try:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.FFmpegError as error:
                lost.append((packet.pts or -math.inf, ValueError(error.strerror)))
                lost.sort(key=lambda each: each[0])
                continue
            for frame in frames:
                while lost and (frame.pts is None or lost[0][0] < frame.pts):
                    yield lost.pop(0)[1]
                yield ValueError("its data is damaged") if frame.is_corrupt else frame
    except av.FFmpegError as error:
        lost.append((math.inf, ValueError(error.strerror)))
    yield from (error for _, error in lost)


def _stated_end(container: Any, stream: Any) -> float:
    """In seconds, or 0 if unknown. A container's own duration may be that of its sound."""
    if stream.duration:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0


def _read_video(container: Any, path: Path) -> Iterator[Decoded]:
    stream = container.streams.best("video")
    matrix, count, end = None, 0, math.inf
    period = 1 / float(stream.average_rate or 25)
    for frame in _in_display_order(container, stream):
        count += 1
        if isinstance(frame, Exception):
            end += period
            yield frame
            continue
        # Only once, since asking ties the frame into a cycle that waits for the collector.
        matrix = _display_matrix(frame) if matrix is None else matrix
        if frame.time is not None:
            end = frame.time + float((frame.duration or 0) * frame.time_base)
        yield _upright(frame.to_ndarray(format="rgb24"), matrix)
    if not count:
        raise ValueError(f"{path} holds no frames.")
    if end + _SLACK * period < (stated := _stated_end(container, stream)):
        warnings.warn(
            f"{path} may be cut off: it ends before frame {count}, at {end:.2f} s of {stated:.2f}.",
            stacklevel=2,
        )
