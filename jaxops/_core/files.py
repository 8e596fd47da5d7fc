"""Writes files so that each is either whole or untouched."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Puts `path` in the system's errors, which name a hidden draft or, on a full disk, nothing."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def move_into_place(draft: Path, path: Path) -> None:
    target = path.resolve()  # Writes through a link, and does not replace it.
    if target.exists():
        shutil.copymode(target, draft)
    draft.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` if nothing is raised."""
    beside = path.resolve().parent
    with writing(path), tempfile.TemporaryDirectory(dir=beside, prefix=".jaxops-") as folder:
        draft = Path(folder, path.name)
        yield draft
        move_into_place(draft, path)
