"""What a decoder gives, before it is read as a picture or as a mask."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

MAX_PIXELS = 200_000_000

Model: TypeAlias = Literal["L", "P", "RGB", "CMYK", "LAB"]  # As Pillow names them.

# For each EXIF orientation: whether rows become columns, and then the step down and across.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class Timing:
    """When a frame shows, in seconds from the first one, and its pixels' width over height."""

    start: Fraction
    duration: Fraction
    aspect: Fraction = Fraction(1)


@dataclass(frozen=True)
class Raster:
    """An image's samples as they are stored, but upright.

    Attributes:
      samples: `[h, w, channels]`, without alpha. Those of "P" are indices into `palette`.
      bits: How many bits a sample uses, where the file says that it is not its whole dtype.
      palette: `[entries, 3]`, in 8 bits.
      profile: An ICC profile.
      white_is_zero: Whether the grey levels run from white to black.
      premultiplied: Whether the colours have been multiplied by alpha.
      lossy: Whether compression is known to have changed the samples.
      timing: Of a frame from a video or an animation.
    """

    samples: np.ndarray
    model: Model
    alpha: np.ndarray | None = None
    bits: int | None = None
    palette: np.ndarray | None = None
    profile: bytes | None = None
    white_is_zero: bool = False
    premultiplied: bool = False
    lossy: bool = False
    timing: Timing | None = None


class CutOffError(ValueError):
    """A file ends before its last frame."""


def upright(array: np.ndarray, orientation: object) -> np.ndarray:
    """As viewers do, this ignores an EXIF orientation that is not from 1 to 8."""
    text = str(orientation[0] if isinstance(orientation, tuple) and orientation else orientation)
    number = int(text) if text.isdecimal() else 1
    transposes, down, across = _ORIENTATIONS.get(number, (False, 1, 1))
    return (array.swapaxes(0, 1) if transposes else array)[::down, ::across]


def split_alpha(samples: np.ndarray, has_alpha: bool) -> tuple[np.ndarray, np.ndarray | None]:
    return (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)


def check_size(height: int, width: int, name: str = "it") -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(
            f"{name} is {width} x {height} pixels, over the limit of "
            f"{MAX_PIXELS // 10**6} megapixels. Scale it down first."
        )


def cause_of(error: Exception) -> str:
    return (str(error) or type(error).__name__).rstrip(".")


@contextlib.contextmanager
def naming(path: object, *kept: type[Exception]) -> Iterator[None]:
    """Decoders raise whatever they run into, and mostly without the file's name."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (ImportError, MemoryError, *kept)):
            raise
        raise ValueError(f"{path} cannot be read: {cause_of(error)}.") from error
