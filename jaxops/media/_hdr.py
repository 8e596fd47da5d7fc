"""Tone-maps high-dynamic-range pictures to sRGB, with FFmpeg's scaler."""

from typing import Any

import numpy as np

from jaxops._core.extras import require

# These numbers are those of ITU-T H.273, which FFmpeg and HEIF share.
TRANSFERS = (16, 18)  # PQ and HLG.
_SRGB_TRANSFER, _SRGB_PRIMARIES = 13, 1


def to_sdr(frame: Any) -> np.ndarray:
    """A frame of PyAV's as 8-bit RGB."""
    colours = {"dst_color_trc": _SRGB_TRANSFER, "dst_color_primaries": _SRGB_PRIMARIES}
    return frame.reformat(format="rgb24", **colours).to_ndarray()


def array_to_sdr(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    frame = require("av", "video").VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
    frame.color_trc, frame.color_primaries = transfer, primaries
    return to_sdr(frame)
