"""Decodes video files with PyAV."""

import bisect
import math
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.extras import require
from jaxops.media import _hdr
from jaxops.media._containers import USUAL_RATE, Extent, has_timestamps, is_cut_off
from jaxops.media._raster import CutOffError, Raster, Timing, check_size

_HIGHEST_RATE = 480  # A stream that states more is giving its clock's rate.


def open_video(path: Path) -> Any:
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


class _Decoder:
    """Gives PyAV's frames in the order of display, and an error in the place of each lost one."""

    def __init__(self, codec: Any, trusts_timestamps: bool) -> None:
        self._codec, self._has_timestamps = codec, trusts_timestamps
        codec.options = {"err_detect": "explode"}  # Without this, damage is painted over.
        self._lost = list[tuple[float, Exception]]()  # With their timestamps, earliest first.
        self._first_key: float | None = None
        self._next_by = -math.inf  # A frame that is later than this may not be the next one.

    def feed(self, packet: Any) -> Iterator[Any]:
        stamp = -math.inf if packet.pts is None else packet.pts
        if self._first_key is None and packet.is_keyframe:
            self._first_key = stamp
        try:
            frames = self._codec.decode(packet)
        except require("av", "video").FFmpegError as error:
            # A clip that was cut without encoding it again may start with frames that refer to
            # what was cut away. Players skip them, so they are not damage.
            if self._first_key is not None and stamp >= self._first_key and not packet.is_discard:
                self.lose(stamp, error)
        else:
            for frame in frames:
                yield from self._up_to(frame)

    def lose(self, stamp: float, error: Any) -> None:
        bisect.insort(self._lost, (stamp, ValueError(error.strerror)), key=lambda each: each[0])

    def _up_to(self, frame: Any) -> Iterator[Any]:
        lost = self._lost
        while lost and (frame.pts is None or lost[0][0] < frame.pts):
            yield lost.pop(0)[1]
        had_error = bool(lost) and lost[0][0] == frame.pts and bool(lost.pop(0))
        # H.264 also reports an error when a whole frame releases one that was cut away. It marks
        # the frames that are really damaged.
        is_damaged = frame.is_corrupt or (had_error and self._codec.name != "h264")
        yield ValueError("its data is damaged") if is_damaged else frame
        if self._has_timestamps and frame.pts is not None:
            self._next_by = frame.pts + 1.5 * (frame.duration or 0)

    def finish(self, was_cut: bool) -> Iterator[Any]:
        """The frames that the codec still holds. Those between them may be lost to a cut."""
        try:
            for frame in self._codec.decode(None):
                if was_cut and (frame.pts or 0) > self._next_by:
                    break
                yield from self._up_to(frame)
        except require("av", "video").FFmpegError as error:
            self.lose(math.inf, error)
        if was_cut:
            raise CutOffError("it is cut off")
        yield from (error for _, error in self._lost)


def _decode(path: Path, container: Any, stream: Any) -> Iterator[Any]:
    decoder = _Decoder(stream.codec_context, has_timestamps(container))
    extents, ends_within_packet = [Extent() for _ in container.streams], False
    try:
        for packet in filter(lambda packet: packet.size, container.demux()):
            extents[packet.stream.index].add(packet)
            ends_within_packet = packet.is_corrupt
            if packet.stream.index == stream.index:
                yield from decoder.feed(packet)
    except require("av", "video").FFmpegError as error:
        decoder.lose(math.inf, error)
    yield from decoder.finish(ends_within_packet or is_cut_off(path, container, stream, extents))


def _display_matrix(frame: Any) -> np.ndarray:
    """FFmpeg shows the pixel (x, y) at `(x, y) @ matrix`."""
    data = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if data is None else np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2]


def _upright(
    samples: np.ndarray, aspect: Fraction, matrix: np.ndarray
) -> tuple[np.ndarray, Fraction]:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        samples, aspect, matrix = samples.swapaxes(0, 1), 1 / aspect, matrix[::-1]
    across, down = np.where(matrix.diagonal() < 0, -1, 1)
    return samples[::down, ::across], aspect


def _samples(frame: Any) -> np.ndarray:
    if frame.color_trc in _hdr.TRANSFERS:
        return _hdr.to_sdr(frame)
    # As in a picture, 16 bits from an instrument may hold data of fewer.
    if frame.format.name.startswith("gray16"):
        return frame.to_ndarray(format="gray16le")[..., None]
    if frame.format.name.startswith(("rgb48", "gbrp16")):
        return frame.to_ndarray(format="rgb48le")
    return frame.to_ndarray(format="rgb24")


class _Clock:
    """Turns timestamps into times that start at 0 and rise, as not every file's do."""

    def __init__(self, container: Any, stream: Any) -> None:
        rates = (stream.guessed_rate, stream.average_rate)
        rate = next((each for each in rates if each and each <= _HIGHEST_RATE), USUAL_RATE)
        self._period, self._time_base = 1 / Fraction(rate), Fraction(stream.time_base)
        self._has_timestamps = has_timestamps(container)
        self._origin: Fraction | None = None
        self._start: Fraction | None = None
        self._latest = -math.inf

    def time_of(self, frame: Any) -> tuple[Fraction, Fraction]:
        """The frame's start and duration. Ask for each frame in turn."""
        if self._has_timestamps and frame.pts is not None:
            # A file that was copied from an AVI gives the times of decoding as those of display.
            if frame.pts < self._latest:
                self._has_timestamps, self._origin = False, None
            self._latest = frame.pts
        stamp = frame.pts if self._has_timestamps else frame.dts
        start = Fraction(0) if self._start is None else self._start + self._period
        if stamp is not None:
            time = stamp * self._time_base
            if self._origin is None or time - self._origin <= (self._start or 0):
                self._origin = time - start
            start = time - self._origin
        self._start = start
        stated = (frame.duration or 0) * self._time_base
        return start, stated if stated * _HIGHEST_RATE >= 1 else self._period


def read_video(path: Path) -> Generator[Raster | Exception]:
    """Each frame, or why it is damaged."""
    with open_video(path) as container:
        stream = container.streams.best("video")
        clock, matrix = _Clock(container, stream), None
        for frame in _decode(path, container, stream):
            if isinstance(frame, Exception):
                yield frame
                continue
            # Only once, since asking ties the frame into a cycle that waits for the collector.
            matrix = _display_matrix(frame) if matrix is None else matrix
            stored = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
            try:
                samples, aspect = _upright(_samples(frame), Fraction(stored), matrix)
            except require("av", "video").FFmpegError:
                raise ValueError(
                    f"{path} has a colour space that FFmpeg cannot convert to RGB. Encode it again "
                    "as BT.709."
                ) from None
            timing = Timing(*clock.time_of(frame), aspect)
            yield Raster(samples, "L" if samples.shape[2] == 1 else "RGB", timing=timing)
