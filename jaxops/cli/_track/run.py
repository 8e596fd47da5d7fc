"""Takes a source's frames through the tracker."""

import argparse
import os
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._core.extras import require
from jaxops.checkpoint._tensors import digest_of
from jaxops.cli import _detect
from jaxops.cli._segment import check_size, load_model
from jaxops.cli._track.interrupts import Interrupts
from jaxops.cli._track.journal import Journal, Result, checksum
from jaxops.cli._track.objects import Objects, as_name, read_objects
from jaxops.cli._track.outputs import Outputs
from jaxops.cli._track.survey import Survey, survey
from jaxops.media._frames import Decoded, Frame, Source, open_source
from jaxops.media._raster import CutOffError
from jaxops.models import Detections, Prompt, Sam2
from jaxops.models.sam2._detecting import Detector
from jaxops.models.sam2._names import digest
from jaxops.models.sam2._roster import EVERY, LIMIT, PATIENCE, Roster

_ROSTER_FLAGS = {"every": EVERY, "patience": PATIENCE, "limit": LIMIT}
_MOST_NAMED = 20  # In the closing message.


def track(arguments: argparse.Namespace) -> None:
    """Follow objects through a video, or a folder of frames."""
    objects = read_objects(arguments.mentions, _detect.phrases_of(arguments, *_ROSTER_FLAGS))
    Roster.checked(**_roster_options(arguments))
    check_size(arguments)
    outputs, source = Outputs(arguments, objects), open_source(arguments.source)
    with Interrupts() as interrupts, outputs.claimed():
        with interrupts.allowed():
            models = map(Path, filter(None, (arguments.model, arguments.detector)))
            model_files = [file for model in models for file in model.expanduser().glob("*")]
            outputs.protect([source.path, *source.files, *objects.mask_files, *model_files])
            run = _Run(arguments, objects, source, outputs)
        for folder in outputs.dropped if outputs.holds_back else ():
            print(f"The earlier masks in {folder} will be removed when this run is complete.")
        try:
            run.follow(interrupts)
            run.journal.commit()  # If this is killed while it publishes, a rerun only publishes.
            outputs.publish()
        except (Exception, KeyboardInterrupt) as error:
            raise run.stop(error) from error
        run.journal.discard()
    names = outputs.names
    followed = ", ".join(names) if 0 < len(names) <= _MOST_NAMED else f"{len(names)} objects"
    print(f"Tracked {followed} through {run.index} frames.")
    for path in outputs.paths:
        print(f"Wrote {path}")


def _roster_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {flag: getattr(arguments, flag) for flag in _ROSTER_FLAGS}
    return _ROSTER_FLAGS | {flag: value for flag, value in given.items() if value is not None}


def _detector(arguments: argparse.Namespace, objects: Objects) -> tuple[Detector | None, dict]:
    """The tracker's `detect`, and all that decides what it finds."""
    if not objects.phrases:
        return None, {}
    model = _detect.load_detector(arguments)
    find = _detect.finder(model, arguments)

    def detect(frame: np.ndarray) -> Detections:
        found = find(frame)
        return replace(found, labels=[as_name(label) for label in found.labels])

    job = {"text": list(objects.phrases), "detector": digest_of(model, model._table())}
    job |= {key: getattr(arguments, key) for key in ("threshold", "detector_size")}
    return detect, job | _roster_options(arguments)


def _describe(prompt: Prompt) -> list[Any]:
    mask = None if prompt.mask is None else checksum(np.asarray(prompt.mask))
    return [prompt.points, prompt.labels, prompt.box, mask]


def _job(
    arguments: argparse.Namespace, objects: Objects, clip: Survey, sam: Sam2, journals: Path
) -> dict:
    """All that decides the masks, and so must be the same for a run to be resumed."""
    return {
        "source": os.path.relpath(arguments.source.resolve(), journals.resolve()),
        "frames": [clip.checksum, clip.length],
        "names": objects.names,
        "prompts": [
            [index, name, *_describe(prompt)]
            for index, prompts in sorted(objects.prompts.items())
            for name, prompt in prompts.items()
        ],
        "weights": digest(sam),
        **{key: getattr(arguments, key) for key in ("size", "fill_holes", "int8")},
    }


