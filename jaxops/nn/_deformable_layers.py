"""The post-norm encoder and decoder layers of the Deformable DETR family."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxops._core import options
from jaxops._core.broadcast import added, scaled
from jaxops._core.pytree import pytree
from jaxops._core.selection import Implementation, scope
from jaxops.nn._deformable import DeformableAttention
from jaxops.nn._layers import LayerNorm, Linear, Mlp, MultiHeadAttention
from jaxops.ops._deformable import LevelShapes

_EPS = 1e-5


def _mlp(name: str, key: Array, channels: int, hidden: int | None) -> Mlp:
    hidden = 4 * channels if hidden is None else options.integer(name, "hidden", hidden, 1)
    up, down = jax.random.split(key)
    return Mlp((Linear.init(up, channels, hidden), Linear.init(down, hidden, channels)), "relu")


@pytree
class DeformableEncoderLayer:
    """Deformable attention of a pyramid to itself, and then an MLP."""

    attention: DeformableAttention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm

    @classmethod
    def init(
        cls, key: Array, channels: int, *, hidden: int | None = None, **attention: Any
    ) -> Self:
        """`hidden` is 4 x `channels` unless given. The rest go to `DeformableAttention.init`."""
        keys = jax.random.split(key)
        return cls(
            DeformableAttention.init(keys[0], channels, **attention),
            LayerNorm.init(channels, _EPS),
            _mlp(cls.__name__, keys[1], channels, hidden),
            LayerNorm.init(channels, _EPS),
        )

    def __call__(
        self,
        source: Float[Array, "*b s c"],
        reference_points: Float[Array, "*#b s #l 2"],
        level_shapes: LevelShapes,
        *,
        position: Float[Array, "*#b s c"] | None = None,
        source_mask: Bool[Array, "*#b s"] | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b s c"]:
        """`position` is added to the queries alone. See `DeformableAttention` for the rest."""
        with scope(implementation):
            attended = self.attention(
                added(source, position),
                source,
                reference_points,
                level_shapes,
                source_mask=source_mask,
            )
            x = self.attention_norm(added(attended, source))
            return self.mlp_norm(self.mlp(x, residual=x))


@pytree
class DeformableDecoderLayer:
    """Attention among the queries, deformable attention to a pyramid, and then an MLP.

    Grounding DINO's also attends to text, before the pyramid. D-FINE's mixes the deformable
    attention's result with its input through a `gate`, in place of a sum.
    """

    self_attention: MultiHeadAttention
    self_attention_norm: LayerNorm
    attention: DeformableAttention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm
    text_attention: MultiHeadAttention | None = None
    text_attention_norm: LayerNorm | None = None
    gate: Linear | None = None

    @classmethod
    def init(
        cls, key: Array, channels: int, *, hidden: int | None = None, **attention: Any
    ) -> Self:
        """`hidden` is 4 x `channels` unless given. The rest go to `DeformableAttention.init`."""
        keys = jax.random.split(key, 3)
        deformable = DeformableAttention.init(keys[0], channels, **attention)
        return cls(
            MultiHeadAttention.init(keys[1], channels, deformable.heads),
            LayerNorm.init(channels, _EPS),
            deformable,
            LayerNorm.init(channels, _EPS),
            _mlp(cls.__name__, keys[2], channels, hidden),
            LayerNorm.init(channels, _EPS),
        )

    def __call__(
        self,
        query: Float[Array, "*b q c"],
        source: Float[Array, "*b s c"],
        reference_points: Float[Array, "*#b q #l r"],
        level_shapes: LevelShapes,
        *,
        position: Float[Array, "*#b q c"] | None = None,
        source_mask: Bool[Array, "*#b s"] | None = None,
        mask: Bool[Array, "*#b #h #q #q"] | None = None,
        text: Float[Array, "*b n c"] | None = None,
        text_mask: Bool[Array, "*#b n"] | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b q c"]:
        """See `DeformableAttention` for the arguments that it shares.

        Args:
          position: Added to the queries and their keys, never to values.
          mask: True where a query may see another.
          text: For a layer with `text_attention`, and for no other.
          text_mask: False for padding.
        """
        if (text is None) != (self.text_attention is None):
            needs = "has no `text_attention`, and takes no" if text is not None else "needs"
            raise ValueError(f"DeformableDecoderLayer: this layer {needs} `text`.")
        with scope(implementation):
            placed = added(query, position)
            x = self.self_attention_norm(
                self.self_attention(placed, placed, query, residual=query, mask=mask)
            )
            if self.text_attention and self.text_attention_norm and text is not None:
                x = self.text_attention(
                    added(x, position), text, text, residual=x, key_valid=text_mask
                )
                x = self.text_attention_norm(x)
            attended = self.attention(
                added(x, position),
                source,
                reference_points,
                level_shapes,
                source_mask=source_mask,
            )
            if self.gate is not None:
                gates = jax.nn.sigmoid(self.gate(jnp.concatenate([x, attended], -1)))
                kept, taken = jnp.split(gates, 2, -1)
                x, attended = scaled(x, kept), taken * attended
            x = self.attention_norm(added(attended, x))
            return self.mlp_norm(self.mlp(x, residual=x))
