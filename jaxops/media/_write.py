"""Writes pictures so that a file is either whole or untouched."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from jaxops._core.extras import require

LOSSLESS = (".png", ".tif", ".tiff", ".bmp")
FORMATS = (*LOSSLESS, ".jpg", ".jpeg", ".webp")


def check_destination(path: Path, suffixes: tuple[str, ...] = FORMATS) -> None:
    """Raises now for what would make `write_image` fail after the work is done."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {folder}.")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{path} cannot be written: {folder} is read-only.")


def write_image(path: Path, image: np.ndarray) -> None:
    target = path.resolve()  # Writes through a link, and does not replace it.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxops-") as folder:
        draft = Path(folder, path.name)
        require("PIL.Image", "image").fromarray(image).save(draft)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
