"""Checks of what SAM 2's pure methods are given."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxops._core import options
from jaxops._core.signature import as_array
from jaxops.models.sam2._state import TrackState
from jaxops.models.sam2._types import Sam2Features

ENCODER_STRIDE = 32
LARGEST_SIDE = 2048  # Time grows with its fourth power.
LAST_FRAME = 2**29  # So that distances between frames, and to an empty slot's tag, fit 32 bits.


def check_side(method: str, side: Any) -> int:
    side = options.integer(method, "size", side, ENCODER_STRIDE, LARGEST_SIDE)
    if side % ENCODER_STRIDE:
        raise ValueError(f"{method}: `size` must be a multiple of {ENCODER_STRIDE}, got {side}.")
    return side


def check_pixels(method: str, pixels: Any, usual_side: int) -> None:
    shape = as_array(method, "pixels", pixels).shape
    if len(shape) < 3 or shape[-1] != 3 or any(n % ENCODER_STRIDE or not n for n in shape[-3:-1]):
        raise ValueError(
            f"{method}: `pixels` must be [*b, h, w, 3] with h and w multiples of "
            f"{ENCODER_STRIDE}, such as {usual_side}; got {shape}."
        )


def check_prompts(method: str, features: Sam2Features, **given: Any) -> dict[str, Array]:
    """The prompts that are not `None`, as arrays."""
    if not isinstance(features, Sam2Features):
        raise TypeError(
            f"{method}: `features` must come from `encode`, got {type(features).__name__}."
        )
    prompts = {name: jnp.asarray(x) for name, x in given.items() if x is not None}
    batch = features.coarse.shape[:-3]
    leading = batch + prompt_axes(prompts)[len(batch) :]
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
                f"{method}: `{name}` must have shape {leading + item_shapes[name]}, for "
                f"features with batch axes {batch}, but has {x.shape}."
            )
    if "labels" in prompts and jnp.issubdtype(dtype := prompts["labels"].dtype, jnp.inexact):
        raise TypeError(f"{method}: `labels` must be integers, got {dtype}.")
    if "mask" in prompts and not jnp.issubdtype(dtype := prompts["mask"].dtype, jnp.floating):
        raise TypeError(f"{method}: `mask` must be floating-point logits, got {dtype}.")
    return prompts


def prompt_axes(prompts: Mapping[str, Any]) -> tuple[int, ...]:
    ranks = {"points": 2, "box": 1, "mask": 2}
    return next((prompts[name].shape[:-n] for name, n in ranks.items() if name in prompts), ())


def check_track_prompt(state: Any, features: Any, mask: Any, **clicks: Any) -> dict[str, Array]:
    """The prompt of `Sam2.track`, which is for one object on one frame."""
    if not isinstance(state, TrackState):
        raise TypeError(
            f"Sam2.track: `state` must come from `track_state`, got {type(state).__name__}."
        )
    prompt = check_prompts("Sam2.track", features, **clicks)
    if axes := features.coarse.shape[:-3] or prompt_axes(prompt) or state.last.shape:
        raise ValueError(
            f"Sam2.track takes one object on one frame, but got batch axes {axes}. Use `jax.vmap`."
        )
    size, wanted = (
        tuple(4 * n for n in x) for x in (features.fine.shape[:2], state.output.logits.shape[1:])
    )
    if size != wanted:
        raise ValueError(f"Sam2.track: `state` is for pixels of size {wanted}, but got {size}.")
    if mask is None:
        return prompt
    mask = jnp.asarray(mask)
    if mask.shape != size or jnp.issubdtype(mask.dtype, jnp.inexact):
        raise ValueError(
            f"Sam2.track: `mask` must be booleans or integers of shape {size}, "
            f"got {mask.dtype} of shape {mask.shape}."
        )
    return prompt | {"mask": mask}


def frame_count(name: str, value: Any, lowest: int) -> Any:
    """An int32 scalar, which may be traced."""
    if not isinstance(value, jax.Array):
        return np.int32(options.integer("Sam2.track", name, value, lowest, LAST_FRAME))
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"Sam2.track: `{name}` must be one integer, got {value.dtype} of shape {value.shape}."
        )
    return value.astype(jnp.int32)


def direction(reverse: Any) -> Any:
    """1, or -1 in reverse. It may be traced."""
    if isinstance(reverse, jax.Array) and (reverse.shape, reverse.dtype) == ((), bool):
        return jnp.where(reverse, np.int32(-1), np.int32(1))
    return np.int32(-1 if options.flag("Sam2.track", "reverse", reverse) else 1)
