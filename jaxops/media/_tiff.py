"""Decodes TIFF pictures and stacks with tifffile."""

import math
import mmap
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from jaxops._core.extras import require
from jaxops.media._raster import CutOffError, Model, Raster, check_size, upright

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders.
# By photometric interpretation: the colour model, and its number of channels.
_MODELS: dict[str, tuple[Model, int]] = {
    "MINISWHITE": ("L", 1),
    "MINISBLACK": ("L", 1),
    "PALETTE": ("P", 1),
    "RGB": ("RGB", 3),
    "SEPARATED": ("CMYK", 4),
    "YCBCR": ("RGB", 3),
    "CIELAB": ("LAB", 3),
}
_MOST_BANDS = 16
_YCBCR = 6  # A photometric interpretation.
_JPEG = (6, 7)  # Compressions, whose decoder gives RGB.
_PREMULTIPLIED, _STRAIGHT = 1, 2  # The kinds of extra sample that are alpha.


def is_tiff(start: bytes) -> bool:
    return start.startswith(_SIGNATURES)


def _open(file: BinaryIO) -> Any:
    file.seek(0)
    return require("tifffile", "image").TiffFile(file)


def _pictures(tiff: Any) -> list[Any]:
    """The pages that are neither thumbnails nor transparency masks."""
    pages = [page.aspage() for page in tiff.pages]
    if not pages:
        raise ValueError("it is cut off, or holds no picture")
    return [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]


def _has_bands_as_columns(page: Any) -> bool:
    """Unless it takes the last axis for colours, tifffile stores `[h, w, bands]` as `h` pages."""
    if page.imagewidth > _MOST_BANDS or not page.parent.is_shaped:
        return False
    *leading, rows, _ = page.parent.series[0].shape
    return bool(leading) and min(leading[-1], rows) > _MOST_BANDS


def _colour_model(page: Any) -> tuple[Model, int]:
    name = getattr(page.photometric, "name", page.photometric)
    if name not in _MODELS:
        raise ValueError(f"its colours are of the kind {name}. Save it as RGB or grey")
    model, channels = _MODELS[name]
    bands = page.samplesperpixel - sum(x in (_PREMULTIPLIED, _STRAIGHT) for x in page.extrasamples)
    # Geographic tools store RGB as three grey bands, unless it is in 8 bits.
    if (model, bands) == ("L", 3):
        return "RGB", 3
    if model == "L" and bands == 1 and _has_bands_as_columns(page):
        bands = page.imagewidth
    if model == "L" and bands > 1:
        raise ValueError(
            f"it has {bands} bands, and does not say which are colours. Save one, or three as RGB"
        )
    return model, channels


def _rasters(page: Any, stored: np.ndarray) -> list[Raster]:
    """`stored` is a page's array. A page that is a volume has several slices."""
    # Its axes are separate planes, depth, rows, columns and interleaved samples.
    return [_raster(page, planes) for planes in stored.reshape(page.shaped).swapaxes(0, 1)]


def _raster(page: Any, planes: np.ndarray) -> Raster:
    model, channels = _colour_model(page)
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    samples = upright(samples, page.tags.valueof("Orientation"))
    kinds = enumerate(page.extrasamples, samples.shape[2] - len(page.extrasamples))
    alpha = next((i for i, kind in kinds if kind in (_PREMULTIPLIED, _STRAIGHT)), None)
    palette = None
    if model == "P":  # Its entries should have 16 bits, but some programs write 8.
        palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    return Raster(
        samples[..., :channels],
        model,
        None if alpha is None else samples[..., alpha],
        bits=page.bitspersample if page.bitspersample in range(2, 8 * planes.itemsize) else None,
        palette=palette,
        profile=page.iccprofile,
        white_is_zero=page.photometric == 0,
        premultiplied=_PREMULTIPLIED in page.extrasamples,
        lossy=page.compression in _JPEG,
    )


def _from_ycbcr(page: Any) -> np.ndarray:
    """FFmpeg writes a video's frames so. Unlike tifffile, libtiff knows their subsampling."""
    with mmap.mmap(page.parent.filehandle.fileno(), 0, access=mmap.ACCESS_READ) as data:
        rgba = require("imagecodecs", "image").tiff_decode(data, page.index, asrgb=True)
    # It has mirrored the picture by the orientation, but not turned it. This undoes that.
    return upright(rgba, (page.tags.valueof("Orientation", 1) - 1) % 4 + 1)[..., :3]


def _decode(page: Any) -> list[Raster]:
    check_size(page.imagelength * page.imagedepth, page.imagewidth)
    _colour_model(page)  # It refuses hundreds of bands before they are decoded.
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    if max(ends, default=0) > page.parent.filehandle.size:
        raise CutOffError("it is cut off")
    if page.photometric == _YCBCR and page.compression not in _JPEG:
        return [_raster(page, _from_ycbcr(page)[None])]
    return _rasters(page, page.asarray())


def read_first(file: BinaryIO) -> Raster:
    with _open(file) as tiff:
        first = tiff.pages[0] if tiff.pages else None
        return _decode(first if first and not first.is_reduced else _pictures(tiff)[0])[0]


def _stated_count(tiff: Any) -> int:
    """How many frames the stack's description gives. Raises if they are not one sequence."""
    series = tiff.series[0]
    axes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if size > 1}
    leading = {axis: size for axis, size in axes.items() if axis not in "YXS"}
    if len(leading) > 1:
        sizes = ", ".join(f"{axis} = {size}" for axis, size in leading.items())
        raise ValueError(
            f"its pages run along several axes ({sizes}), so their order in time is unclear. "
            "Save one channel of one slice as a stack"
        )
    return max(math.prod(leading.values()), (tiff.imagej_metadata or {}).get("images", 0))


def _has_lost_pages(tiff: Any) -> bool:
    """Whether the last page that was found points to another."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


def _without_pages(page: Any, count: int) -> Iterator[Raster]:
    """A stack of over 4 GB describes only its first page. The others follow that one's data."""
    check_size(page.imagelength, page.imagewidth)
    file, dtype = page.parent.filehandle, page.dtype.newbyteorder(page.parent.byteorder)
    for index in range(count):
        if file.seek(page.dataoffsets[0] + index * page.nbytes) + page.nbytes > file.size:
            raise CutOffError("it is cut off")
        yield from _rasters(page, file.read_array(dtype, page.size))


def read_stack(file: BinaryIO) -> Iterator[Raster | Exception]:
    """Each page, or why it is damaged."""
    with _open(file) as tiff:
        pages, stated = _pictures(tiff), _stated_count(tiff)
        if tiff.series[0].is_truncated and pages[0].is_final:
            yield from _without_pages(pages[0], stated)
            return
        for page in pages:
            try:
                yield from _decode(page)
            except CutOffError:
                raise
            except (ValueError, RuntimeError) as error:
                yield error
        if sum(page.imagedepth for page in pages) < stated or _has_lost_pages(tiff):
            raise CutOffError("it is cut off")