class _Run:
    def __init__(
        self, arguments: argparse.Namespace, objects: Objects, source: Source, outputs: Outputs
    ) -> None:
        self.arguments, self.objects = arguments, objects
        self.source, self.outputs = source, outputs
        clip = survey(source, objects, outputs.first_foreign())
        sam = load_model(arguments)  # After the checks, since a download may be long.
        detect, of_detector = _detector(arguments, objects)
        job = _job(arguments, objects, clip, sam, outputs.journals) | of_detector
        self.journal = Journal(outputs.journals, job, arguments.model, must_match=arguments.resume)
        self.tracker = self.journal.restore(sam, detect) or sam.tracker(
            size=arguments.size,
            fill_holes=arguments.fill_holes,
            length=clip.length,
            detect=detect,
            **_roster_options(arguments),
        )
        outputs.begin(self.journal.published())
        self.index, self.size = 0, clip.size

    def _checked(self, frame: Decoded) -> Frame | None:
        """`None` for a frame to skip."""
        if isinstance(frame, Exception):
            message = self.source.damaged(self.index, frame)
            if not self.arguments.skip_damaged:
                raise ValueError(f"{message} Mend it, or add --skip-damaged.")
            warnings.warn(f"{message} It is skipped.", stacklevel=1)
            return None
        height, width = size = frame.pixels.shape[:2]
        if size != self.size:
            raise ValueError(
                f"The size changes at {self.source.name(self.index)}: it is {width} x {height}, "
                f"but the {'first' if self.objects.phrases else 'prompted'} frame is "
                f"{self.size[1]} x {self.size[0]}."
            )
        return frame

    def _step(self, pixels: np.ndarray) -> Result:
        tracker, prompts = self.tracker, self.objects.prompts.get(self.index)
        is_needed = prompts or tracker.names or self.objects.phrases
        found = tracker.step(pixels, prompts) if is_needed else {}
        names = self.objects.names or list(found)
        masks = np.zeros((len(names), *self.size), bool)
        for name, mask in found.items():
            masks[names.index(name)] = mask
        scores = {name: float(out.scores[0]) for name, out in tracker.outputs.items()}
        return Result(masks, [round(scores.get(name, 0), 4) for name in names], names)

    def follow(self, interrupts: Interrupts) -> None:
        """A resumed run goes through the finished frames again, to rebuild the outputs."""
        bar = require("tqdm", "video").tqdm
        with (
            closing(self.source.decode()) as frames,
            bar(total=self.source.count, unit="frame", disable=None, leave=False) as progress,
        ):
            while True:
                with interrupts.allowed():
                    if (decoded := next(frames, None)) is None:
                        return
                    frame = self._checked(decoded)
                    pixels = None if frame is None else frame.pixels
                    if is_finished := self.index < self.journal.resumed_at:
                        result = self.journal.replay(pixels, self.source.name(self.index))
                    else:
                        result = None if pixels is None else self._step(pixels)
                if frame and result:
                    self.outputs.add(self.source, self.index, frame, result)
                if not is_finished:
                    self.tracker.seek(self.index + 1)
                    self.journal.add(pixels, result, self.tracker)
                self.index += 1
                progress.update()

    def stop(self, error: BaseException) -> BaseException:
        """Keeps all that is finished, and gives the error to report."""
        is_interrupt = isinstance(error, KeyboardInterrupt)
        place = self.source.name(self.index)
        sentences = [f"Interrupted at {place}" if is_interrupt else str(error) or repr(error)]
        # A resumed run that has not caught up must not replace its own longer outputs.
        is_ahead = self.index >= max(self.journal.resumed_at, 1)
        publishes = is_ahead and not self.outputs.holds_back
        failures = self.outputs.publish_partial() if publishes else []
        try:
            self.journal.commit()
            if publishes:
                self.journal.note_published(self.outputs.fingerprint())
        except OSError as failure:
            failures.append(failure)
        sentences += map(str, failures)
        if self.outputs.holds_back:
            sentences.append("The earlier results stay until a run is complete")
        elif publishes and not failures and not isinstance(error, OSError):
            sentences.append(f"The frames before {self.index} are written")
        if isinstance(error, CutOffError):
            if self.outputs.holds_back:
                sentences.append("To get the frames that it has, name other outputs")
            sentences.append("With the whole file, the same command resumes")
        elif is_ahead:
            sentences.append("Run the command again to resume")
        message = " ".join(f"{sentence.rstrip('.')}." for sentence in dict.fromkeys(sentences))
        return KeyboardInterrupt(message) if is_interrupt else RuntimeError(message)
