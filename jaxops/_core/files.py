"""Writes files so that each is either whole or untouched."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` if nothing is raised."""
    target = path.resolve()  # Writes through a link, and does not replace it.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxops-") as folder:
        draft = Path(folder, path.name)
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
