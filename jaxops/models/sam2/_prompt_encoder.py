"""The prompt encoder: clicks and box corners become tokens, and a mask becomes a map."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxops.nn._layers import Conv2d, LayerNorm, Linear
from jaxops.nn._pytree import pytree

PADDING = -1  # The label of a point that is ignored.
BOX_LABELS = (2, 3)


@pytree
class FourierFeatures:
    """Sines and cosines of positions in [0, 1]. The frequencies are fixed, not trained."""

    frequencies: Float[Array, "2 f"]

    def _angles(self, position: Array | np.ndarray, axis: int) -> Array:
        return 2 * np.pi * (2 * position[..., None] - 1) * lax.stop_gradient(self.frequencies[axis])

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

        return row(sin_x, cos_x) * row(cos_y, cos_y)[:, None] + (
            row(cos_x, -sin_x) * row(sin_y, sin_y)[:, None]
        )


@pytree
class PromptEncoder:
    position: FourierFeatures
    label_embeddings: Float[Array, "4 c"]
    not_a_point: Float[Array, "c"]
    no_mask: Float[Array, "c"]
    mask_convs: tuple[Conv2d, Conv2d]
    mask_norms: tuple[LayerNorm, LayerNorm]
    mask_projection: Linear

    def tokens(
        self, points: Float[Array, "*b n 2"], labels: Int[Array, "*b n"], size: tuple[int, int]
    ) -> tuple[Array, Array]:
        """The tokens `[*b, 2 + n, c]` of points in a picture of `size`, and which of them count.

        The model expects one not-a-point token, or two if there is no point. Any more would change
        its result, so padding is masked out instead of becoming such tokens.
        """
        valid = labels >= 0
        xy = (jnp.where(valid[..., None], points, 0) + 0.5) / np.array(size[::-1], np.float32)
        tokens = self.position(xy) + self.label_embeddings[labels.clip(0, 3)]
        fillers = jnp.broadcast_to(self.not_a_point, (*labels.shape[:-1], 2, tokens.shape[-1]))
        none = ~valid.any(-1, keepdims=True)
        return (
            jnp.concatenate([fillers, tokens], -2),
            jnp.concatenate([jnp.ones_like(none), none, valid], -1),
        )

    def add_mask(self, image: Float[Array, "*b h w c"], logits: Array | None) -> Array:
        if logits is None:
            return image + self.no_mask.astype(image.dtype)
        x = logits[..., None].astype(image.dtype)
        for conv, norm in zip(self.mask_convs, self.mask_norms, strict=True):
            x = norm(conv(x), gelu=True)
        return self.mask_projection(x, residual=image)
