"""`Sam2`: the network, with what it needs for checkpoints, pictures and video."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxops._core import options
from jaxops._core.pytree import pytree
from jaxops._core.selection import Implementation, scope
from jaxops.checkpoint._names import Entry
from jaxops.checkpoint._pretrained import Pretrained
from jaxops.checkpoint._settings import Config
from jaxops.media._picture import as_picture
from jaxops.media._pixels import to_pixels
from jaxops.models.sam2 import _automatic, _names, _pictures, _settings, _tracker_file
from jaxops.models.sam2._checks import check_side
from jaxops.models.sam2._detecting import DetectingTracker, Detector
from jaxops.models.sam2._network import Network, decode_choices, video_parts
from jaxops.models.sam2._prompts import EncodedImage, Prompt, Segmentation
from jaxops.models.sam2._roster import EVERY, LIMIT, PATIENCE, Roster
from jaxops.models.sam2._tracker import Tracker
from jaxops.models.sam2._tracker_file import Progress

_MAX_GRID = 128


@pytree
class Sam2(Network, Pretrained):
    """Segment Anything 2.1, such as "facebook/sam2.1-hiera-tiny".

    `encode`, `decode` and `track` are pure and work in the model's coordinates. `segment`,
    `segment_all` and `tracker` wrap them for pictures of any size.
    """

    _TITLE, _SETTINGS = "SAM 2", _settings.Settings
    _TYPES = _settings.IMAGE_TYPE, _settings.VIDEO_TYPE

    @classmethod
    def _read(cls, config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
        settings = _settings.read_settings(config)
        if tensors and not any(name.startswith(_names.VIDEO_PARTS) for name in tensors):
            settings["tracks"] = False  # transformers' image model keeps a video configuration.
        return settings

    @classmethod
    def _completed(cls, tensors: dict[str, Any]) -> dict[str, Any]:
        stored = [tensors[name] for name in _names.TIED if name in tensors]
        return dict.fromkeys(_names.TIED, stored[0]) | tensors if stored else tensors

    def _table(self) -> Entry:
        return _names.network(self)

    def _owned(self) -> tuple[str, ...]:
        return _names.IMAGE_PARTS + (_names.VIDEO_PARTS if self.video else ())

    def _side(self, method: str, image: Any, size: int | None) -> int:
        """That which a picture is stretched to, or was."""
        size = None if size is None else check_side(method, size)
        if not isinstance(image, EncodedImage):
            return size or self.image_size
        side = 4 * image.features.fine.shape[-2]
        if size not in (None, side):
            raise ValueError(f"{method}: the picture was encoded at `size` {side}, not {size}.")
        return side

    def encode_image(
        self, image: ArrayLike, size: int | None = None, *, implementation: Implementation = None
    ) -> EncodedImage:
        """Encodes a uint8 `[h, w, 3]` picture once, for any number of calls of `segment`.

        Args:
          size: The side that it is stretched to, which is a multiple of 32. The model's own unless
            given. Use the size that a model was tuned at.
        """
        image = as_picture(image)
        pixels: Any = to_pixels(image, self._side("Sam2.encode_image", image, size))
        return EncodedImage(
            self.encode(pixels, implementation=implementation), _pictures.size_of(image)
        )

    def segment(
        self,
        image: ArrayLike | EncodedImage,
        points: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        box: ArrayLike | None = None,
        multimask: bool = False,
        *,
        mask: ArrayLike | None = None,
        size: int | None = None,
        implementation: Implementation = None,
    ) -> Segmentation:
        """Finds one object in a uint8 `[h, w, 3]` picture, or in the result of `encode_image`.

        `points`, `labels`, `box` and `mask` are those of `Prompt`. With `multimask` there are
        three masks, such as a whole, a part and a sub-part; otherwise one. `size` is that of
        `encode_image`.
        """
        prompts = [Prompt(points, labels, box, mask)]
        return self.segment_objects(
            image, prompts, multimask=multimask, size=size, implementation=implementation
        )[0]

    def segment_objects(
        self,
        image: ArrayLike | EncodedImage,
        prompts: Sequence[Prompt],
        *,
        multimask: bool = False,
        size: int | None = None,
        implementation: Implementation = None,
    ) -> list[Segmentation]:
        """Does `segment` for each prompt, with one encoding of the picture."""
        multimask = options.flag("Sam2.segment", "multimask", multimask)
        if not isinstance(prompts, Sequence) or not all(isinstance(p, Prompt) for p in prompts):
            raise TypeError(f"`prompts` must be a list of `Prompt`, got {prompts!r}.")
        picture = image if isinstance(image, EncodedImage) else as_picture(image)
        shape, side = _pictures.size_of(picture), self._side("Sam2.segment", picture, size)
        inputs = [_pictures.to_model(prompt, shape, side) for prompt in prompts]
        results = []
        with scope(implementation):
            encoded = (
                picture if isinstance(picture, EncodedImage) else self.encode_image(picture, size)
            )
            for prompt in inputs:
                # One program serves both settings; choosing costs next to nothing.
                masks = decode_choices(self, encoded.features, prompt, (False, True))[multimask]
                scores = np.asarray(masks.scores, np.float32)
                order = np.argsort(-scores, kind="stable")
                logits = np.asarray(masks.logits, np.float32)[order]
                results.append(
                    Segmentation(_pictures.to_masks(logits, shape), scores[order], logits)
                )
        return results

    def segment_all(
        self,
        image: ArrayLike | EncodedImage,
        *,
        grid: int = 32,
        min_score: float = 0.8,
        min_stability: float = 0.95,
        max_overlap: float = 0.7,
        size: int | None = None,
        implementation: Implementation = None,
    ) -> Segmentation:
        """Finds every object in a picture, best first. A part and its whole may both be there.

        Args:
          grid: How many clicks to try along each side.
          min_score: The least predicted IoU of a mask.
          min_stability: The least ratio of a mask's areas above logits 1 and -1.
          max_overlap: A mask whose IoU with a better one is higher is dropped.
          size: As in `encode_image`.
        """
        name = "Sam2.segment_all"
        grid = options.integer(name, "grid", grid, 1, _MAX_GRID)
        limits = {
            "min_score": min_score,
            "min_stability": min_stability,
            "max_overlap": max_overlap,
        }
        limits = {key: options.fraction(name, key, value) for key, value in limits.items()}
        self._side(name, image, size)
        with scope(implementation):
            encoded = image if isinstance(image, EncodedImage) else self.encode_image(image, size)
            scores, logits = _automatic.find_all(self, encoded.features, grid, **limits)
        return Segmentation(_pictures.to_masks(logits, encoded.size), scores, logits)

    def tracker(
        self,
        *,
        size: int | None = None,
        fill_holes: int = 0,
        length: int | None = None,
        dtype: DTypeLike = "float32",
        detect: Detector | None = None,
        every: int = EVERY,
        patience: int = PATIENCE,
        limit: int = LIMIT,
        implementation: Implementation = None,
    ) -> Tracker:
        """Starts to follow objects through a video.

        Args:
          size: The side that frames are stretched to: the model's own, or less for speed.
          fill_holes: Holes of up to this many logits are filled in the masks. The original has 8.
          length: The number of frames, if known. A clip of under 16 needs it to match the original.
          dtype: Of the activations.
          detect: A function from a frame to `Detections`, or to boxes `[n, 4]`. The tracker then
            adds and retires objects by itself, under names such as "cat-1".
          every: The detector runs on the first frame, and then on one in so many.
          patience: An object that the detector found is retired once it has been gone for longer
            than so many frames.
          limit: The most such objects at one time.
        """
        side = self.image_size if size is None else size
        settings = _tracker_file.check_settings(side, fill_holes, length, dtype)
        roster = None if detect is None else Roster.checked(every, patience, limit)
        return self._tracker(Progress(settings, 0, False, {}, roster), detect, implementation)

    def load_tracker(
        self,
        path: str | os.PathLike,
        *,
        detect: Detector | None = None,
        implementation: Implementation = None,
    ) -> Tracker:
        """Goes on from where `Tracker.save` was called, with the same weights and any `detect`."""
        video_parts(self)
        progress = _tracker_file.read(Path(path), self)
        if (detect is None) != (progress.roster is None):
            had, remedy = ("a", "Pass it again as") if detect is None else ("no", "Leave out")
            raise TypeError(f"The tracker in {path} had {had} detector. {remedy} `detect`.")
        return self._tracker(progress, detect, implementation)

    def _tracker(
        self, progress: Progress, detect: Detector | None, implementation: Implementation
    ) -> Tracker:
        if detect is None:
            return Tracker(self, progress, implementation)
        return DetectingTracker(self, progress, implementation, detect)
