"""The version that each of jaxops' own file formats carries."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

VERSION_KEY = "jaxops_format"


def format_version(path: Path, metadata: Mapping[str, Any], latest: int) -> int | None:
    """The version of the file's format, or `None` if jaxops did not write the file."""
    if (found := metadata.get(VERSION_KEY)) is None:
        return None
    if str(found) not in map(str, range(1, latest + 1)):
        raise ValueError(
            f"{path} has format version {found!r}, but this jaxops reads versions up to {latest}. "
            "Upgrade jaxops."
        )
    return int(found)


def cause_of(error: Exception) -> str:
    """What went wrong in reading a file's contents, as part of a sentence."""
    return f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
