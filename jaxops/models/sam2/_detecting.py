"""A tracker that asks a detector what to follow. docs/detection.md has its rules."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxops._core.selection import Implementation, scope
from jaxops.media._picture import as_picture
from jaxops.models.sam2 import _pictures
from jaxops.models.sam2._network import Network, decode_choices
from jaxops.models.sam2._prompts import Prompt
from jaxops.models.sam2._roster import Roster
from jaxops.models.sam2._tracker import Masks, Tracker
from jaxops.models.sam2._tracker_file import Progress

Detector: TypeAlias = Callable[[np.ndarray], Any]

_UNLABELLED = "object"
_SAME = 0.5  # The overlap from which a detection is an object that is already followed.
_DUPLICATE = 0.8  # The IoU from which two objects are following one thing.
# An object that comes out of hiding may be detected this many frames before SAM 2 knows it again.
_GRACE = 4


def _read_detections(found: Any, size: tuple[int, ...]) -> list[tuple[np.ndarray, str]]:
    """Each box that has some of its area in a picture of `size`, and its label."""
    try:
        boxes = np.asarray(getattr(found, "boxes", found), np.float64)
    except (TypeError, ValueError):
        boxes = np.zeros(1)
    boxes = boxes if boxes.size else np.zeros((0, 4))
    labels = getattr(found, "labels", [_UNLABELLED] * (boxes.size // 4))
    if boxes.shape != (len(labels), 4) or not np.isfinite(boxes).all():
        raise ValueError(
            "`detect` must give finite boxes (x0, y0, x1, y1) of shape [n, 4], or an object with "
            f"such `boxes` and a label for each in `labels`; got {found!r}."
        )
    usable = np.flatnonzero(_pictures.has_area(boxes, size))
    return [(boxes[i], str(labels[i])) for i in usable]


def _overlap(a: np.ndarray, b: np.ndarray, of_smaller: bool = False) -> float:
    """The IoU of two masks, or else the share of the smaller that they have in common."""
    common, *areas = (int(np.count_nonzero(x)) for x in (a & b, a, b))
    return common / max(min(areas) if of_smaller else sum(areas) - common, 1)


class DetectingTracker(Tracker):
    def __init__(
        self, sam: Network, progress: Progress, implementation: Implementation, detect: Detector
    ) -> None:
        if not callable(detect):
            raise TypeError(f"`detect` must be a function from a frame to boxes, got {detect!r}.")
        super().__init__(sam, progress, implementation)
        self._detect = detect

    @property
    def _roster(self) -> Roster:
        assert self._progress.roster is not None
        return self._progress.roster

    @_roster.setter
    def _roster(self, roster: Roster) -> None:
        self._progress = replace(self._progress, roster=roster)

    def remove(self, name: str) -> None:
        super().remove(name)
        self._roster = self._roster.without(name)

    def step(self, frame: ArrayLike, prompts: Mapping[str, Prompt] | None = None) -> Masks:
        frame, before = as_picture(frame), (self._progress, self._latest)
        try:
            is_due = self._roster.time % self._roster.every == 0 or self._roster.waiting
            found = _read_detections(self._detect(frame), frame.shape[:2]) if is_due else None
            masks = super().step(frame, prompts)
            self._retire()
            if found is not None:
                masks |= self._admit(found)
            self._roster = replace(self._roster, time=self._roster.time + 1)
        except BaseException:
            self._progress, self._latest = before
            raise
        return {name: masks[name] for name in self.names}

    def _small_masks(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(out.logits)[0] > 0 for name, out in self.outputs.items()}

    def _retire(self) -> None:
        """An object counts as gone while it is hidden, or duplicates an older one."""
        roster, shown = self._roster, dict[str, np.ndarray]()
        for name, mask in self._small_masks().items():
            if mask.any() and all(_overlap(mask, older) < _DUPLICATE for older in shown.values()):
                shown[name] = mask
        seen = {name: roster.time if name in shown else last for name, last in roster.seen.items()}
        self._roster = replace(roster, seen=seen)
        for name, last in seen.items():
            if roster.time - last > roster.patience:
                self.remove(name)

    def _segment(self, box: np.ndarray) -> np.ndarray:
        """The small mask of a box on the latest frame."""
        assert self._latest is not None
        (index, latest), side = self._latest, self._progress.settings.size
        with scope(self._implementation):
            self._latest = index, (frame := self._encoded(latest))
            prompt = _pictures.to_model(Prompt(box=box), frame.size, side)
            (out,) = decode_choices(self._packed, frame.features, prompt, (False,))
        return np.asarray(out.logits)[0] > 0

    def _admit(self, found: list[tuple[np.ndarray, str]]) -> Masks:
        """Adds an object for each detection that none accounts for."""
        known, masks, waiting = self._small_masks(), Masks(), dict[str, int]()
        for box, label in found:
            roster, mask = self._roster, self._segment(box)
            # A part counts as its whole only under one label: a tie is not the person who wears it.
            if not mask.any() or any(
                _overlap(mask, other, roster.labels.get(name) == label) >= _SAME
                for name, other in known.items()
            ):
                continue
            since, hidden = roster.waiting.get(label, roster.time), roster.hidden()
            if roster.time < since + _GRACE and label in map(roster.labels.get, hidden):
                waiting[label] = since
                continue
            if len(roster.labels) >= roster.limit:
                if not hidden:
                    warnings.warn(
                        f"The tracker follows its limit of {roster.limit} objects, and leaves "
                        "further ones out.",
                        stacklevel=3,
                    )
                    break
                self.remove(hidden[0])
            name, self._roster = self._roster.added(label, self.names)
            masks |= self.correct({name: Prompt(box=box)})
            known[name] = mask
        self._roster = replace(self._roster, waiting=waiting)
        return masks
