"""Writes pictures so that a file is either whole or untouched."""

import os
from pathlib import Path

import numpy as np

from jaxops._core.extras import require
from jaxops._core.files import replacing
from jaxops.media._draw import colour

LOSSLESS = (".png", ".tif", ".tiff", ".bmp")
FORMATS = (*LOSSLESS, ".jpg", ".jpeg", ".webp")


def check_destination(
    path: Path, suffixes: tuple[str, ...] = FORMATS, will_exist: Path | None = None
) -> None:
    """Raises now for what would make `write_image` fail after the work is done."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder.")
    folder = path.resolve().parent
    if will_exist and will_exist.resolve().is_relative_to(folder) and not folder.exists():
        return
    if not folder.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {folder}.")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{path} cannot be written: {folder} is read-only.")


def write_image(path: Path, image: np.ndarray) -> None:
    with replacing(path) as draft:
        require("PIL.Image", "image").fromarray(image).save(draft)


def write_labels(path: Path, labels: np.ndarray) -> None:
    """Writes uint8 labels as the indices of a palette, in which 0 is black."""
    image = require("PIL.Image", "image").fromarray(labels)
    # Each round of the colours is a little darker, so that no two labels look quite the same.
    palette = [np.zeros(3), *(colour(i) * (1 - i / 400) for i in range(255))]
    image.putpalette(np.array(palette, np.uint8).tobytes())
    with replacing(path) as draft:
        image.save(draft)


def check_distinct(*paths: Path | None) -> None:
    """Raises if an output would take the place of an input, or of another output."""
    files = [path.resolve() for path in paths if path]
    if repeated := [path for path in files if files.count(path) > 1]:
        raise ValueError(f"{repeated[0]} is named twice, and would be overwritten.")
