"""What an unfinished run leaves, so that it can go on. See docs/tracking.md for the format."""

import base64
import copy
import hashlib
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

from jaxops._core.files import replacing, writing
from jaxops._core.formats import VERSION_KEY, cause_of, format_version
from jaxops.cli._track.claims import remove_if_empty
from jaxops.models import Sam2, Tracker
from jaxops.models.sam2._detecting import Detector

FORMAT_VERSION = 2
SUFFIX = ".jaxops-resume"
_SECONDS_AT_RISK = 30  # If the process is killed outright.
_JOB, _LINES, _TRACKER, _PUBLISHED = "job.json", "frames.jsonl", "tracker.safetensors", "published"


@dataclass(frozen=True)
class Result:
    masks: np.ndarray
    scores: list[float]
    names: list[str]


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data, zlib.crc32(repr(array.shape).encode()))


def _differences(root: Path, folder: Path, job: dict[str, Any], model: str) -> list[str]:
    """How the job of the journal in `folder` differs."""
    try:
        earlier = dict(json.loads((folder / _JOB).read_bytes()))
    except (OSError, TypeError, ValueError):
        return [f"{_JOB}, which is damaged"]
    if format_version(folder, earlier, FORMAT_VERSION) == 1:
        # It knew the model by its name, and nothing of the frames but their checksums.
        weights = job["weights"] if earlier.get("model") == model else None
        earlier |= {"weights": weights, "frames": job["frames"], "int8": bool(earlier.get("int8"))}
    source = root / str(earlier.get("source"))
    if source.name == Path(job["source"]).name and not source.exists():  # It has been moved.
        earlier["source"] = job["source"]
    return [key for key, value in job.items() if earlier.get(key) != value]


class Journal:
    """A line for each finished frame, and the tracker as it was after one of them.

    Each job has a folder of its own in `root`, so that no run disturbs another's journal. One of
    format 1 lies in `root` itself.
    """

    def __init__(self, root: Path, job: dict[str, Any], model: str, must_match: bool) -> None:
        self._root, self._job = root, job
        self.folder = root / hashlib.sha256(json.dumps(job).encode()).hexdigest()[:16]
        folders = [folder for folder in (root, *root.glob("[!.]*")) if (folder / _TRACKER).exists()]
        unfinished = {folder: _differences(root, folder, job, model) for folder in folders}
        nearest = min(unfinished, key=lambda folder: len(unfinished[folder]), default=None)
        self._resumes = nearest is not None and not unfinished[nearest]
        if nearest and self._resumes:
            self.folder = nearest
        elif self.folder in unfinished:
            raise self._fault(f"its {_JOB} is damaged")
        elif nearest:
            change = (
                f"The unfinished run in {nearest} differs in its {', '.join(unfinished[nearest])}"
            )
            if must_match:
                raise ValueError(f"{change}. Leave out --resume to start a new run beside it.")
            warnings.warn(f"{change}, so this one starts over. Both can be resumed.", stacklevel=1)
        self._lines, self._saved = self.folder / _LINES, self.folder / _TRACKER
        self._offset, self._due = 0, time.monotonic() + _SECONDS_AT_RISK
        self._latest: Tracker | None = None
        self.resumed_at = 0

    def _fault(self, cause: str) -> ValueError:
        return ValueError(
            f"The run cannot be resumed: {cause}. To start over, delete {self.folder / _TRACKER}."
        )

    def published(self) -> str | None:
        """The fingerprint of the partial results that this job left, if it left any."""
        path = self.folder / _PUBLISHED
        return path.read_text("ascii", "replace") if self._resumes and path.exists() else None

    def note_published(self, fingerprint: str) -> None:
        with replacing(self.folder / _PUBLISHED) as draft:
            draft.write_text(fingerprint)

    def restore(self, sam: Sam2, detect: Detector | None) -> Tracker | None:
        if not self._resumes:
            return None
        try:
            tracker = sam.load_tracker(self._saved, detect=detect)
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
            if entry is None and frame is None:
                return None
            if entry is not None and frame is not None and entry["checksum"] == checksum(frame):
                bits = np.frombuffer(zlib.decompress(base64.b64decode(entry["masks"])), np.uint8)
                shape = (len(entry["scores"]), *frame.shape[:2])
                masks = np.unpackbits(bits, count=np.prod(shape)).reshape(shape)
                names = entry.get("names", self._job["names"])
                return Result(masks.astype(bool), entry["scores"], names)
        except (OSError, KeyError, TypeError, ValueError, zlib.error):
            raise self._fault(f"its record of {name} is damaged") from None
        raise self._fault(f"{name} has changed since it was tracked, or is now read differently")

    def add(self, frame: np.ndarray | None, result: Result | None, tracker: Tracker) -> None:
        if not self._offset:
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / _JOB) as draft:
                draft.write_text(json.dumps({VERSION_KEY: FORMAT_VERSION, **self._job}))
        entry = None
        if frame is not None and result is not None:
            masks = base64.b64encode(zlib.compress(np.packbits(result.masks).data)).decode()
            entry = {"checksum": checksum(frame), "scores": result.scores, "masks": masks}
            if result.names != self._job["names"]:
                entry["names"] = result.names
        with writing(self._lines), self._lines.open("ab") as file:
            file.truncate(self._offset)  # A killed run's lines may be ahead of its tracker.
            self._offset += file.write(f"{json.dumps(entry)}\n".encode())
        self._latest = copy.copy(tracker)
        if time.monotonic() > self._due:
            self.commit()

    def commit(self) -> None:
        if self._latest is not None:
            with writing(self._lines), self._lines.open("ab") as file:
                os.fsync(file.fileno())
            self._latest.save(self._saved)
            self._due = time.monotonic() + _SECONDS_AT_RISK

    def discard(self) -> None:
        """Removes this journal, and any that never got as far as a tracker to resume from."""
        for name in (_TRACKER, _LINES, _JOB, _PUBLISHED):
            (self.folder / name).unlink(missing_ok=True)
        for folder in list(self._root.glob("*")):
            if folder.is_dir() and (
                folder.name.startswith(".") or not (folder / _TRACKER).exists()
            ):
                shutil.rmtree(folder)
        remove_if_empty(self._root)
