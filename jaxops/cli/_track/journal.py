"""What an unfinished run leaves, so that it can go on. See docs/tracking.md for the format."""

import base64
import copy
import json
import os
import shutil
import time
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.files import replacing
from jaxops.checkpoint._files import VERSION_KEY, cause_of, has_format
from jaxops.models import Sam2, Tracker

FORMAT_VERSION = 1
SUFFIX = ".jaxops-resume"
_SECONDS_AT_RISK = 30  # If the process is killed outright.


@dataclass(frozen=True)
class Result:
    masks: np.ndarray
    scores: list[float]


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data, zlib.crc32(repr(array.shape).encode()))


class Journal:
    """A line for each finished frame, and the tracker as it was after one of them."""

    def __init__(self, folder: Path, job: dict[str, Any], must_match: bool) -> None:
        self.folder, self._job = folder, {VERSION_KEY: FORMAT_VERSION, **job}
        self._lines, self._saved = folder / "frames.jsonl", folder / "tracker.safetensors"
        self._resumes = self._saved.exists() and self._is_same_job(must_match)
        self._offset, self._due = 0, time.monotonic() + _SECONDS_AT_RISK
        self._latest: Tracker | None = None
        self.resumed_at = 0

    def _fault(self, cause: str) -> ValueError:
        return ValueError(
            f"The run cannot be resumed: {cause}. To start over, delete {self.folder}."
        )

    def _is_same_job(self, must_match: bool) -> bool:
        try:
            earlier = dict(json.loads((self.folder / "job.json").read_bytes()))
        except (OSError, TypeError, ValueError):
            raise self._fault("its job.json is damaged") from None
        has_format(self.folder, earlier, FORMAT_VERSION)
        changed = ", ".join(key for key, value in self._job.items() if earlier.get(key) != value)
        if changed and must_match:
            raise self._fault(f"it differs in its {changed}")
        if changed:
            warnings.warn(
                f"Starting over: the unfinished run differs in its {changed}.", stacklevel=1
            )
        return not changed

    def restore(self, sam: Sam2) -> Tracker | None:
        if not self._resumes:
            return None
        try:
            tracker = sam.load_tracker(self._saved)
        except ValueError as error:
            raise self._fault(cause_of(error)) from None
        self.resumed_at = tracker.index
        return tracker

    def replay(self, frame: np.ndarray | None, name: str) -> Result | None:
        """The next finished frame's result, or `None` if it was skipped."""
        try:
            with self._lines.open("rb") as file:
                file.seek(self._offset)
                entry, self._offset = json.loads(file.readline()), file.tell()
            if entry is None:
                return None
            if frame is not None and entry["checksum"] == checksum(frame):
                bits = np.frombuffer(zlib.decompress(base64.b64decode(entry["masks"])), np.uint8)
                shape = (len(entry["scores"]), *frame.shape[:2])
                masks = np.unpackbits(bits, count=np.prod(shape)).reshape(shape)
                return Result(masks.astype(bool), entry["scores"])
        except (OSError, KeyError, TypeError, ValueError, zlib.error):
            raise self._fault(f"its record of {name} is damaged") from None
        raise self._fault(f"{name} has changed since it was tracked")

    def add(self, frame: np.ndarray | None, result: Result | None, tracker: Tracker) -> None:
        if not self._offset:
            self.discard()
            self.folder.mkdir(parents=True)
            with replacing(self.folder / "job.json") as draft:
                draft.write_text(json.dumps(self._job))
        entry = None
        if frame is not None and result is not None:
            masks = base64.b64encode(zlib.compress(np.packbits(result.masks).data)).decode()
            entry = {"checksum": checksum(frame), "scores": result.scores, "masks": masks}
        with self._lines.open("ab") as file:
            file.truncate(self._offset)  # A killed run's lines may be ahead of its tracker.
            self._offset += file.write(f"{json.dumps(entry)}\n".encode())
        self._latest = copy.copy(tracker)
        if time.monotonic() > self._due:
            self.commit()

    def commit(self) -> None:
        if self._latest is not None:
            with self._lines.open("ab") as file:
                os.fsync(file.fileno())
            self._latest.save(self._saved)
            self._due = time.monotonic() + _SECONDS_AT_RISK

    def discard(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)
