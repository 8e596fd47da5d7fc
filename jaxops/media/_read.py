"""From an image file to the picture that a viewer shows."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8

from jaxops._core.extras import require
from jaxops.models.sam2._pictures import check_size

_limit_lock = threading.Lock()


@contextlib.contextmanager
def _without_pillows_limit(pillow: Any) -> Iterator[None]:
    """Pillow's own limit is a global, and lower than ours."""
    with _limit_lock:
        limit, pillow.MAX_IMAGE_PIXELS = pillow.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            pillow.MAX_IMAGE_PIXELS = limit


def _to_8_bits(pillow: Any, image: Any, path: object) -> Any:
    """Scales deep grey images, which Pillow's `convert` would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"{path} holds values from {values.min()} to {values.max()}, so which is white is "
            f"unclear; those of its type must be from 0 to {white}. Save it as 8 or 16 bits."
        )
    grey = np.rint(values * 255) if image.mode == "F" else values >> 8
    result = pillow.fromarray(grey.astype(np.uint8))
    if "transparency" in image.info:
        result.putalpha(pillow.fromarray(values != image.info["transparency"]))
    return result


def _to_srgb(image: Any, profile: bytes | None) -> Any:
    colour = image.convert("L" if image.mode == "LA" else "RGB") if image.mode != "CMYK" else image
    if profile:
        cms = require("PIL.ImageCms", "image")
        source = image if image.mode == "L" else colour
        with contextlib.suppress(cms.PyCMSError):  # Viewers, too, ignore a profile that is broken.
            return cms.profileToProfile(
                source, io.BytesIO(profile), cms.createProfile("sRGB"), outputMode="RGB"
            )
    return colour.convert("RGB")


def read_image(path: str | os.PathLike) -> UInt8[np.ndarray, "h w 3"]:
    """Reads an image file as upright 8-bit sRGB.

    The EXIF orientation and the colour profile are applied, transparent parts become white, and
    an animation gives its first frame. Over 200 megapixels is refused before decoding.
    """
    pillow = require("PIL.Image", "image")
    require("pillow_heif", "image").register_heif_opener()
    with open(path, "rb") as file, _without_pillows_limit(pillow):
        with _naming(path):
            image = pillow.open(file)
        check_size(image.height, image.width, str(path))
        with _naming(path):
            image.load()
            require("PIL.ImageOps", "image").exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    image = _to_8_bits(pillow, image, path)
    if not image.has_transparency_data:
        return np.array(_to_srgb(image, profile))
    image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    page = pillow.new("RGB", image.size, "white")
    page.paste(_to_srgb(image, profile), mask=image.getchannel("A"))
    return np.array(page)


@contextlib.contextmanager
def _naming(path: object) -> Iterator[None]:
    """Pillow's decoders raise many kinds of error, most without the file's name."""
    try:
        yield
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        unknown = type(error).__name__ == "UnidentifiedImageError"
        cause = "it is not in a known image format" if unknown else str(error)
        raise ValueError(f"{path} cannot be read: {cause}.") from error
