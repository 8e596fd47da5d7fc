"""The tracker's pure step, for one object on one frame."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.broadcast import added, widened
from jaxops._core.sharding.placement import gathered, varying_alike
from jaxops.models.sam2._decoder import MaskDecoder
from jaxops.models.sam2._prompt_encoder import BOX_LABELS, FED_BACK, PADDING, PromptEncoder
from jaxops.models.sam2._state import ABSENT, Prompted, TrackState
from jaxops.models.sam2._types import Sam2Features, Sam2Masks
from jaxops.models.sam2._video import VideoParts, to_logits
from jaxops.nn._resize import bilinear


class Heads(NamedTuple):
    """All of the network but its image encoder."""

    prompt_encoder: PromptEncoder
    mask_decoder: MaskDecoder
    no_memory: Array
    video: VideoParts


def _select(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


@jax.custom_batching.custom_vmap
def _for_any_item(condition: Array) -> Array:
    """The condition itself, but under `vmap` whether it holds for any item of the batch."""
    return condition


@_for_any_item.def_vmap
def _for_any_item_of_batch(size: int, is_mapped: Any, condition: Array) -> tuple[Array, bool]:
    return _for_any_item(condition.any(0)), False


def _when(condition: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` where the condition holds. It is skipped if that is nowhere.

    Under `vmap`, a plain `lax.cond` would give each item its own copy of all that `compute` reads.
    The objects of one frame could then share neither the weights nor the work on that frame.
    """
    computed = lax.cond(_for_any_item(condition), compute, lambda: otherwise)
    return _select(condition, computed, otherwise)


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
    logits = jax.image.resize(to_logits(inside), (h // 4, w // 4), "bilinear", antialias=True)
    return varying_alike(Sam2Masks(logits[None], jnp.ones(1, "f4"), to_logits(inside.max())))


@jax.jit
def step(
    sam: Heads,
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
    video, raw = sam.video, features.coarse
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

    image = _when(
        is_tracked & ~has_mask,
        lambda: video.recall(state, raw, index, direction, length),
        added(raw, jnp.where(has_mask, 0, sam.no_memory)),
    )

    def with_dense_prompt() -> tuple[Array, Array, Array]:
        shrunk = video.mask_downsample(inside[..., None])[..., 0]
        dense = jnp.where(has_mask, shrunk, earlier.logits[0].clip(-FED_BACK, FED_BACK))
        return sam.prompt_encoder(image, points, labels, mask=dense)

    tokens, valid, image = _when(
        has_mask | is_correction,
        with_dense_prompt,
        sam.prompt_encoder(image, points, labels),
    )
    every, mask_tokens = sam.mask_decoder(image, features, tokens, valid)
    # The original takes a mask's pointer from the first token, and its memory from the small
    # logits. transformers does neither. Corrections follow the original.
    decoded, token = _choose(sam.mask_decoder, every, (clicks <= 1) & ~(has_mask & is_correction))
    output = _when(has_mask, lambda: _as_output(inside), decoded)
    enlarged = bilinear(output.logits[0, ..., None], size)[..., 0]
    logits = jnp.where(has_mask & ~is_correction, to_logits(inside), enlarged)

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
