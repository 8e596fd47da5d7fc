"""The post-norm encoder and decoder layers of the Deformable DETR family."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxops._core import options
from jaxops._core.broadcast import added, scaled
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops.nn._attention import MultiHeadAttention
from jaxops.nn._deformable import DeformableAttention
from jaxops.nn._dense import Linear, Mlp
from jaxops.nn._dropout import dropout, split_key
from jaxops.nn._norms import LayerNorm
from jaxops.nn._transformer import add_branch
from jaxops.ops._deformable import LevelShapes
from jaxops.ops._math import Activation


def _mlp(key: Array, channels: int, hidden: int | None, activation: Activation, rate: float) -> Mlp:
    hidden = 4 * channels if hidden is None else hidden
    return Mlp.init(key, channels, hidden, activation=activation, dropout=rate)


@pytree
class DeformableEncoderLayer:
    """Deformable attention of a pyramid to itself, and then an MLP."""

    attention: DeformableAttention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm
    dropout: float = static(default=0.0)

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        *,
        hidden: int | None = None,
        activation: Activation = "relu",
        eps: float = 1e-5,
        dropout: float = 0.0,
        **attention: Any,
    ) -> Self:
        """Makes a layer with random weights. Further keywords go to `DeformableAttention.init`.

        Args:
          hidden: The MLP's width; four times the channels unless given.
          dropout: The rate for the MLP's hidden layer and for each branch's result.
        """
        keys, rate = jax.random.split(key), options.rate(cls.__name__, "dropout", dropout)
        return cls(
            DeformableAttention.init(keys[0], channels, **attention),
            LayerNorm.init(None, channels, eps=eps),
            _mlp(keys[1], channels, hidden, activation, rate),
            LayerNorm.init(None, channels, eps=eps),
            rate,
        )

    def __call__(
        self,
        source: Float[Array, "*b s c"],
        reference_points: Float[Array, "*#b s #l 2"],
        level_shapes: LevelShapes,
        *,
        position: Float[Array, "*#b s c"] | None = None,
        source_mask: Bool[Array, "*#b s"] | None = None,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b s c"]:
        """See `DeformableAttention` for the arguments that it shares.

        Args:
          position: Added to the queries alone.
          key: Turns dropout on.
        """
        keys = split_key(key, 2)
        with scope(implementation):
            attended = self.attention(
                added(source, position),
                source,
                reference_points,
                level_shapes,
                source_mask=source_mask,
            )
            x = self.attention_norm(added(dropout(attended, self.dropout, keys[0]), source))
            return self.mlp_norm(add_branch(partial(self.mlp, x), x, keys[1], self.dropout))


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
    dropout: float = static(default=0.0)

    @classmethod
    def init(
        cls,
        key: Array,
        channels: int,
        *,
        hidden: int | None = None,
        activation: Activation = "relu",
        eps: float = 1e-5,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        text: bool = False,
        **attention: Any,
    ) -> Self:
        """Makes a layer with random weights. The keywords are the encoder layer's, and two more.

        Args:
          attention_dropout: The rate for the weights of the attention among queries and to text.
          text: Whether the layer also attends to text.
        """
        keys, rate = jax.random.split(key, 4), options.rate(cls.__name__, "dropout", dropout)
        deformable = DeformableAttention.init(keys[0], channels, **attention)
        norm = partial(LayerNorm.init, None, channels, eps=eps)
        multi_head = partial(
            MultiHeadAttention.init, heads=deformable.heads, dropout=attention_dropout
        )
        has_text = options.flag(cls.__name__, "text", text)
        return cls(
            multi_head(keys[1], channels),
            norm(),
            deformable,
            norm(),
            _mlp(keys[2], channels, hidden, activation, rate),
            norm(),
            text_attention=multi_head(keys[3], channels) if has_text else None,
            text_attention_norm=norm() if has_text else None,
            dropout=rate,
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
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b q c"]:
        """See `DeformableAttention` for the arguments that it shares.

        Args:
          position: Added to the queries and their keys, never to values.
          mask: True where a query may see another.
          text: For a layer with `text_attention`, and for no other.
          text_mask: False for padding.
          key: Turns dropout on.
        """
        if (text is None) != (self.text_attention is None):
            needs = "has no `text_attention`, and takes no" if text is not None else "needs"
            raise ValueError(f"DeformableDecoderLayer: this layer {needs} `text`.")
        keys = split_key(key, 4)
        with scope(implementation):
            placed = added(query, position)
            among = partial(self.self_attention, placed, placed, query, mask=mask)
            x = self.self_attention_norm(add_branch(among, query, keys[0], self.dropout))
            if self.text_attention and self.text_attention_norm and text is not None:
                to_text = partial(
                    self.text_attention, added(x, position), text, key_valid=text_mask
                )
                x = self.text_attention_norm(add_branch(to_text, x, keys[1], self.dropout))
            attended = self.attention(
                added(x, position),
                source,
                reference_points,
                level_shapes,
                source_mask=source_mask,
            )
            attended = dropout(attended, self.dropout, keys[2])
            if self.gate is not None:
                gates = jax.nn.sigmoid(self.gate(jnp.concatenate([x, attended], -1)))
                kept, taken = jnp.split(gates, 2, -1)
                x, attended = scaled(x, kept), taken * attended
            x = self.attention_norm(added(attended, x))
            return self.mlp_norm(add_branch(partial(self.mlp, x), x, keys[3], self.dropout))
