"""The tracker's weights, and its pure step for one object on one frame."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops._core.broadcast import added, widened
from jaxops._core.pytree import pytree
from jaxops._core.sharding.placement import gathered, varying_alike
from jaxops.models.sam2._decoder import MaskDecoder
from jaxops.models.sam2._memory import (
    Bank,
    MemoryAttention,
    MemoryEncoder,
    paired_rates,
    sine_positions,
)
from jaxops.models.sam2._prompt_encoder import BOX_LABELS, FED_BACK, PADDING
from jaxops.models.sam2._state import ABSENT, POINTER_REACH, Prompted, TrackState
from jaxops.models.sam2._types import Sam2Features, Sam2Masks
from jaxops.nn._layers import Conv2d, Linear, Mlp
from jaxops.nn._resize import bilinear

if TYPE_CHECKING:
    from jaxops.models.sam2._model import Sam2

_SURE = 10.0  # The logit of a pixel that is known to be on the object.


@pytree
class VideoParts:
    attention: MemoryAttention
    encoder: MemoryEncoder
    ages: Float[Array, "7 m"]  # For memories 1 to 6 frames old, and then for prompted ones.
    occluded: Float[Array, "m"]
    pointer_head: Mlp
    pointer_age: Linear
    no_pointer: Float[Array, "c"]
    mask_downsample: Conv2d

    def _maps(
        self, state: TrackState, index: Array, direction: Array, grid: tuple[int, int]
    ) -> Bank:
        prompted = state.prompted
        recent, present = state.memories.read(index, direction, state.first)
        values = jnp.concatenate([prompted.memories, recent]).astype(jnp.float32)
        ages = widened(self.ages)[np.r_[[len(recent)] * len(prompted.frames), : len(recent)]]
        located = added(values, added(sine_positions(*grid, values.shape[-1]), ages[:, None]))
        valid = jnp.repeat(jnp.concatenate([prompted.used, present]), values.shape[1])
        return Bank(lax.collapse(values, 0, 2), lax.collapse(located, 0, 2), valid)

    def _pointers(self, state: TrackState, index: Array, direction: Array, length: Array) -> Bank:
        prompted, width = state.prompted, len(self.occluded)
        reach = jnp.clip(length - 1, 1, POINTER_REACH)
        recent, present = state.pointers.read(index, direction, state.first)
        since = jnp.where(prompted.used, direction * (index - prompted.frames), -1)
        back = np.arange(1, POINTER_REACH + 1, dtype=np.int32)
        valid = jnp.concatenate([since >= 0, present & (back <= reach)])
        values = jnp.concatenate([prompted.pointers, recent])
        rates = paired_rates(values.shape[1] // 2).astype(np.float32)
        times = jnp.concatenate([since, back]).astype("f4") / reach.astype("f4")
        angles = times[:, None] * rates[None]
        ages = self.pointer_age(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1))
        # A pointer is cut into tokens of the memories' width.
        values = values.reshape(len(values), -1, width)
        valid = jnp.repeat(valid, values.shape[1])
        return Bank(
            values.reshape(-1, width), added(values, ages[:, None]).reshape(-1, width), valid
        )

    def recall(
        self, state: TrackState, image: Array, index: Array, direction: Array, length: Array
    ) -> Array:
        """A frame's features, having attended to what is remembered."""
        h, w, _ = image.shape
        maps = self._maps(state, index, direction, (h, w))
        pointers = self._pointers(state, index, direction, length)
        bank = jax.tree.map(lambda *parts: jnp.concatenate(parts), maps, pointers)
        bank = Bank(bank.values.astype(image.dtype), bank.located.astype(image.dtype), bank.valid)
        return self.attention(image, bank, len(maps.valid) // (h * w))

    def memorise(self, image: Array, logits: Array, is_prompted: Array, shows: Array) -> Array:
        inside = jnp.where(is_prompted, (logits > 0).astype(logits.dtype), jax.nn.sigmoid(logits))
        memory = widened(self.encoder(image, _to_logits(inside)))
        memory = added(memory, jnp.where(shows, 0, self.occluded))
        return lax.collapse(memory, 0, 2)


def parts_of(sam: "Sam2") -> VideoParts:
    if sam.video is None:
        raise ValueError(
            "This checkpoint holds only SAM 2's image model, so it cannot track. Load one of type "
            '"sam2_video", such as "facebook/sam2.1-hiera-tiny".'
        )
    return sam.video


def _to_logits(inside: Array) -> Array:
    return 2 * _SURE * inside - _SURE


def _select(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def _clicks(prompt: Mapping[str, Array]) -> tuple[Array, Array]:
    points = prompt.get("points", jnp.zeros((0, 2))).astype(jnp.float32)
    labels = prompt.get("labels", jnp.ones(len(points))).astype(jnp.int32)
    if "box" not in prompt:
        return points, labels
    corners = prompt["box"].reshape(2, 2).astype(jnp.float32)
    kinds = jnp.where(jnp.isnan(corners).any(), PADDING, np.array(BOX_LABELS, np.int32))
    return jnp.concatenate([points, corners]), jnp.concatenate([labels, kinds])


def _choose(decoder: MaskDecoder, every: Sam2Masks, is_ambiguous: Array) -> tuple[Sam2Masks, Array]:
    """The frame's output in f32, and the index of the token that makes its pointer."""
    every = jax.tree.map(lambda x: x.astype(jnp.float32), every)
    best = 1 + every.scores[1:].argmax()
    candidate = Sam2Masks(every.logits[best][None], every.scores[best][None], every.object_score)
    chosen = _select(is_ambiguous, candidate, decoder.choose(every, multimask=False))
    logits = jnp.where(every.object_score > 0, chosen.logits, ABSENT)
    return Sam2Masks(logits, chosen.scores, every.object_score), jnp.where(is_ambiguous, best, 0)


def _as_output(inside: Array) -> Sam2Masks:
    h, w = inside.shape
    logits = jax.image.resize(_to_logits(inside), (h // 4, w // 4), "bilinear", antialias=True)
    return varying_alike(Sam2Masks(logits[None], jnp.ones(1, "f4"), _to_logits(inside.max())))


@jax.jit
def step(
    sam: "Sam2",
    state: TrackState,
    features: Sam2Features,
    prompt: Mapping[str, Array],
    index: Array,
    direction: Array,
    length: Array,
) -> tuple[TrackState, Sam2Masks]:
    """`Sam2.track`, on checked arguments. Every choice is traced, so it compiles once."""
    size = (16 * features.coarse.shape[0], 16 * features.coarse.shape[1])
    mask = prompt.get("mask", jnp.full(size, -1, jnp.int8))
    # The branches below must have one type.
    sam, state, features, mask, (points, labels), index, direction, length = varying_alike(
        (gathered(sam), state, features, mask, _clicks(prompt), index, direction, length)
    )
    video, raw = parts_of(sam), features.coarse
    inside, has_mask = (mask > 0).astype(jnp.float32), (mask >= 0).any()
    labels = jnp.where(has_mask, PADDING, labels)
    clicks = (labels >= 0).sum()
    is_prompted = has_mask | (clicks > 0)

    matches = state.prompted.frames == index
    was_prompted, is_known = matches.any(), state.prompted.used.any()
    was_tracked = (state.last == index) & ~was_prompted
    is_correction = is_prompted & (was_prompted | was_tracked)
    is_conditioning = is_prompted & ~was_tracked
    is_tracked = is_known & ~was_prompted & ~is_conditioning
    stored = jax.tree.map(lambda x: x[matches.argmax()], state.prompted.outputs)
    earlier = _select(was_prompted, stored, state.output)

    image = lax.cond(
        is_tracked & ~has_mask,
        lambda: video.recall(state, raw, index, direction, length),
        lambda: added(raw, jnp.where(has_mask, 0, sam.no_memory)),
    )

    def with_dense_prompt() -> tuple[Array, Array, Array]:
        shrunk = video.mask_downsample(inside[..., None])[..., 0]
        dense = jnp.where(has_mask, shrunk, earlier.logits[0].clip(-FED_BACK, FED_BACK))
        return sam.prompt_encoder(image, points, labels, mask=dense)

    tokens, valid, image = lax.cond(
        has_mask | is_correction,
        with_dense_prompt,
        lambda: sam.prompt_encoder(image, points, labels),
    )
    every, mask_tokens = sam.mask_decoder(image, features, tokens, valid)
    # The original takes a mask's pointer from the first token, and its memory from the small
    # logits. transformers does neither. Corrections follow the original.
    decoded, token = _choose(sam.mask_decoder, every, (clicks <= 1) & ~(has_mask & is_correction))
    output = lax.cond(has_mask, lambda: _as_output(inside), lambda: decoded)
    enlarged = bilinear(output.logits[0, ..., None], size)[..., 0]
    logits = jnp.where(has_mask & ~is_correction, _to_logits(inside), enlarged)

    shows = output.object_score > 0
    pointer = video.pointer_head(mask_tokens[token])
    pointer = jnp.where(
        shows & (decoded.object_score > 0), widened(pointer), widened(video.no_pointer)
    )
    memory = video.memorise(raw, logits, is_prompted, shows)

    output = _select(is_conditioning | is_tracked, output, earlier)
    first = jnp.where(is_known, state.first, index)
    memories, pointers = (
        ring.write(index, first, value, is_tracked).forget(index, is_conditioning)
        for ring, value in ((state.memories, memory), (state.pointers, pointer))
    )
    prompted = state.prompted.write(Prompted(index, memory, pointer, output), is_conditioning)
    last = jnp.where(is_known | is_prompted, index, state.last)
    return TrackState(prompted, memories, pointers, first, last, output), output
