"""All that is remembered of one object, in arrays of fixed size."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxops._core.pytree import pytree
from jaxops.models.sam2._types import Sam2Masks

EMPTY = -(2**30)  # The frame of a slot that holds nothing.
MEMORY_REACH, POINTER_REACH = 6, 15  # How many frames back each is read.
MAX_PROMPTED = 64  # Frames for one object.
ABSENT = -1024.0  # Every logit of an object that does not show.


def _zeros(count: int, item: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), item)


def _put(slots: Any, slot: Array, item: Any, wanted: Array) -> Any:
    def put(array: Array, x: Array) -> Array:
        target = jnp.where(wanted, slot, len(array))
        return array.at[target].set(x.astype(array.dtype), mode="drop")

    return jax.tree.map(put, slots, item)


@pytree
class Ring:
    """What the latest tracked frames left, in slots that are tagged with their frame.

    The frames within reach of the first prompt keep a slot each, because a pass in the other
    direction starts there and reads them. The rest take turns in `reach + 1` slots: one more than
    a frame reads, so that the last frame can be redone.
    """

    frames: Int[Array, "3*reach+2"]
    values: Float[Array, "3*reach+2 ..."]

    @classmethod
    def empty(cls, reach: int, item: Any) -> Self:
        count = 3 * reach + 2
        return cls(jnp.full(count, EMPTY, jnp.int32), _zeros(count, item))

    @property
    def reach(self) -> int:
        return len(self.frames) // 3

    def _slot(self, frame: Array, first: Array) -> Array:
        offset, reach = frame - first, self.reach
        return jnp.where(abs(offset) <= reach, reach + offset, 2 * reach + 1 + frame % (reach + 1))

    def read(self, index: Array, direction: Array, first: Array) -> tuple[Array, Array]:
        """The values of the frames before `index`, nearest first, and which of them are there."""
        frames = index - direction * np.arange(1, self.reach + 1, dtype=np.int32)
        slots = self._slot(frames, first)
        return self.values.at[slots].get(unique_indices=True), self.frames[slots] == frames

    def write(self, index: Array, first: Array, value: Array, wanted: Array) -> "Ring":
        return _put(self, self._slot(index, first), Ring(index, value), wanted)

    def forget(self, index: Array, wanted: Array) -> "Ring":
        return Ring(jnp.where(wanted & (self.frames == index), EMPTY, self.frames), self.values)


@pytree
class Prompted:
    """The conditioning frames: those that were prompted before they were tracked."""

    frames: Int[Array, "k"]
    memories: Float[Array, "k tokens m"]
    pointers: Float[Array, "k c"]
    outputs: Sam2Masks

    @property
    def used(self) -> Bool[Array, "k"]:
        return self.frames != EMPTY

    def write(self, item: "Prompted", wanted: Array) -> "Prompted":
        """Into the frame's own slot, or an empty one, or else that of the farthest frame."""
        distance = abs(self.frames - item.frames)
        return _put(
            self, jnp.where(distance.all(), distance.argmax(), distance.argmin()), item, wanted
        )

    def doubled(self) -> "Prompted":
        spare = jax.tree.map(jnp.zeros_like, self)
        spare = Prompted(spare.frames + EMPTY, spare.memories, spare.pointers, spare.outputs)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), self, spare)


@pytree
class TrackState:
    """One object's memory, from `Sam2.track_state`. A pytree whose fields are not public."""

    prompted: Prompted
    memories: Ring
    pointers: Ring
    first: Int[Array, ""]  # The frame of the first prompt.
    last: Int[Array, ""]  # The frame that `output` is of.
    output: Sam2Masks


def empty_state(size: tuple[int, int], slots: int, width: int, memory_width: int) -> TrackState:
    h, w = size
    # The model rounds its memories to bf16, whatever it computes in.
    memory = jax.ShapeDtypeStruct((h * w // 256, memory_width), jnp.bfloat16)
    pointer = jax.ShapeDtypeStruct((width,), jnp.float32)
    output = Sam2Masks(
        jnp.full((1, h // 4, w // 4), ABSENT, jnp.float32),
        jnp.zeros(1, jnp.float32),
        jnp.float32(ABSENT),
    )
    return TrackState(
        Prompted(jnp.full(slots, EMPTY, jnp.int32), *_zeros(slots, (memory, pointer, output))),
        Ring.empty(MEMORY_REACH, memory),
        Ring.empty(POINTER_REACH, pointer),
        first=jnp.int32(EMPTY),
        last=jnp.int32(EMPTY),
        output=output,
    )
