"""Decodes TIFF pictures and stacks with tifffile."""

import math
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
    "YCBCR": ("YCbCr", 3),
    "CIELAB": ("LAB", 3),
}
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


def _colour_model(page: Any) -> tuple[Model, int]:
    name = getattr(page.photometric, "name", page.photometric)
    if name not in _MODELS:
        raise ValueError(f"its colours are of the kind {name}. Save it as RGB or grey")
    model, channels = _MODELS[name]
    bands = page.samplesperpixel - sum(x in (_PREMULTIPLIED, _STRAIGHT) for x in page.extrasamples)
    # Geographic tools store RGB as three grey bands, unless it is in 8 bits.
    if (model, bands) == ("L", 3) or (model == "YCbCr" and page.compression in _JPEG):
        return "RGB", 3
    if model == "L" and bands > 1:
        raise ValueError(
            f"it has {bands} bands, and does not say which are colours. Save one, or three as RGB"
        )
    return model, channels


def _raster(page: Any, stored: np.ndarray) -> Raster:
    """`stored` is a page's array, as tifffile shapes it."""
    model, channels = _colour_model(page)
    # Its axes are separate planes, depth, rows, columns and interleaved samples.
    planes = stored.reshape(page.shaped)[:, 0]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    samples = upright(samples, page.tags.valueof("Orientation", 1) + 0)
    kinds = enumerate(page.extrasamples, samples.shape[2] - len(page.extrasamples))
    alpha = next((i for i, kind in kinds if kind in (_PREMULTIPLIED, _STRAIGHT)), None)
    palette = None
    if model == "P":  # Its entries should have 16 bits, but some programs write 8.
        palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    return Raster(
        samples[..., :channels],
        model,
        None if alpha is None else samples[..., alpha],
        bits=page.bitspersample if page.bitspersample in range(2, 8 * stored.itemsize) else None,
        palette=palette,
        profile=page.iccprofile,
        white_is_zero=page.photometric == 0,
        premultiplied=_PREMULTIPLIED in page.extrasamples,
        lossy=page.compression in _JPEG,
    )


def _decode(page: Any) -> Raster:
    check_size(page.imagelength * page.imagedepth, page.imagewidth)
    _colour_model(page)  # It refuses hundreds of bands before they are decoded.
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    if max(ends, default=0) > page.parent.filehandle.size:
        raise CutOffError("it is cut off")
    return _raster(page, page.asarray())


def read_first(file: BinaryIO) -> Raster:
    with _open(file) as tiff:
        first = tiff.pages[0] if tiff.pages else None
        return _decode(first if first and not first.is_reduced else _pictures(tiff)[0])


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
        yield _raster(page, file.read_array(dtype, page.size))


def read_stack(file: BinaryIO) -> Iterator[Raster | Exception]:
    """Each page, or why it is damaged."""
    with _open(file) as tiff:
        pages, stated = _pictures(tiff), _stated_count(tiff)
        if tiff.series[0].is_truncated and pages[0].is_final:
            yield from _without_pages(pages[0], stated)
            return
        for page in pages:
            try:
                yield _decode(page)
            except CutOffError:
                raise
            except (ValueError, RuntimeError) as error:
                yield error
        if len(pages) < stated or _has_lost_pages(tiff):
            raise CutOffError("it is cut off")
