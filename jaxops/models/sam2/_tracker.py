"""Follows named objects through frames that come one at a time."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from jaxops import nn
from jaxops._core import options
from jaxops._core.selection import Implementation, resolve, scope
from jaxops.media._picture import as_picture
from jaxops.media._pixels import to_pixels
from jaxops.models.sam2 import _pictures, _tracker_file
from jaxops.models.sam2._checks import LAST_FRAME
from jaxops.models.sam2._network import Network, video_parts
from jaxops.models.sam2._prompts import EncodedImage, Prompt
from jaxops.models.sam2._state import EMPTY, MAX_PROMPTED, TrackState
from jaxops.models.sam2._tracker_file import Progress
from jaxops.models.sam2._types import Sam2Features, Sam2Masks

Masks = dict[str, Bool[np.ndarray, "h w"]]

# Objects in a batch. Each number of them is compiled once, and each takes its own temporaries.
_MOST_TOGETHER = 4


class Tracker:
    """Made by `Sam2.tracker` or `Sam2.load_tracker`. A call that raises changes nothing.

    Frames are uint8 `[h, w, 3]`, prompts are in their pixels, and masks have their size.
    """

    def __init__(self, sam: Network, progress: Progress, implementation: Implementation) -> None:
        video_parts(sam)
        resolve(implementation)
        self._sam, self._progress, self._implementation = sam, progress, implementation
        self._packed = nn.pack_int8(sam)
        self._latest: tuple[int, np.ndarray | EncodedImage] | None = None

    @property
    def index(self) -> int:
        """The number of the frame that `step` takes next."""
        return self._progress.index

    @property
    def names(self) -> list[str]:
        """The objects, in the order in which they were added."""
        return list(self._progress.objects)

    @property
    def outputs(self) -> dict[str, Sam2Masks]:
        """Each object's latest logits, predicted IoU, and score that is positive if it shows."""
        return {name: state.output for name, state in self._progress.objects.items()}

    def step(self, frame: ArrayLike, prompts: Mapping[str, Prompt] | None = None) -> Masks:
        """Every object's mask on the next frame. A prompt under a new name adds an object."""
        if (index := self.index) < 0:
            raise ValueError("Tracking in reverse has passed frame 0. Call `seek` first.")
        return self._run(index, as_picture(frame), prompts, advance=True)

    def correct(self, prompts: Mapping[str, Prompt]) -> Masks:
        """Redoes these objects on the frame that was last given, and gives their masks."""
        if self._latest is None:
            raise ValueError(
                "There is no frame to correct yet. After loading, pass it again to `prompt`."
            )
        return self._run(*self._latest, prompts, advance=False)

    def prompt(self, index: int, frame: ArrayLike, prompts: Mapping[str, Prompt]) -> Masks:
        """Prompts objects on any frame, without moving there, and gives their masks."""
        index = options.integer("Tracker.prompt", "index", index, 0, LAST_FRAME)
        return self._run(index, as_picture(frame), prompts, advance=False)

    def seek(self, index: int, *, reverse: bool = False) -> None:
        """Says which frame `step` takes next, and whether earlier ones follow it."""
        self._progress = dataclasses.replace(
            self._progress,
            index=options.integer("Tracker.seek", "index", index, 0, LAST_FRAME),
            reverse=options.flag("Tracker.seek", "reverse", reverse),
        )

    def remove(self, name: str) -> None:
        """Forgets an object."""
        if name not in self._progress.objects:
            raise KeyError(f"There is no object {name!r}; there are {self.names}.")
        others = {key: state for key, state in self._progress.objects.items() if key != name}
        self._progress = dataclasses.replace(self._progress, objects=others)

    def save(self, path: str | os.PathLike) -> None:
        """Writes a safetensors file for `Sam2.load_tracker`, whole or not at all."""
        _tracker_file.write(Path(path), self._sam, self._progress)

    def _state(self, name: str, index: int, is_prompted: bool) -> TrackState:
        """The object's state, with room for a prompt on that frame."""
        state = self._progress.objects.get(name)
        if state is None:
            return self._sam.track_state(self._progress.settings.size)
        if not is_prompted or state.last == index:
            return state
        if np.isin(frames := np.asarray(state.prompted.frames), (EMPTY, index)).any():
            return state
        if len(frames) >= MAX_PROMPTED:
            raise ValueError(
                f"{name!r} has been prompted on {MAX_PROMPTED} frames, which is the limit, since "
                "every frame attends to them all. Use `correct`, or remove it and add it again."
            )
        return dataclasses.replace(state, prompted=state.prompted.doubled())

    def _encoded(self, frame: np.ndarray | EncodedImage) -> EncodedImage:
        if isinstance(frame, EncodedImage):
            return frame
        settings = self._progress.settings
        pixels: Any = to_pixels(frame, settings.size).astype(settings.dtype)
        return EncodedImage(self._packed.encode(pixels), _pictures.size_of(frame))

    def _run(
        self, index: int, frame: np.ndarray | EncodedImage, prompts: Any, advance: bool
    ) -> Masks:
        progress, settings, size = self._progress, self._progress.settings, _pictures.size_of(frame)
        inputs = {
            name: _pictures.to_video_model(prompt, size, settings.size)
            for name, prompt in _checked(prompts).items()
        }
        names = dict.fromkeys([*progress.objects, *inputs] if advance else inputs)
        states = {name: self._state(name, index, name in inputs) for name in names}
        unprompted = _pictures.to_video_model(None, size, settings.size)
        prompts = {name: inputs.get(name, unprompted) for name in names}
        with scope(self._implementation):
            for batch in _batches(states, prompts):
                frame = self._encoded(frame)
                tracked = _track_together(
                    self._packed,
                    [states[name] for name in batch],
                    [prompts[name] for name in batch],
                    frame.features,
                    index,
                    progress.reverse,
                    settings.length or LAST_FRAME,
                )
                states |= zip(batch, tracked, strict=True)
        masks = {name: _mask(state, size, settings.fill_holes) for name, state in states.items()}
        following = progress.index + advance * (-1 if progress.reverse else 1)
        objects = progress.objects | states
        self._progress = dataclasses.replace(progress, index=following, objects=objects)
        # A frame that no object needed is encoded later, if at all. The caller may change it.
        self._latest = index, frame.copy() if isinstance(frame, np.ndarray) else frame
        return masks


