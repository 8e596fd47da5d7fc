"""The tracker's weights: how it remembers a frame, and how it recalls earlier ones."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops import nn
from jaxops._core.broadcast import added, widened
from jaxops._core.pytree import pytree
from jaxops.models.sam2._memory import Bank, MemoryAttention, MemoryEncoder
from jaxops.models.sam2._settings import Settings
from jaxops.models.sam2._state import MEMORY_REACH, POINTER_REACH, TrackState
from jaxops.nn._positions import paired_rates

_SURE = 10.0  # The logit of a pixel that is known to be on the object.


@pytree
class VideoParts:
    attention: MemoryAttention
    encoder: MemoryEncoder
    ages: Float[Array, "7 m"]  # For memories 1 to 6 frames old, and then for prompted ones.
    occluded: Float[Array, "m"] | None
    pointer_head: nn.Mlp
    pointer_age: nn.Linear | None
    no_pointer: Float[Array, "c"]
    mask_downsample: nn.Conv2d

    @classmethod
    def init(cls, key: Array, s: Settings) -> Self:
        keys, c, m = iter(jax.random.split(key, 8)), s.width, s.memory_width

        def embedding(*shape: int) -> Array:
            return 0.02 * jax.random.normal(next(keys), shape, "f4")

        return cls(
            MemoryAttention.init(next(keys), s),
            MemoryEncoder.init(next(keys), s),
            embedding(MEMORY_REACH + 1, m),
            embedding(m) if s.marks_occlusion else None,
            nn.Mlp.init(next(keys), c, [c, c], activation="relu"),
            nn.Linear.init(next(keys), c, m) if s.dates_pointers else None,
            embedding(c),
            nn.Conv2d.init(next(keys), 1, 1, 4, stride=4),
        )

    @property
    def width(self) -> int:
        """Of the memories."""
        return self.ages.shape[-1]

    @property
    def settings(self) -> dict[str, Any]:
        layers, blocks = self.attention.layers, self.encoder.blocks
        return {
            "memory_width": self.width,
            "memory_layers": len(layers),
            "memory_mlp": layers[0].mlp.layers[0].weight.shape[-1],
            "fuser_layers": len(blocks),
            "fuser_mlp": blocks[0].mlp.layers[0].weight.shape[-1],
            "marks_occlusion": self.occluded is not None,
            "dates_pointers": self.pointer_age is not None,
        }

    def _maps(
        self, state: TrackState, index: Array, direction: Array, grid: tuple[int, int]
    ) -> Bank:
        prompted = state.prompted
        recent, present = state.memories.read(index, direction, state.first)
        values = jnp.concatenate([prompted.memories, recent]).astype(jnp.float32)
        ages = widened(self.ages)[np.r_[[len(recent)] * len(prompted.frames), : len(recent)]]
        places = lax.collapse(nn.sine_positions(grid, self.width), 0, 2)
        located = added(values, added(places, ages[:, None]))
        valid = jnp.repeat(jnp.concatenate([prompted.used, present]), values.shape[1])
        return Bank(lax.collapse(values, 0, 2), lax.collapse(located, 0, 2), valid)

    def _pointers(self, state: TrackState, index: Array, direction: Array, length: Array) -> Bank:
        prompted, width = state.prompted, self.width
        reach = jnp.clip(length - 1, 1, POINTER_REACH)
        recent, present = state.pointers.read(index, direction, state.first)
        since = jnp.where(prompted.used, direction * (index - prompted.frames), -1)
        back = np.arange(1, POINTER_REACH + 1, dtype=np.int32)
        valid = jnp.concatenate([since >= 0, present & (back <= reach)])
        values = jnp.concatenate([prompted.pointers, recent])
        rates = paired_rates(values.shape[1] // 2).astype(np.float32)
        times = jnp.concatenate([since, back]).astype("f4") / reach.astype("f4")
        angles = times[:, None] * rates[None]
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)
        ages = None if self.pointer_age is None else self.pointer_age(waves)[:, None]
        # A pointer is cut into tokens of the memories' width.
        values = values.reshape(len(values), -1, width)
        valid = jnp.repeat(valid, values.shape[1])
        return Bank(values.reshape(-1, width), added(values, ages).reshape(-1, width), valid)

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
        memory = widened(self.encoder(image, to_logits(inside)))
        if self.occluded is not None:
            memory = added(memory, jnp.where(shows, 0, self.occluded))
        return lax.collapse(memory, 0, 2)


def to_logits(inside: Array) -> Array:
    """From 0 off the object and 1 on it."""
    return 2 * _SURE * inside - _SURE
