"""Encodes frames as a video that common players show."""

from fractions import Fraction
from pathlib import Path

import numpy as np

from jaxops._core.extras import require

CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9"}
_BT601 = 6  # FFmpeg's name for the matrix that the conversion from RGB uses.


class VideoWriter:
    def __init__(self, path: Path, rate: Fraction, size: tuple[int, int]) -> None:
        self._av = require("av", "video")
        self._container = self._av.open(f"file:{path}", "w")
        self._stream = self._container.add_stream(CODECS[path.suffix.lower()], rate, {"crf": "20"})
        # Colour is stored for each 2x2 pixels, so an odd side gets its last pixel twice.
        self._padding = (*((0, n % 2) for n in size), (0, 0))
        codec = self._stream.codec_context
        codec.height, codec.width = (n + n % 2 for n in size)
        codec.pix_fmt, codec.colorspace = "yuv420p", _BT601

    def add(self, pixels: np.ndarray) -> None:
        frame = self._av.VideoFrame.from_ndarray(np.pad(pixels, self._padding, "edge"), "rgb24")
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())