def _batches(states: Mapping[str, TrackState], prompts: Mapping[str, Any]) -> list[list[str]]:
    """The objects' names, in groups whose arrays have the same shapes."""
    alike = defaultdict(list)
    for name, state in states.items():
        alike[len(state.prompted.frames), len(prompts[name]["points"])].append(name)
    return [
        names[start : start + _MOST_TOGETHER]
        for names in alike.values()
        for start in range(0, len(names), _MOST_TOGETHER)
    ]


@jax.jit
def _track_together(
    sam: Network,
    states: list[TrackState],
    prompts: list[dict[str, Any]],
    features: Sam2Features,
    index: int,
    reverse: bool,
    length: int,
) -> list[TrackState]:
    """One batch of objects, which share the work that depends on the frame alone."""

    def track(state: TrackState, prompt: dict[str, Any]) -> TrackState:
        return sam.track(state, features, index, **prompt, reverse=reverse, length=length)[0]

    stacked = (jax.tree.map(lambda *each: jnp.stack(each), *trees) for trees in (states, prompts))
    leaves, tree = jax.tree.flatten(jax.vmap(track)(*stacked))
    return [jax.tree.unflatten(tree, own) for own in zip(*map(jnp.unstack, leaves), strict=True)]


def _checked(prompts: Any) -> Mapping[str, Prompt]:
    if prompts is None:
        return {}
    if not isinstance(prompts, Mapping) or not all(
        isinstance(name, str) and isinstance(prompt, Prompt) for name, prompt in prompts.items()
    ):
        raise TypeError(
            f'`prompts` must map names to prompts, as in {{"cat": Prompt(...)}}, got {prompts!r}.'
        )
    return prompts


def _mask(state: TrackState, size: tuple[int, int], largest_hole: int) -> np.ndarray:
    logits = _pictures.fill_holes(np.asarray(state.output.logits)[0], largest_hole)
    return _pictures.to_masks(logits[None], size)[0]
