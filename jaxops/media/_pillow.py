"""Decodes pictures and animations with Pillow."""

import contextlib
import struct
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np

from jaxops._core.extras import require
from jaxops.media import _hdr
from jaxops.media._raster import Model, Raster, Timing, check_size, split_alpha, upright

_ORIENTATION_TAG = 0x0112
_LOSSY = ("JPEG", "MPO", "AVIF", "HEIF")
_ANIMATIONS = ("GIF", "PNG", "WEBP")
_DEFAULT_DELAY = 100  # In ms. Browsers show a frame that states none for this long.
_NOT_THIS_FORMAT = (SyntaxError, IndexError, TypeError, struct.error)
# The modes whose samples are taken as they are, and their colour models. Others are converted.
_MODELS: dict[str, Model] = {"1": "L", "L": "L", "LA": "L", "I": "L", "F": "L", "P": "P"}
_MODELS |= {"RGB": "RGB", "RGBA": "RGB", "CMYK": "CMYK"}


def _open(file: BinaryIO) -> Any:
    """Opens the file with the plugin for its format.

    `Image.open` would apply Pillow's size limit, which is lower than ours. That limit is shared by
    the whole process, so it must not be lifted.
    """
    pillow = require("PIL.Image", "image")
    require("pillow_heif", "image").register_heif_opener()
    pillow.init()
    file.seek(0)
    start = file.read(16)
    for factory, accepts in map(pillow.OPEN.get, pillow.ID):
        with contextlib.suppress(*_NOT_THIS_FORMAT):
            if accepts is None or ((answer := accepts(start)) and not isinstance(answer, str)):
                file.seek(0)
                return factory(file, "")
    raise ValueError("it is not in a known image format")


def _orientation(image: Any) -> object:
    """Only this tag is read, so that a fault in another does no harm."""
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except (*_NOT_THIS_FORMAT, ValueError):
        return None


def _deep_colour(image: Any, file: BinaryIO) -> np.ndarray | None:
    """The samples of a file whose colour Pillow would cut to 8 bits."""
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.mode == "RGB":
        if (
            image.tile[0].args[-1] < 2**16 - 1
        ):  # The file states its white, and Pillow scales by it.
            return None
        file.seek(image.tile[0].offset)
        return np.frombuffer(file.read(), ">u2", 3 * image.height * image.width).reshape(
            image.height, image.width, 3
        )
    codecs = require("imagecodecs", "image")
    if image.format == "PNG" and image.mode != "I;16" and ";16" in image.tile[0].args:
        decode = codecs.png_decode
    elif image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        decode = codecs.jpeg2k_decode
    else:
        return None
    image.load()  # It reads the tags that follow the pixels.
    file.seek(0)
    return decode(file.read())


def raster_of(image: Any) -> Raster:
    """The current frame of a Pillow image."""
    image.load()
    orientation, palette = _orientation(image), None
    model = _MODELS.get(image.mode.partition(";")[0])
    plain = image if model else image.convert("RGBA" if image.has_transparency_data else "RGB")
    stored = upright(np.atleast_3d(np.asarray(plain)), orientation)
    samples, alpha = split_alpha(stored, plain.mode.endswith("A"))
    if model == "P":
        colours = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        palette = np.pad(colours, ((0, 256 - len(colours)), (0, 0)))
    if alpha is None and image.has_transparency_data:  # One colour, or entries of the palette.
        if samples.itemsize > 1:
            alpha = samples[..., 0] != image.info["transparency"]
        else:
            alpha = upright(np.asarray(image.convert("RGBA").getchannel("A")), orientation)
    colour = image.info.get("nclx_profile") or {}  # HEIF's own description of its colours.
    if model == "RGB" and (transfer := colour.get("transfer_characteristics")) in _hdr.TRANSFERS:
        samples = _hdr.array_to_sdr(samples, transfer, colour["color_primaries"])
    return Raster(
        samples,
        model or "RGB",
        alpha,
        palette=palette,
        profile=image.info.get("icc_profile"),
        lossy=image.format in _LOSSY,
    )


def read_first(file: BinaryIO) -> Raster:
    image = _open(file)
    check_size(image.height, image.width)
    if image.format == "WEBP":  # Pillow does not say whether it has the lossless kind of chunk.
        file.seek(0)
        return replace(raster_of(image), lossy=b"VP8L" not in file.read())
    if (deep := _deep_colour(image, file)) is None:
        return raster_of(image)
    samples, alpha = split_alpha(upright(deep, _orientation(image)), deep.shape[2] % 2 == 0)
    model: Model = "L" if samples.shape[2] == 1 else "RGB"
    return Raster(samples, model, alpha, profile=image.info.get("icc_profile"))


def may_be_animated(start: bytes) -> bool:
    """Whether a file that starts with these 16 bytes is in one of Pillow's animation formats."""
    pillow = require("PIL.Image", "image")
    pillow.init()
    return any(pillow.OPEN[name][1](start) is True for name in _ANIMATIONS)


def read_animation(file: BinaryIO) -> Iterator[Raster]:
    image, start = _open(file), Fraction(0)
    if not image.is_animated:
        yield read_first(file)
        return
    check_size(image.height, image.width)
    frames = require("PIL.ImageSequence", "image").Iterator(image)
    if image.info.get("default_image"):  # What a viewer shows if it cannot play an animated PNG.
        next(frames)
    for frame in frames:
        raster = raster_of(frame)
        duration = Fraction(frame.info.get("duration") or _DEFAULT_DELAY) / 1000
        yield replace(raster, timing=Timing(start, duration))
        start += duration
