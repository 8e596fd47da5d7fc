"""The deformable attention module, and the reference points that it takes."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.broadcast import widened
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.signature import Spec, as_array, match
from jaxops.nn._dense import Linear
from jaxops.ops._deformable import LevelShapes, Sampling, is_discrete, level_sizes, point_counts
from jaxops.ops._fused_deformable import check_references, place_points
from jaxops.ops._int8 import as_floats

_NAME = "DeformableAttention"


def _match(**arguments: tuple[str, Array]) -> dict[str, int]:
    """The sizes of the axes of arrays, each given with its signature."""
    specs = {name: Spec.parse(axes) for name, (axes, _) in arguments.items()}
    arrays = {name: as_array(_NAME, name, x) for name, (_, x) in arguments.items()}
    return match(_NAME, specs, arrays)[1]


def _check_mask(op: str, mask: Array, pixels: int) -> Array:
    mask = as_array(op, "source_mask", mask)
    if mask.dtype != bool:
        raise TypeError(f"{op}: `source_mask` must be bool, True to keep; got {mask.dtype}.")
    if mask.shape[-1:] != (pixels,):
        raise ValueError(f"{op}: `source_mask` must be [*b, {pixels}], got {mask.shape}.")
    return mask


@pytree
class DeformableAttention:
    """Each query mixes a few samples of a feature pyramid, from around its reference point.

    `value` and `output` are `None` in a block without those projections, such as D-FINE's.
    """

    value: Linear | None
    offsets: Linear
    logits: Linear
    output: Linear | None
    heads: int = static()
    points: tuple[int, ...] = static()  # On each level.
    offset_scale: float = static(default=0.5)
    sampling: Sampling = static(default="bilinear")
    deterministic: bool = static(default=True)

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        *,
        heads: int,
        levels: int,
        points: int | Sequence[int],
        offset_scale: float = 0.5,
        sampling: Sampling = "bilinear",
        deterministic: bool = True,
    ) -> Self:
        """Deformable DETR's start: equal weights on points along a direction for each head.

        `points` is one number for all levels, or one each. For the last three keywords, see
        `ops.fused_deformable_attention`.
        """
        channels = options.integer(_NAME, "channels", channels, 1)
        heads = options.divisor(_NAME, "heads", heads, channels)
        counts = point_counts(_NAME, "points", points, options.integer(_NAME, "levels", levels, 1))
        is_discrete(_NAME, sampling)
        angles = 2 * np.pi * np.arange(heads) / heads
        directions = np.stack([np.cos(angles), np.sin(angles)], -1)
        directions /= np.abs(directions).max(-1, keepdims=True)
        distances = np.concatenate([np.arange(1, count + 1) for count in counts])
        spokes = jnp.asarray((directions[:, None] * distances[:, None]).ravel(), "f4")
        total = heads * sum(counts)
        value_key, output_key = jax.random.split(key)
        return cls(
            Linear.init(value_key, channels, channels),
            Linear(jnp.zeros((channels, 2 * total), "f4"), spokes),
            Linear(jnp.zeros((channels, total), "f4"), jnp.zeros(total, "f4")),
            Linear.init(output_key, channels, channels),
            heads,
            counts,
            options.real(_NAME, "offset_scale", offset_scale),
            sampling,
            options.flag(_NAME, "deterministic", deterministic),
        )

    def __call__(
        self,
        query: Float[Array, "*b q c"],
        source: Float[Array, "*b s c"],
        reference_points: Float[Array, "*#b q #l r"],
        level_shapes: LevelShapes,
        *,
        source_mask: Bool[Array, "*#b s"] | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b q c"]:
        """Add any position embedding to `query` first.

        Args:
          source: All levels, each flattened by rows, joined along `s`.
          reference_points: Points (x, y) or boxes (centre x, centre y, width, height) in [0, 1],
            for each level or for all. Keep them f32.
          level_shapes: The static (height, width) of each level.
          source_mask: False for padding, which then counts as zeros.
        """
        source, channels = as_array(_NAME, "source", source), len(self.offsets.weight)
        if source.ndim < 2 or source.shape[-1] != channels:
            raise ValueError(f"{_NAME}: `source` must be [*b, s, {channels}], got {source.shape}.")
        with scope(implementation):
            value = source if self.value is None else self.value(source)
            if source_mask is not None:
                keep = _check_mask(_NAME, source_mask, source.shape[-2])
                _match(source=("*b s c", source), source_mask=("*#b s", keep))
                value = jnp.where(jnp.broadcast_to(keep, value.shape[:-1])[..., None], value, 0)
            return ops.fused_deformable_attention(
                query,
                value.reshape(*value.shape[:-1], self.heads, channels // self.heads),
                reference_points,
                level_shapes,
                points_per_level=self.points,
                offsets=(as_floats(self.offsets.weight), self.offsets.bias),
                logits=(as_floats(self.logits.weight), self.logits.bias),
                output=None
                if self.output is None
                else (as_floats(self.output.weight), self.output.bias),
                offset_scale=self.offset_scale,
                sampling=self.sampling,
                deterministic=self.deterministic,
            )

    def sampled_points(
        self,
        query: Float[Array, "*b q c"],
        reference_points: Float[Array, "*#b q #l r"],
        level_shapes: LevelShapes,
    ) -> tuple[Float[Array, "*b q h t 2"], Float[Array, "*b q h t"]]:
        """The locations and weights that a call does not store, in f32. Levels run along `t`."""
        rows, columns = level_sizes(_NAME, level_shapes)
        point_counts(_NAME, "points", self.points, len(rows))
        sizes = _match(query=("*b q c", query), reference_points=("*#b q #l r", reference_points))
        check_references(sizes, len(rows))
        query = widened(query)
        projected = self.offsets(query), self.logits(query)
        return place_points(
            *projected, reference_points, self.heads, rows, columns, self.points, self.offset_scale
        )


def valid_ratios(
    source_mask: Bool[Array, "*b s"], level_shapes: LevelShapes
) -> Float[Array, "*b l 2"]:
    """The share of each level's (width, height) that is not padding, which lies right and below."""
    sizes = list(zip(*level_sizes("valid_ratios", level_shapes), strict=True))
    ends = np.cumsum([h * w for h, w in sizes])
    levels = jnp.split(_check_mask("valid_ratios", source_mask, ends[-1]), ends[:-1], -1)
    ratios = [
        jnp.stack([mask[..., :w].sum(-1, "f4") / w, mask[..., ::w].sum(-1, "f4") / h], -1)
        for mask, (h, w) in zip(levels, sizes, strict=True)
    ]
    return jnp.stack(ratios, -2)


