"""From a mask file to its labels."""

import os
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxops.media._picture import read_raster, to_picture
from jaxops.media._raster import Raster, naming
from jaxops.media._soft_mask import as_codes, is_soft, threshold

_PAINTED = 0.9  # The share of a drawn mask that is in its two colours. A photo has far less.
_MOST_OF_THE_BORDER = 0.75
_WHITE = 2**24 - 1  # As a colour's code.


def read_mask(path: str | os.PathLike) -> Int[np.ndarray, "h w"]:
    """Reads a mask file as upright int32 labels, where 0 is the background.

    A palette gives its indices, a grey file its values, and colours are numbered from 1. The one
    object of a black-and-white, soft-edged or lossy file is 1. Transparent parts are background.
    """
    with open(path, "rb") as file, naming(path):
        return np.ascontiguousarray(_labels(read_raster(file)), np.int32)


def _labels(raster: Raster) -> np.ndarray:
    values, visible = _values(raster), _visible(raster)
    if visible is not None:
        values = values * visible[..., None]
    if raster.lossy or is_soft(values, has_transparency=visible is not None):
        is_cut_out = visible is not None and not _is_painted(as_codes(values)[visible])
        return visible if visible is not None and is_cut_out else threshold(values)
    codes = as_codes(values)
    if visible is None and values.shape[2] == 3:
        visible = _off_the_paper(codes, has_palette=raster.palette is not None)
    if raster.palette is not None and _has_label_indices(raster, codes, visible):
        return raster.samples[..., 0] if visible is None else raster.samples[..., 0] * visible
    if visible is None:
        return _numbered(values)
    labels = _numbered(values * visible[..., None]).astype(np.int64)
    if _is_black_an_object(labels, visible):
        labels[visible & (labels == 0)] = labels.max() + 1
    return labels


def _numbered(values: np.ndarray) -> np.ndarray:
    codes = as_codes(values)
    if values.shape[2] == 3:
        return np.searchsorted(np.union1d(0, codes), codes)
    if codes.min() < 0 or codes.max() > np.iinfo(np.int32).max:
        raise ValueError(f"its labels run from {codes.min()} to {codes.max()}, not from 0 to 2^31")
    return codes > 0 if np.isin(codes, (0, np.iinfo(codes.dtype).max)).all() else codes


def _visible(raster: Raster) -> np.ndarray | None:
    """`None` if no part is transparent."""
    alpha = raster.alpha
    if alpha is None or alpha.min() > alpha.max() / 2:
        return None
    is_flat = alpha.dtype.kind == "u" and not (raster.lossy or is_soft(alpha[..., None]))
    # Each of several objects may be painted with an opacity of its own.
    return alpha > (0 if is_flat and not alpha.min() else alpha.max() / 2)


def _off_the_paper(codes: np.ndarray, has_palette: bool) -> np.ndarray | None:
    """All but the background, if that is a colour, as in a plot or a drawing on white."""
    border = np.concatenate([codes[0], codes[-1], codes[:, 0], codes[:, -1]])
    colours, counts = np.unique_counts(border)
    paper = colours[counts.argmax()]
    may_be_paper = paper == _WHITE if (codes == 0).any() else not has_palette
    is_paper = may_be_paper and counts.max() >= _MOST_OF_THE_BORDER * len(border)
    return codes != paper if is_paper and (codes != paper).any() else None


def _is_black_an_object(labels: np.ndarray, visible: np.ndarray) -> bool:
    """It is the background instead where it lies between the objects and the transparent part."""
    inside, outside = labels > 0, ~visible
    meet = (inside[1:] & outside[:-1]).any() or (inside[:, 1:] & outside[:, :-1]).any()
    return bool(meet) or not inside.any()


def _values(raster: Raster) -> np.ndarray:
    """Integers `[h, w, 1]` if the mask is grey, and otherwise 8-bit RGB."""
    values = raster.samples
    if values.dtype.kind == "f" and (abs(values) < 2**62).all() and (values % 1 == 0).all():
        values = values.astype(np.int64)
    is_grey = raster.model in ("L", "RGB") and (values == values[..., :1]).all()
    if is_grey and values.dtype.kind in "biu":
        return values[..., :1].view(np.uint8) if values.dtype == bool else values[..., :1]
    plain = replace(raster, alpha=None, profile=None, white_is_zero=False)
    colours = to_picture(plain)
    return colours[..., :1] if (colours == colours[..., :1]).all() else colours


def _is_painted(codes: np.ndarray) -> bool:
    """Whether nearly all are black or of one other colour."""
    counts = np.unique_counts(codes[codes > 0]).counts
    return counts.max(initial=0) + (codes == 0).sum() >= _PAINTED * codes.size


def _has_label_indices(raster: Raster, codes: np.ndarray, visible: np.ndarray | None) -> bool:
    """Programs that shrink files order a palette as they like, and may put black anywhere."""
    is_zero = raster.samples[..., 0] == 0
    if visible is not None:
        return not (is_zero & visible).any()
    is_black = codes == 0
    return not is_black.any() or (is_zero & is_black).any() or is_black.all()
