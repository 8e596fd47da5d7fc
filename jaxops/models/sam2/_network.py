"""SAM 2.1's network. Its methods are pure, and know no picture, file or tracker."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxops._core import options
from jaxops._core.broadcast import added
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import align, gathered
from jaxops.models.sam2 import _checks, _step
from jaxops.models.sam2._checks import check_prompts, prompt_axes
from jaxops.models.sam2._decoder import MaskDecoder
from jaxops.models.sam2._encoder import ImageEncoder
from jaxops.models.sam2._prompt_encoder import PromptEncoder
from jaxops.models.sam2._settings import check_settings
from jaxops.models.sam2._state import MAX_PROMPTED, TrackState, empty_state
from jaxops.models.sam2._types import Sam2Features, Sam2Masks
from jaxops.models.sam2._video import VideoParts


@pytree
class Network:
    image_encoder: ImageEncoder
    prompt_encoder: PromptEncoder
    mask_decoder: MaskDecoder
    no_memory: Float[Array, "c"]  # Added to the features of a frame that has no earlier ones.
    video: VideoParts | None
    image_size: int = static()

    @classmethod
    def init(cls, key: Array, **settings: Any) -> Self:
        """Makes a model with random weights. The defaults are the sizes of SAM 2.1 tiny."""
        s, keys = check_settings(settings), jax.random.split(key, 5)
        return cls(
            ImageEncoder.init(keys[0], **settings),
            PromptEncoder.init(keys[1], s),
            MaskDecoder.init(keys[2], **settings),
            0.02 * jax.random.normal(keys[3], (s.width,), "f4"),
            VideoParts.init(keys[4], s) if s.tracks else None,
            s.image_size,
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which `init` makes a model of this form."""
        settings = {"image_size": self.image_size, "tracks": self.video is not None}
        for part in (self.image_encoder, self.prompt_encoder, self.mask_decoder, self.video):
            settings |= {} if part is None else part.settings
        return settings

    def encode(
        self, pixels: Float[Array, "*b h w 3"], *, implementation: Implementation = None
    ) -> Sam2Features:
        """Features of normalised pixels, in their dtype.

        The pretrained models expect 1024 x 1024, but any multiples of 32 work.
        """
        _checks.check_pixels("Sam2.encode", pixels, self.image_size)
        with scope(implementation):
            return _encode(self.image_encoder, pixels)

    def encode_stages(
        self, pixels: Float[Array, "*b h w 3"], *, implementation: Implementation = None
    ) -> tuple[Array, ...]:
        """The maps of the Hiera backbone's four stages, finest first, without the neck."""
        _checks.check_pixels("Sam2.encode_stages", pixels, self.image_size)
        with scope(implementation):
            return _encode_stages(self.image_encoder, pixels)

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
            return decode_choices(self, features, prompts, choices=(multimask,))[0]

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
        slots = options.integer(name, "slots", slots, 1, MAX_PROMPTED)
        widths = len(self.no_memory), video_parts(self).width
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
        heads = _step.Heads(
            self.prompt_encoder, self.mask_decoder, self.no_memory, video_parts(self)
        )
        place = (
            _checks.frame_count("index", index, 0),
            _checks.direction(reverse),
            _checks.frame_count("length", _checks.LAST_FRAME if length is None else length, 1),
        )
        with scope(implementation):
            return _step.step(heads, state, features, prompt, *place)


def video_parts(sam: Network) -> VideoParts:
    if sam.video is None:
        raise ValueError(
            "This checkpoint holds only SAM 2's image model, so it cannot track. Load one of type "
            '"sam2_video", such as "facebook/sam2.1-hiera-tiny".'
        )
    return sam.video


@jax.jit
def _encode_stages(encoder: ImageEncoder, pixels: Array) -> tuple[Array, ...]:
    return tuple(gathered(encoder).stage_maps(pixels, [lambda x: x] * len(encoder.stages)))


@jax.jit
def _encode(encoder: ImageEncoder, pixels: Array) -> Sam2Features:
    return gathered(encoder)(pixels)


@partial(jax.jit, static_argnames="choices")
def decode_choices(
    sam: Network, features: Sam2Features, prompts: Mapping[str, Any], choices: tuple[bool, ...]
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