def _check_ratios(op: str, ratios: Array, levels: int | None = None) -> Array:
    ratios = as_array(op, "ratios", ratios)
    if ratios.ndim < 2 or ratios.shape[-2:] != (levels or ratios.shape[-2], 2):
        raise ValueError(f"{op}: `ratios` must be [*b, {levels or 'l'}, 2], got {ratios.shape}.")
    return ratios


def encoder_reference_points(
    level_shapes: LevelShapes, ratios: Float[Array, "*b l 2"] | None = None
) -> Float[Array, "*b s l 2"]:
    """Each pixel's centre on every level. With `valid_ratios`, they agree within the picture."""
    op = "encoder_reference_points"
    sizes = list(zip(*level_sizes(op, level_shapes), strict=True))
    ratios = (
        jnp.ones((len(sizes), 2), "f4") if ratios is None else _check_ratios(op, ratios, len(sizes))
    )
    centres = []
    for level, (h, w) in enumerate(sizes):
        y, x = (jnp.indices((h, w), "f4") + 0.5).reshape(2, -1)
        grid = jnp.stack([x / w, y / h], -1)[(None,) * (ratios.ndim - 2)]
        centres.append(grid / ratios[..., level, None, :])
    return decoder_reference_points(jnp.concatenate(centres, -2), ratios)


def decoder_reference_points(
    references: Float[Array, "*b q r"], ratios: Float[Array, "*b l 2"]
) -> Float[Array, "*b q l r"]:
    """Points or boxes within the unpadded picture, as they lie on each padded level."""
    op = "decoder_reference_points"
    references, ratios = as_array(op, "references", references), _check_ratios(op, ratios)
    if references.ndim < 2 or references.shape[-1] not in (2, 4):
        raise ValueError(f"{op}: `references` must be [*b, q, 2 or 4], got {references.shape}.")
    return references[..., None, :] * jnp.tile(ratios, references.shape[-1] // 2)[..., None, :, :]
