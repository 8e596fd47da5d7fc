"""SAM 2.1's public methods."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike, DTypeLike

from jaxops._core import options
from jaxops._core.broadcast import added
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import align, gathered
from jaxops._core.signature import as_array
from jaxops.media._picture import as_picture
from jaxops.models.sam2 import _automatic, _checkpoint, _checks, _pictures, _tracker_file, _video
from jaxops.models.sam2._checks import ENCODER_STRIDE, check_prompts, prompt_axes
from jaxops.models.sam2._decoder import MaskDecoder
from jaxops.models.sam2._encoder import ImageEncoder
from jaxops.models.sam2._prompt_encoder import PromptEncoder
from jaxops.models.sam2._state import TrackState, empty_state
from jaxops.models.sam2._tracker import Tracker
from jaxops.models.sam2._types import EncodedImage, Prompt, Sam2Features, Sam2Masks, Segmentation

_MAX_GRID = 128


@pytree
class Sam2:
    """Segment Anything 2.1. A pytree of f32 weights: pass it to `jit`, `vmap` or `grad`.

    `encode`, `decode` and `track` are pure and work in the model's coordinates. `segment`,
    `segment_all` and `tracker` wrap them for pictures of any size.
    """

    image_encoder: ImageEncoder
    prompt_encoder: PromptEncoder
    mask_decoder: MaskDecoder
    no_memory: Float[Array, "c"]  # Added to the features of a frame that has no earlier ones.
    video: _video.VideoParts | None
    image_size: int = static()

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike, *, revision: str | None = None, int8: bool = False
    ) -> Self:
        """Loads a hub model such as "facebook/sam2.1-hiera-tiny", or a folder in its layout.

        Args:
          revision: A branch, tag or commit of the hub model. The main branch unless given.
          int8: Whether the encoder's blocks multiply in 8 bits, as `ops.linear` can. On a CPU that
            is faster, and changes masks a little. The weights stay f32.
        """
        int8 = options.flag("Sam2.from_pretrained", "int8", int8)
        encoder, *rest = _checkpoint.read(name, revision)
        return jax.device_put(cls(encoder.with_int8(int8), *rest))

    def save_pretrained(
        self, folder: str | os.PathLike, *, base: str | os.PathLike, revision: str | None = None
    ) -> None:
        """Writes a folder that `from_pretrained` and transformers load.

        Args:
          base: The hub model or folder that this one was loaded from. It gives the configuration,
            and the tensors that jaxops has no use for.
          revision: That of `base`, as in `from_pretrained`.
        """
        plain = replace(self, image_encoder=self.image_encoder.with_int8(False))
        _checkpoint.write(Path(folder).expanduser(), plain, base, revision)

    def encode(
        self, pixels: Float[Array, "*b h w 3"], *, implementation: Implementation = None
    ) -> Sam2Features:
        """Features of normalised pixels, in their dtype.

        The pretrained models expect 1024 x 1024, but any multiples of 32 work.
        """
        shape = as_array("Sam2.encode", "pixels", pixels).shape
        if (
            len(shape) < 3
            or shape[-1] != 3
            or any(n % ENCODER_STRIDE or not n for n in shape[-3:-1])
        ):
            raise ValueError(
                f"Sam2.encode: `pixels` must be [*b, h, w, 3] with h and w multiples of "
                f"{ENCODER_STRIDE}, such as {self.image_size}; got {shape}."
            )
        with scope(implementation):
            return _encode(self.image_encoder, pixels)

    def decode(
        self,
        features: Sam2Features,
        points: Float[Array, "*p n 2"] | None = None,
        labels: Int[Array, "*p n"] | None = None,
        *,
        box: Float[Array, "*p 4"] | None = None,
        mask: Float[Array, "*p h/4 w/4"] | None = None,
        multimask: bool = False,
        implementation: Implementation = None,
    ) -> Sam2Masks:
        """Mask logits and scores for prompts in the coordinates of the encoded pixels.

        The prompts' axes `*p` are the features' batch axes, and then any axes of objects.

        Args:
          points: Each (x, y).
          labels: 1 on the object, 0 off it, and -1 for padding, which changes nothing. All 1
            unless given.
          box: (x0, y0, x1, y1).
          mask: Logits, as this method gives them.
          multimask: Whether to give the three candidates for an ambiguous prompt, in the model's
            order, instead of one mask.
        """
        multimask = options.flag("Sam2.decode", "multimask", multimask)
        prompts = check_prompts(
            "Sam2.decode", features, points=points, labels=labels, box=box, mask=mask
        )
        with scope(implementation):
            return _decode(self, features, prompts, choices=(multimask,))[0]

    def encode_image(
        self, image: ArrayLike, *, implementation: Implementation = None
    ) -> EncodedImage:
        """Encodes a uint8 `[h, w, 3]` picture once, for any number of calls of `segment`."""
        image = as_picture(image)
        pixels: Any = _pictures.to_pixels(image, self.image_size)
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
        implementation: Implementation = None,
    ) -> Segmentation:
        """Finds one object in a uint8 `[h, w, 3]` picture, or in the result of `encode_image`.

        `points`, `labels`, `box` and `mask` are those of `Prompt`. With `multimask` there are
        three masks, such as a whole, a part and a sub-part; otherwise one.
        """
        prompts = [Prompt(points, labels, box, mask)]
        return self.segment_objects(
            image, prompts, multimask=multimask, implementation=implementation
        )[0]

    def segment_objects(
        self,
        image: ArrayLike | EncodedImage,
        prompts: Sequence[Prompt],
        *,
        multimask: bool = False,
        implementation: Implementation = None,
    ) -> list[Segmentation]:
        """Does `segment` for each prompt, with one encoding of the picture."""
        multimask = options.flag("Sam2.segment", "multimask", multimask)
        if not isinstance(prompts, Sequence) or not all(isinstance(p, Prompt) for p in prompts):
            raise TypeError(f"`prompts` must be a list of `Prompt`, got {prompts!r}.")
        picture = image if isinstance(image, EncodedImage) else as_picture(image)
        size = _pictures.size_of(picture)
        inputs = [_pictures.to_model(prompt, size, self.image_size) for prompt in prompts]
        results = []
        with scope(implementation):
            encoded = picture if isinstance(picture, EncodedImage) else self.encode_image(picture)
            for prompt in inputs:
                # One program serves both settings; choosing costs next to nothing.
                masks = _decode(self, encoded.features, prompt, choices=(False, True))[multimask]
                scores = np.asarray(masks.scores, np.float32)
                order = np.argsort(-scores, kind="stable")
                logits = np.asarray(masks.logits, np.float32)[order]
                results.append(
                    Segmentation(_pictures.to_masks(logits, size), scores[order], logits)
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
        implementation: Implementation = None,
    ) -> Segmentation:
        """Finds every object in a picture, best first. A part and its whole may both be there.

        Args:
          grid: How many clicks to try along each side.
          min_score: The least predicted IoU of a mask.
          min_stability: The least ratio of a mask's areas above logits 1 and -1.
          max_overlap: A mask whose IoU with a better one is higher is dropped.
        """
        name = "Sam2.segment_all"
        grid = options.integer(name, "grid", grid, 1, _MAX_GRID)
        limits = {
            "min_score": min_score,
            "min_stability": min_stability,
            "max_overlap": max_overlap,
        }
        limits = {key: options.fraction(name, key, value) for key, value in limits.items()}
        with scope(implementation):
            encoded = image if isinstance(image, EncodedImage) else self.encode_image(image)
            scores, logits = _automatic.find_all(self, encoded.features, grid, **limits)
        return Segmentation(_pictures.to_masks(logits, encoded.size), scores, logits)

    def tracker(
        self,
        *,
        size: int | None = None,
        fill_holes: int = 0,
        length: int | None = None,
        dtype: DTypeLike = "float32",
        implementation: Implementation = None,
    ) -> Tracker:
        """Starts to follow objects through a video.

        Args:
          size: The side that frames are stretched to: the model's own, or less for speed.
          fill_holes: Holes of up to this many logits are filled in the masks. The original has 8.
          length: The number of frames, if known. A clip of under 16 needs it to match the original.
          dtype: Of the activations.
        """
        side = self.image_size if size is None else size
        settings = _tracker_file.check_settings(side, fill_holes, length, dtype)
        return Tracker(self, _tracker_file.Progress(settings, 0, False, {}), implementation)

    def load_tracker(
        self, path: str | os.PathLike, *, implementation: Implementation = None
    ) -> Tracker:
        """Goes on from where `Tracker.save` was called, with the same weights."""
        _video.parts_of(self)
        return Tracker(self, _tracker_file.read(Path(path), self), implementation)

    def track_state(
        self, size: int | tuple[int, int] | None = None, *, slots: int = 4
    ) -> TrackState:
        """The state of an object that has not been prompted yet, for `track`.

        Args:
          size: Of the encoded pixels: a side, or (height, width). The model's own unless given.
          slots: How many prompted frames it holds. A further one replaces the farthest.
        """
        name = "Sam2.track_state"
        sides = options.pair(name, "size", self.image_size if size is None else size, 1)
        height, width = (_checks.check_side(name, side) for side in sides)
        slots = options.integer(name, "slots", slots, 1, _tracker_file.MAX_PROMPTED)
        widths = len(self.no_memory), len(_video.parts_of(self).occluded)
        return empty_state((height, width), slots, *widths)

    def track(
        self,
        state: TrackState,
        features: Sam2Features,
        index: int | Int[Array, ""],
        points: Float[Array, "n 2"] | None = None,
        labels: Int[Array, "n"] | None = None,
        *,
        box: Float[Array, "4"] | None = None,
        mask: Int[Array, "h w"] | Bool[Array, "h w"] | None = None,
        reverse: bool | Bool[Array, ""] = False,
        length: int | Int[Array, ""] | None = None,
        implementation: Implementation = None,
    ) -> tuple[TrackState, Sam2Masks]:
        """One object's next state and its mask on frame `index`. Any argument may be traced.

        Args:
          points: As in `decode`. If all `labels` are -1, there are none.
          box: As in `decode`. If it is NaN, there is none.
          mask: Positive on the object, at the pixels' size; it overrides the other prompts. If it
            is -1 everywhere, there is none.
          reverse: Whether the frames after this one were tracked before it.
          length: As in `tracker`.
        """
        prompt = _checks.check_track_prompt(
            state, features, mask, points=points, labels=labels, box=box
        )
        place = (
            _checks.frame_count("index", index, 0),
            _checks.direction(reverse),
            _checks.frame_count("length", _checks.LAST_FRAME if length is None else length, 1),
        )
        with scope(implementation):
            return _video.step(self, state, features, prompt, *place)


@jax.jit
def _encode(encoder: ImageEncoder, pixels: Array) -> Sam2Features:
    return gathered(encoder)(pixels)


@partial(jax.jit, static_argnames="choices")
def _decode(
    sam: Sam2, features: Sam2Features, prompts: Mapping[str, Any], choices: tuple[bool, ...]
) -> list[Sam2Masks]:
    """The masks for each setting of `multimask` in `choices`."""
    sam = gathered(sam)

    def one_object(features: Sam2Features, prompt: dict[str, Array]) -> list[Sam2Masks]:
        image = added(features.coarse, sam.no_memory)
        tokens, valid, image = sam.prompt_encoder(image, **prompt)
        every, _ = sam.mask_decoder(image, features, tokens, valid)
        return [sam.mask_decoder.choose(every, multimask) for multimask in choices]

    rank = features.coarse.ndim - 3
    function = one_object
    for _ in prompt_axes(prompts)[rank:]:
        function = jax.vmap(function, (None, 0))
    for _ in range(rank):
        function = jax.vmap(function)
    leaves, tree = jax.tree.flatten((features, prompts))
    return function(*jax.tree.unflatten(tree, align(leaves, rank)))
