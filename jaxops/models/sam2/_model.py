"""SAM 2.1 for images."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from jaxops._core import options
from jaxops._core.op import as_array
from jaxops._core.placement import align
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops.checkpoint import _files
from jaxops.checkpoint._state_dict import StateDict
from jaxops.models.sam2 import _pictures, _weights
from jaxops.models.sam2._config import parse_config
from jaxops.models.sam2._decoder import MaskDecoder
from jaxops.models.sam2._encoder import ImageEncoder
from jaxops.models.sam2._prompt_encoder import PromptEncoder
from jaxops.models.sam2._types import EncodedImage, Prompt, Sam2Features, Sam2Masks, Segmentation

_ENCODER_STRIDE = 32


@pytree
class Sam2:
    """Segment Anything 2.1. A pytree of f32 weights: pass it to `jit`, `vmap` or `grad`.

    `encode` and `decode` are pure and work in the model's coordinates. `segment` wraps them for a
    picture of any size.
    """

    image_encoder: ImageEncoder
    prompt_encoder: PromptEncoder
    mask_decoder: MaskDecoder
    no_memory: Float[Array, "c"]  # Added to the features of a frame that has no earlier ones.
    image_size: int = static()

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike) -> Self:
        """Loads a hub model such as "facebook/sam2.1-hiera-tiny", or a folder in its layout."""
        folder = _files.locate(name)
        config = parse_config(_files.read_config(folder), str(name))
        state = StateDict(_files.read_tensors(folder), str(name))
        model = cls(
            _weights.image_encoder(state, config),
            _weights.prompt_encoder(state, config),
            _weights.mask_decoder(state, config),
            state.take("no_memory_embedding", 1, 1, config.width)[0, 0],
            config.image_size,
        )
        state.finish(_weights.IMAGE_PARTS)
        return jax.device_put(model)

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
            or any(n % _ENCODER_STRIDE or not n for n in shape[-3:-1])
        ):
            raise ValueError(
                f"Sam2.encode: `pixels` must be [*b, h, w, 3] with h and w multiples of "
                f"{_ENCODER_STRIDE}, such as {self.image_size}; got {shape}."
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
        prompts = _check_prompts(features, points=points, labels=labels, box=box, mask=mask)
        with scope(implementation):
            return _decode(self, features, prompts, choices=(multimask,))[0]

    def encode_image(
        self, image: ArrayLike, *, implementation: Implementation = None
    ) -> EncodedImage:
        """Encodes a uint8 `[h, w, 3]` picture once, for any number of calls of `segment`."""
        image = _pictures.check_image(image)
        pixels: Any = _pictures.to_pixels(image, self.image_size)
        return EncodedImage(self.encode(pixels, implementation=implementation), _size(image))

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
        picture = image if isinstance(image, EncodedImage) else _pictures.check_image(image)
        size = _size(picture)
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


def _size(picture: np.ndarray | EncodedImage) -> tuple[int, int]:
    return picture.size if isinstance(picture, EncodedImage) else picture.shape[:2]


def _check_prompts(features: Sam2Features, **given: Any) -> dict[str, Array]:
    """The prompts of `decode` that are not `None`, as arrays."""
    if not isinstance(features, Sam2Features):
        raise TypeError(
            f"Sam2.decode: `features` must come from `encode`, got {type(features).__name__}."
        )
    prompts = {name: jnp.asarray(x) for name, x in given.items() if x is not None}
    batch = features.coarse.shape[:-3]
    leading = batch + _prompt_axes(prompts)[len(batch) :]
    count = prompts["points"].shape[-2:-1] if "points" in prompts else ()
    item_shapes = {
        "points": (*(count or (1,)), 2),
        "labels": count or (0,),
        "box": (4,),
        "mask": features.fine.shape[-3:-1],
    }
    for name, x in prompts.items():
        if x.shape != leading + item_shapes[name]:
            raise ValueError(
                f"Sam2.decode: `{name}` must have shape {leading + item_shapes[name]}, for "
                f"features with batch axes {batch}, but has {x.shape}."
            )
    if "labels" in prompts and jnp.issubdtype(dtype := prompts["labels"].dtype, jnp.inexact):
        raise TypeError(f"Sam2.decode: `labels` must be integers, got {dtype}.")
    if "mask" in prompts and not jnp.issubdtype(dtype := prompts["mask"].dtype, jnp.floating):
        raise TypeError(f"Sam2.decode: `mask` must be floating-point logits, got {dtype}.")
    return prompts


def _prompt_axes(prompts: Mapping[str, Any]) -> tuple[int, ...]:
    ranks = {"points": 2, "box": 1, "mask": 2}
    return next((prompts[name].shape[:-n] for name, n in ranks.items() if name in prompts), ())


_encode = jax.jit(ImageEncoder.__call__)


@partial(jax.jit, static_argnames="choices")
def _decode(
    sam: Sam2, features: Sam2Features, prompts: Mapping[str, Any], choices: tuple[bool, ...]
) -> list[Sam2Masks]:
    """The masks for each setting of `multimask` in `choices`."""

    def one_object(features: Sam2Features, prompt: dict[str, Array]) -> list[Sam2Masks]:
        image = features.coarse + sam.no_memory.astype(features.coarse.dtype)
        tokens, valid, image = sam.prompt_encoder(image, **prompt)
        every = sam.mask_decoder(image, features, tokens, valid)
        return [sam.mask_decoder.choose(every, multimask) for multimask in choices]

    rank = features.coarse.ndim - 3
    function = one_object
    for _ in _prompt_axes(prompts)[rank:]:
        function = jax.vmap(function, (None, 0))
    for _ in range(rank):
        function = jax.vmap(function)
    leaves, tree = jax.tree.flatten((features, prompts))
    return function(*jax.tree.unflatten(tree, align(leaves, rank)))
