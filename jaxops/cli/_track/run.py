"""Takes a source's frames through the tracker."""

import argparse
import signal
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from jaxops._core.extras import require
from jaxops.cli._segment import load_model
from jaxops.cli._track.arguments import read_prompts
from jaxops.cli._track.journal import Journal, Result, checksum
from jaxops.cli._track.outputs import Outputs
from jaxops.media._frames import Decoded, open_source
from jaxops.models import Prompt, Tracker
from jaxops.models.sam2._checks import ENCODER_STRIDE, check_side
from jaxops.models.sam2._pictures import to_video_model


def track(arguments: argparse.Namespace) -> None:
    """Follow objects through a video, or a folder of frames."""
    run = _Run(arguments)
    with closing(run.source.decode()) as frames, _stopping_on_sigterm():
        try:
            run.follow(frames)
        except (Exception, KeyboardInterrupt) as error:
            raise run.stop(error) from error
    run.finish()


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _describe(prompt: Prompt) -> list[Any]:
    mask = None if prompt.mask is None else checksum(np.asarray(prompt.mask))
    return [prompt.points, prompt.labels, prompt.box, mask]


class _Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, (self.names, self.prompts) = arguments, read_prompts(arguments)
        if arguments.size is not None:
            check_side("track", arguments.size)
        self.outputs, self.source = Outputs(arguments, self.names), open_source(arguments.source)
        if self.source.files:
            self._check_length(len(self.source.files))
        job = {
            "source": arguments.source.resolve().name,
            "names": self.names,
            "prompts": [
                [index, name, *_describe(prompt)]
                for index, prompts in sorted(self.prompts.items())
                for name, prompt in prompts.items()
            ],
            **{key: getattr(arguments, key) for key in ("model", "size", "fill_holes")},
            "int8": arguments.int8 or None,  # Equal to that of a journal without the key.
        }
        self.journal = Journal(self.outputs.journal, job, must_match=arguments.resume)
        self.index, self.size = 0, tuple[int, ...]()

    def _check_length(self, count: int) -> None:
        if (last := max(self.prompts)) >= count:
            raise ValueError(f"There is no frame {last}: {self.source.path} has {count}, from 0.")

    def _checked(self, frame: Decoded) -> np.ndarray | None:
        """`None` for a frame to skip."""
        if isinstance(frame, Exception):
            message = self.source.damaged(self.index, frame)
            if self.index in self.prompts:
                raise ValueError(f"{message} Mend it, or prompt on another with --frame.")
            if not self.arguments.skip_damaged:
                raise ValueError(f"{message} Mend it, or add --skip-damaged.")
            warnings.warn(f"{message} It is skipped.", stacklevel=1)
            return None
        height, width = size = frame.shape[:2]
        if not self.size:
            for prompts in self.prompts.values():  # Now, and not after hours of tracking.
                for prompt in prompts.values():
                    to_video_model(prompt, size, ENCODER_STRIDE)
            self.size = size
        if size != self.size:
            raise ValueError(
                f"The size changes at {self.source.name(self.index)}, from "
                f"{self.size[1]} x {self.size[0]} to {width} x {height}."
            )
        return frame

    def _load(self) -> Tracker:
        sam, arguments = load_model(self.arguments), self.arguments
        return self.journal.restore(sam) or sam.tracker(
            size=arguments.size, fill_holes=arguments.fill_holes
        )

    def _step(self, tracker: Tracker, frame: np.ndarray) -> Result:
        prompts = self.prompts.get(self.index)
        found = tracker.step(frame, prompts) if prompts or tracker.names else {}
        masks = [found.get(name, np.zeros(self.size, bool)) for name in self.names]
        scores = {name: float(out.scores[0]) for name, out in tracker.outputs.items()}
        return Result(np.stack(masks), [round(scores.get(name, 0), 4) for name in self.names])

    def follow(self, frames: Iterable[Decoded]) -> None:
        """A resumed run goes through the finished frames again, to rebuild the outputs."""
        tracker, is_open = None, False
        bar = require("tqdm", "video").tqdm
        with bar(total=self.source.count, unit="frame", disable=None, leave=False) as progress:
            for frame in map(self._checked, frames):
                tracker = tracker or self._load()  # After the checks, since a download may be long.
                if is_finished := self.index < self.journal.resumed_at:
                    result = self.journal.replay(frame, self.source.name(self.index))
                else:
                    result = None if frame is None else self._step(tracker, frame)
                if frame is not None and result is not None:
                    if not is_open:
                        self.outputs.open(self.source, frame.shape[:2])
                        is_open = True
                    self.outputs.add(self.source, self.index, frame, result)
                if not is_finished:
                    tracker.seek(self.index + 1)
                    self.journal.add(frame, result, tracker)
                self.index += 1
                progress.update()

    def stop(self, error: BaseException) -> BaseException:
        """Keeps all that is finished, and gives the error to report."""
        is_interrupt = isinstance(error, KeyboardInterrupt)
        message = f"Interrupted at {self.source.name(self.index)}." if is_interrupt else str(error)
        # A resumed run that has not caught up must not replace longer outputs.
        is_ahead = self.index >= max(self.journal.resumed_at, 1)
        try:
            self.journal.commit()
        finally:
            self.outputs.finish(None if is_ahead else error)
        if is_ahead:
            message += (
                f" The frames before {self.index} are written; run the command again to resume."
            )
        return KeyboardInterrupt(message) if is_interrupt else RuntimeError(message or repr(error))

    def finish(self) -> None:
        self.outputs.finish()
        self.journal.discard()
        self._check_length(self.index)
        self.outputs.warn_of_leftovers(self.index)
        print(f"Tracked {', '.join(self.names)} through {self.index} frames.")
        for path in self.outputs.paths:
            print(f"Wrote {path}")
