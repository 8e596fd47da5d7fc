"""Reserves an output for one run, and gives that run a place for its drafts."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jaxops._core.extras import require
from jaxops._core.files import writing

SUFFIX = ".jaxops-draft"


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def claim(output: Path, hidden: Path) -> Iterator[Path]:
    """Gives an empty folder for drafts. `hidden` holds that and a lock, until the run ends.

    The system releases the lock of a process that is killed, and the next run clears its drafts.
    """
    filelock, drafts = require("filelock", "video"), hidden / "files"
    with ExitStack() as stack:
        with writing(output):
            for folder in reversed([each for each in hidden.parents if not each.exists()]):
                stack.callback(remove_if_empty, folder)
            hidden.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(hidden / "lock", timeout=0))
            except filelock.Timeout:
                raise RuntimeError(
                    f"Another `jaxops track` is writing to {output}. Wait for it, or name another "
                    "output."
                ) from None
            stack.callback(shutil.rmtree, hidden, ignore_errors=True)
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir()
        yield drafts
