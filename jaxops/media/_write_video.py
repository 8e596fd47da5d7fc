"""Encodes frames as a video that common players show."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.extras import require
from jaxops.media._raster import Timing

CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9"}
_BT601 = 6  # FFmpeg's name for the matrix that the conversion from RGB uses.
_TICK = Fraction(1, 90_000)  # In seconds. It is MPEG's clock, which suits the usual frame rates.


class VideoWriter:
    """Gives each frame its own time. The first one sets the size and the pixels' aspect."""

    def __init__(self, path: Path) -> None:
        self._av = require("av", "video")
        self._codec = CODECS[path.suffix.lower()]
        self._container = self._av.open(f"file:{path}", "w")
        self._stream: Any = None
        self._durations: dict[int, int] = {}  # By timestamp, of the frames that the encoder holds.
        self._latest = -1

    def _add_stream(self, height: int, width: int, timing: Timing) -> Any:
        rate = (1 / timing.duration).limit_denominator(1001) or 1
        stream = self._container.add_stream(self._codec, rate, {"crf": "20"}, time_base=_TICK)
        codec = stream.codec_context
        codec.height, codec.width, codec.sample_aspect_ratio = height, width, timing.aspect
        if self._codec == CODECS[".webm"]:  # PyAV cannot state an aspect there, so it is applied.
            codec.width, codec.sample_aspect_ratio = 2 * max(round(width * timing.aspect / 2), 1), 1
        codec.pix_fmt, codec.colorspace = "yuv420p", _BT601
        codec.max_b_frames = 0  # With frames out of order, an MP4's length would be an estimate.
        return stream

    def add(self, pixels: np.ndarray, timing: Timing) -> None:
        # Colour is stored for each 2x2 pixels, so an odd side gets its last pixel twice.
        even = np.pad(pixels, [*((0, n % 2) for n in pixels.shape[:2]), (0, 0)], "edge")
        self._stream = self._stream or self._add_stream(len(even), even.shape[1], timing)
        frame = self._av.VideoFrame.from_ndarray(even, "rgb24")
        self._latest = max(round(timing.start / _TICK), self._latest + 1)
        frame.pts, frame.time_base = self._latest, _TICK
        self._durations[frame.pts] = round(timing.duration / _TICK)
        self._encode(frame)

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    def close(self) -> None:
        with self._container:
            if self._stream:
                self._encode(None)
