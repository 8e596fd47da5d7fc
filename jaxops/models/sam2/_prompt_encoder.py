"""The prompt encoder: clicks and box corners become tokens, and a mask becomes a map."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxops import nn
from jaxops._core.broadcast import added, widened
from jaxops._core.pytree import Fixed, pytree, static
from jaxops.models.sam2._settings import Settings

PADDING = -1  # The label of a point that is ignored.
BOX_LABELS = (2, 3)
FED_BACK = 32.0  # Earlier logits are clamped to this size before they become a mask prompt.
_FEATURE_STRIDE = 16


@pytree
class FourierFeatures:
    """Sines and cosines of positions in [0, 1]. The frequencies are fixed, not trained."""

    frequencies: Fixed = static()  # Of shape [2, channels / 2].

    @classmethod
    def init(cls, channels: int) -> Self:
        """Every new model gets the same draw, so that its two tables agree."""
        draw = np.random.RandomState(0).standard_normal((2, channels // 2))
        return cls(Fixed.of(draw.astype(np.float32)))

    def _angles(self, position: Array | np.ndarray, axis: int) -> Array:
        frequencies = widened(jnp.asarray(self.frequencies.array[axis]))
        turns = 2 * position[..., None] - 1
        return 2 * np.pi * turns * jnp.expand_dims(frequencies, range(position.ndim))

    def __call__(self, xy: Float[Array, "*b 2"]) -> Array:
        angles = self._angles(xy[..., 0], 0) + self._angles(xy[..., 1], 1)
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)

    def grid(self, h: int, w: int) -> Array:
        """The features of each cell's centre, from h + w sines by the angle-sum formulas."""
        x = self._angles((np.arange(w, dtype=np.float32) + 0.5) / w, 0)
        y = self._angles((np.arange(h, dtype=np.float32) + 0.5) / h, 1)
        # The barrier stops XLA from fusing the sines into the loop over cells.
        sin_x, cos_x, sin_y, cos_y = lax.optimization_barrier(
            (jnp.sin(x), jnp.cos(x), jnp.sin(y), jnp.cos(y))
        )

        def row(*halves: Array) -> Array:
            return jnp.concatenate(halves, -1)

        return row(sin_x, cos_x)[None] * row(cos_y, cos_y)[:, None] + (
            row(cos_x, -sin_x)[None] * row(sin_y, sin_y)[:, None]
        )


@pytree
class PromptEncoder:
    position: FourierFeatures
    label_embeddings: Float[Array, "4 c"]
    not_a_point: Float[Array, "c"]
    no_mask: Float[Array, "c"]
    mask_convs: tuple[nn.Conv2d, ...]
    mask_norms: tuple[nn.LayerNorm, ...]
    mask_projection: nn.Linear

    @classmethod
    def init(cls, key: Array, s: Settings) -> Self:
        keys, widths = iter(jax.random.split(key, 6)), (1, s.mask_channels // 4, s.mask_channels)
        labels, not_a_point, no_mask = (
            jax.random.normal(next(keys), (*rows, s.width), "f4") for rows in ((4,), (), ())
        )
        return cls(
            FourierFeatures.init(s.width),
            labels,
            not_a_point,
            no_mask,
            tuple(
                nn.Conv2d.init(next(keys), widths[i], widths[i + 1], 2, stride=2) for i in (0, 1)
            ),
            tuple(nn.LayerNorm.init(None, width, eps=s.prompt_eps) for width in widths[1:]),
            nn.Linear.init(next(keys), s.mask_channels, s.width),
        )

    @property
    def settings(self) -> dict[str, Any]:
        channels = self.mask_projection.weight.shape[-2]
        return {"mask_channels": channels, "prompt_eps": self.mask_norms[0].eps}

    def __call__(
        self,
        image: Float[Array, "h w c"],
        points: Float[Array, "n 2"] | None = None,
        labels: Int[Array, "n"] | None = None,
        box: Float[Array, "4"] | None = None,
        mask: Float[Array, "4*h 4*w"] | None = None,
    ) -> tuple[Array, Array, Array]:
        """One object's tokens, which of them count, and `image` with the mask's embedding added."""
        points = jnp.zeros((0, 2)) if points is None else points
        labels = jnp.ones(len(points), jnp.int32) if labels is None else labels.astype(jnp.int32)
        points = widened(points)
        if box is not None:
            points = jnp.concatenate([points, box.reshape(2, 2).astype(points.dtype)])
            labels = jnp.concatenate([labels, np.array(BOX_LABELS, np.int32)])
        extent = _FEATURE_STRIDE * np.array(image.shape[1::-1], np.float32)
        return *self._tokens((points + 0.5) / extent[None], labels), self._add_mask(image, mask)

    def click_tokens(self, image: Float[Array, "h w c"], point: Float[Array, "2"]) -> Array:
        """Only the tokens that count, for one click on the object."""
        not_a_point, _, click = self(image, point[None])[0]
        return jnp.stack([not_a_point, click])

    def _tokens(self, xy: Array, labels: Array) -> tuple[Array, Array]:
        # The model expects one not-a-point token, or two if there is no point. Any more would
        # change its result, so padding is masked out instead of becoming such tokens.
        valid = labels >= 0
        kinds = jax.nn.one_hot(labels, len(self.label_embeddings), dtype=xy.dtype)
        tokens = self.position(jnp.where(valid[:, None], xy, 0))
        tokens += jnp.matmul(kinds, widened(self.label_embeddings), precision="highest")
        return (
            jnp.concatenate([jnp.stack([widened(self.not_a_point)] * 2), tokens]),
            jnp.concatenate([jnp.array([True, ~valid.any()]), valid]),
        )

    def _add_mask(self, image: Array, logits: Array | None) -> Array:
        if logits is None:
            return added(image, self.no_mask)
        x = logits[..., None].astype(image.dtype)
        for conv, norm in zip(self.mask_convs, self.mask_norms, strict=True):
            x = norm(conv(x), gelu=True)
        return self.mask_projection(x, residual=image)
