"""From an image file to the picture that a viewer shows."""

import contextlib
import io
import os
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import UInt8

from jaxops._core.extras import require
from jaxops.media import _pillow, _tiff
from jaxops.media._raster import Raster, check_size, naming

DEPTHS = (8, 10, 12, 14, 16)  # Cameras store each of these in 16 bits, without scaling it.


def read_raster(file: BinaryIO) -> Raster:
    return (_tiff if _tiff.is_tiff(file.read(4)) else _pillow).read_first(file)


def _check_range(samples: np.ndarray, white: int, slack: float = 0) -> None:
    low, high = samples.min(), samples.max()
    if np.isnan(low):
        raise ValueError("it holds values that are not numbers (NaN). Fill them in first")
    if not -slack <= low <= high <= white + slack:
        raise ValueError(
            f"it holds values from {low} to {high}, so which is white is unclear; those of its "
            f"type must be from 0 to {white}. Save it as unsigned 8 or 16 bits"
        )


def _least_depth(samples: np.ndarray) -> int:
    _check_range(samples, 2 ** DEPTHS[-1] - 1)
    highest = int(samples.max())
    return next(depth for depth in DEPTHS if highest < 2**depth)


def is_deep(raster: Raster) -> bool:
    """Whether only its values can tell which of them is white."""
    dtype = raster.samples.dtype
    return dtype.kind in "iu" and dtype.itemsize > 1 and not raster.bits and raster.model != "P"


def depth_of(raster: Raster) -> int:
    """The least of `DEPTHS` that holds the samples of a raster that `is_deep`."""
    return _least_depth(raster.samples)


def _to_8_bits(samples: np.ndarray, bits: int | None) -> np.ndarray:
    if samples.dtype == bool:
        return samples * np.uint8(255)
    if samples.dtype.kind == "f":
        _check_range(samples, 1, slack=1e-3)  # Under half a level, which rounding takes away.
        return np.rint(samples * np.float32(255)).astype(np.uint8)
    if samples.dtype.kind not in "iu":
        raise ValueError(f"it holds {samples.dtype} values. Save it as unsigned 8 or 16 bits")
    if bits and bits < 8:
        return (samples * np.uint16(255) // (2**bits - 1)).astype(np.uint8)
    if samples.dtype == np.uint8:
        return samples
    least = _least_depth(samples)  # It also refuses values out of range.
    return (samples >> (bits or least) - 8).astype(np.uint8)


def _to_srgb(image: Any, profile: bytes | None) -> Any:
    if profile and image.mode in ("L", "RGB", "CMYK"):
        cms = require("PIL.ImageCms", "image")
        with contextlib.suppress(cms.PyCMSError):  # Viewers, too, ignore a profile that is broken.
            return cms.profileToProfile(
                image, io.BytesIO(profile), cms.createProfile("sRGB"), outputMode="RGB"
            )
    return image.convert("RGB")


def to_picture(raster: Raster, depth: int | None = None) -> np.ndarray:
    """8-bit sRGB. `depth` is the number of bits that a raster which `is_deep` is taken to use."""
    pillow, (height, width, _) = require("PIL.Image", "image"), raster.samples.shape
    if raster.palette is not None:
        mode, colour = "RGB", raster.palette[raster.samples[..., 0].astype(np.uint16)]
    else:
        mode, colour = raster.model, _to_8_bits(raster.samples, raster.bits or depth)
    colour = ~colour if raster.white_is_zero else colour
    alpha = None if raster.alpha is None else _to_8_bits(raster.alpha, raster.bits)
    if alpha is not None and raster.premultiplied:
        straight = colour * np.uint16(255) // np.maximum(alpha, 1)[..., None]
        colour = straight.clip(0, 255).astype(np.uint8)
    if mode == "RGB" and not raster.profile and alpha is None:
        return np.array(colour, order="C")
    picture = _to_srgb(pillow.frombytes(mode, (width, height), colour.tobytes()), raster.profile)
    if alpha is None:
        return np.array(picture)
    page = pillow.new("RGB", picture.size, "white")
    page.paste(picture, mask=pillow.fromarray(alpha))
    return np.array(page)


def read_image(path: str | os.PathLike) -> UInt8[np.ndarray, "h w 3"]:
    """Reads an image file as upright 8-bit sRGB.

    The EXIF orientation and the colour profile are applied, transparent parts become white, and
    an animation gives its first frame. In a 16-bit file, white is the least of 8, 10, 12, 14 and
    16 bits that holds the data. Over 200 megapixels is refused before decoding.
    """
    with open(path, "rb") as file, naming(path):
        return to_picture(read_raster(file))


def as_picture(image: Any) -> np.ndarray:
    """Checks an array. An image of Pillow's is read as its file would be."""
    if hasattr(image, "getexif"):
        with naming("`image`"):
            check_size(image.height, image.width)
            return to_picture(_pillow.raster_of(image))
    array = np.asarray(image)
    expected = "`image` must be a uint8 array of shape [height, width, 3]"
    if array.dtype != np.uint8:
        got = array.dtype if hasattr(image, "dtype") else type(image).__name__
        raise TypeError(f"{expected}, got {got}. `jaxops.media.read_image` reads one from a file.")
    if array.ndim != 3 or array.shape[2] != 3 or array.size == 0:
        raise ValueError(f"{expected}, got shape {array.shape}.")
    check_size(array.shape[0], array.shape[1], "`image`")
    return array
