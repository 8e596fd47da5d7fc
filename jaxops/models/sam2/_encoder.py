"""The image encoder: the Hiera backbone and the neck."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops import nn, ops
from jaxops._core.broadcast import widened
from jaxops._core.pytree import pytree
from jaxops.checkpoint._settings import width_ratio
from jaxops.models.sam2._settings import check_settings
from jaxops.models.sam2._types import Sam2Features
from jaxops.nn._dense import composed
from jaxops.nn._resize import bicubic_matrix

# The first blocks' activations are far larger than a CPU's cache: 150 MB for one `qkv`. Taking
# this many rows of tokens through all of those blocks at a time keeps them in it.
_BAND = 32


@pytree
class Stem:
    """Patch embedding, plus a smooth position map and one that repeats in each window."""

    projection: nn.Conv2d
    background: Float[Array, "gh gw c"]
    window: Float[Array, "side side c"]

    def _position(self, h: int, w: int) -> Array:
        # Both maps are mixtures of a few full-width rows, so their sum is one thin product.
        side, channels = self.window.shape[1:]
        across = bicubic_matrix(self.background.shape[1], w)
        smooth = jnp.einsum("xj,ijc->ixc", across, widened(self.background), precision="highest")
        rows = jnp.concatenate([smooth, widened(self.window)[:, np.arange(w) % side]])
        repeat = np.eye(side, dtype=np.float32)[np.arange(h) % side]
        mixture = jnp.concatenate([bicubic_matrix(len(smooth), h), repeat], 1)
        return ops.linear(mixture, rows.reshape(len(rows), -1)).reshape(h, w, channels)

    def __call__(self, pixels: Array) -> Array:
        conv: Any = self.projection
        return ops.patch_embed(
            pixels,
            conv.kernel,
            conv.bias,
            stride=conv.stride,
            padding=conv.padding,
            position=self._position(*(size // conv.stride for size in pixels.shape[-3:-1])),
        )


# A block and, if it ends a stage, what makes a result of that stage's map.
_Step: TypeAlias = tuple[nn.TransformerBlock, Callable[[Array], Array] | None]


@pytree
class ImageEncoder:
    """`laterals` are the neck's layers, finest first. `reductions` narrow the first two."""

    stem: Stem
    stages: tuple[tuple[nn.TransformerBlock, ...], ...]
    laterals: tuple[nn.Linear, ...]
    reductions: tuple[nn.Linear, ...]

    @classmethod
    def init(cls, key: Array, **settings: Any) -> Self:
        s = check_settings(settings)
        keys = iter(jax.random.split(key, 9 + sum(s.depths)))

        def block(stage: int, index: int) -> nn.TransformerBlock:
            # A stage's first block still has the previous stage's input width and window.
            before, width = stage - (stage > 0 and index == 0), s.widths[stage]
            is_global = sum(s.depths[:stage]) + index in s.global_blocks
            made = nn.TransformerBlock.init(
                next(keys),
                s.widths[before],
                heads=s.heads[stage],
                hidden=int(width * s.mlp_ratio),
                eps=s.encoder_eps,
                window="map" if is_global else s.windows[before],
                pool_to=None if before == stage else width,
            )
            return nn.with_int8(made, s.int8)

        def positions(*size: int) -> Array:
            return 0.02 * jax.random.normal(next(keys), (*size, s.widths[0]), "f4")

        embedding = nn.Conv2d.init(next(keys), 3, s.widths[0], 7, stride=4, padding=3)
        return cls(
            Stem(embedding, positions(*s.position_grid), positions(s.windows[0], s.windows[0])),
            tuple(tuple(block(i, j) for j in range(depth)) for i, depth in enumerate(s.depths)),
            tuple(nn.Linear.init(next(keys), width, s.width) for width in s.widths),
            tuple(nn.Linear.init(next(keys), s.width, s.width // n) for n in (8, 4)),
        )

    @property
    def settings(self) -> dict[str, Any]:
        blocks: list[Any] = [block for stage in self.stages for block in stage]
        firsts = [stage[0] for stage in self.stages]
        windows = [self.stem.window.shape[-2]] * len(firsts)  # A stage may not use its own.
        for stage, own in enumerate(self.stages):
            for block in own:
                if isinstance(window := getattr(block.attention, "window", None), int):
                    windows[stage - (block.shortcut is not None)] = window
        return {
            "widths": tuple(block.mlp_norm.scale.shape[-1] for block in firsts),
            "depths": tuple(map(len, self.stages)),
            "heads": tuple(block.attention.heads for block in firsts),
            "windows": tuple(windows),
            "global_blocks": tuple(i for i, x in enumerate(blocks) if x.attention.window == "map"),
            "position_grid": self.stem.background.shape[-3:-1],
            "mlp_ratio": width_ratio(block.mlp.layers[0].weight.shape[-2:] for block in firsts),
            "encoder_eps": blocks[0].attention_norm.eps,
            "int8": blocks[0].attention.output.int8,
            "width": self.laterals[0].weight.shape[-1],
        }

    def __call__(self, pixels: Array) -> Sam2Features:
        folded = map(composed, self.laterals, self.reductions)
        maps = self.stage_maps(pixels, (*folded, *self.laterals[2:]))
        return Sam2Features(maps[0], maps[1], ops.upsample_add(maps[2], maps[3]))

    def stage_maps(
        self, pixels: Array, finishes: Sequence[Callable[[Array], Array]]
    ) -> list[Array]:
        """Each stage's map, passed through its own of `finishes` while it is in the cache."""
        steps = [
            (block, finish if index == len(stage) - 1 else None)
            for stage, finish in zip(self.stages, finishes, strict=True)
            for index, block in enumerate(stage)
        ]
        x = self.stem(pixels)
        local = _count_band_local(steps, x.shape[-3])
        x, early = _in_bands(partial(_run, steps[:local]), x) if local else (x, [])
        return early + _run(steps[local:], x)[1]


def _run(steps: Sequence[_Step], x: Array) -> tuple[Array, list[Array]]:
    maps, call = [], nn.TransformerBlock.__call__
    for block, finish in steps:
        # A block that pools would keep six times its input for a gradient, so it runs again.
        x = (jax.checkpoint(call) if block.shortcut else call)(block, x)
        if finish is not None:
            maps.append(finish(x))
    return x, maps


def _count_band_local(steps: Sequence[_Step], rows: int) -> int:
    """How many of the first blocks to run in bands: those whose windows never cross one."""
    if jax.default_backend() != "cpu" or rows % _BAND or rows == _BAND:
        return 0
    band = _BAND
    for count, (block, _) in enumerate(steps):
        window = getattr(block.attention, "window", None)
        if not isinstance(window, int) or band % window:
            return count
        band //= 1 if block.shortcut is None else 2
    return len(steps)


def _in_bands(function: Callable[[Array], Any], x: Array) -> Any:
    """Applies a function from a map to maps, one band of rows at a time."""
    axis = x.ndim - 3
    bands = x.reshape(*x.shape[:axis], x.shape[axis] // _BAND, _BAND, *x.shape[-2:])
    results = lax.map(function, jnp.moveaxis(bands, axis, 0))
    return jax.tree.map(lambda y: lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2), results)
