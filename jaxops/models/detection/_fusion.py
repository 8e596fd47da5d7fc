"""A layer of Grounding DINO's encoder, in which the picture and the text inform each other."""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxops import nn, ops
from jaxops._core.broadcast import added, widened
from jaxops._core.pytree import pytree, static
from jaxops.models.detection._parts import for_each_item
from jaxops.nn._attention import split_channels
from jaxops.nn._dense import with_gain
from jaxops.nn._dropout import split_key
from jaxops.nn._transformer import add_branch

_FIRST_GAIN = 1e-4


class Context(NamedTuple):
    """What all the layers share."""

    level_shapes: Any
    references: Float[Array, "*b s l 2"]
    image_position: Float[Array, "*#b s c"]
    image_valid: Bool[Array, "*b s"] | None
    text_position: Float[Array, "*b t c"]
    text_valid: Bool[Array, "*b t"]
    text_mask: Bool[Array, "*b t t"]


@pytree
class Side:
    """The weights with which the picture, or the text, takes part in a fusion."""

    norm: nn.LayerNorm
    key: nn.Linear  # Its result serves as the queries too.
    value: nn.Linear
    output: nn.Linear
    gain: Float[Array, "c"]

    @classmethod
    def init(cls, key: Array, channels: int, inner: int, eps: float) -> Self:
        first, second, third = jax.random.split(key, 3)
        return cls(
            nn.LayerNorm.init(None, channels, eps=eps),
            nn.Linear.init(first, channels, inner),
            nn.Linear.init(second, channels, inner),
            nn.Linear.init(third, inner, channels),
            jnp.full(channels, _FIRST_GAIN, "f4"),
        )


def _by_head(x: Array, weights: Array) -> Array:
    """`[*b, heads, t, k]` times `[heads, k, n]`."""
    return jax.vmap(ops.linear, (-3, 0), -3)(x, weights)


@pytree
class Fusion:
    """Attention from the pixels to the tokens and back, with one set of scores.

    No pixel is projected. The picture's three projections are applied to the few tokens instead,
    so that each head of each token becomes one key, and one value, in the pixels' own channels.
    """

    image: Side
    text: Side
    heads: int = static()
    drop_rate: float = static()

    def __call__(
        self, image: Array, text: Array, context: Context, key: Array | None
    ) -> tuple[Array, Array]:
        image, text, keys = self.image.norm(image), self.text.norm(text), split_key(key, 2)
        text_keys = self._heads(self.text.key(widened(text)))
        text_keys *= text_keys.shape[-1] ** -0.5
        # A pixel's score is its product with a folded key, plus an offset from the bias.
        folded = _by_head(text_keys, self._heads(self.image.key.weight).mT)
        offsets = _by_head(text_keys, split_channels(self.image.key[1], self.heads)[..., None])
        folded, offsets = lax.collapse(folded, -3, -1), lax.collapse(offsets, -3)

        def to_image(residual: Array | None, key: Any) -> Array:
            return self._read_text(image, text, folded, offsets, context.text_valid, residual)

        def to_text(residual: Array | None, key: Any) -> Array:
            return self._read_image(image, folded, context.image_valid, residual)

        return (
            add_branch(to_image, image, keys[0], 0.0, self.drop_rate),
            add_branch(to_text, text, keys[1], 0.0, self.drop_rate),
        )

    def _heads(self, x: Array) -> Array:
        """From `[*b, rows, heads * k]` to `[*b, heads, rows, k]`."""
        return split_channels(x, self.heads).swapaxes(-2, -3)

    def _read_text(
        self,
        image: Array,
        text: Array,
        keys: Array,
        offsets: Array,
        valid: Array,
        residual: Array | None,
    ) -> Array:
        rank, output = image.ndim - 2, with_gain(self.image.output, self.image.gain)
        values = self._heads(self.text.value(widened(text)))
        values = lax.collapse(_by_head(values, self._heads(output.weight.T).mT), -3, -1)
        # Each picture has its own text, and so its own weights in both products.
        scores = for_each_item(ops.linear, rank, image, keys.mT, offsets)
        scores = split_channels(widened(scores), self.heads)
        shares = jax.nn.softmax(scores, where=valid[..., None, None, :]).astype(image.dtype)

        def mix(shares: Array, values: Array, *skip: Array) -> Array:
            return nn.Linear(values, output.bias)(shares, residual=skip[0] if skip else None)

        skip = [] if residual is None else [residual]
        return for_each_item(mix, rank, lax.collapse(shares, -2), values, *skip)

    def _read_image(
        self, image: Array, queries: Array, valid: Array | None, residual: Array | None
    ) -> Array:
        """The offsets are the same for all pixels, so this softmax does not need them."""
        pixels, queries = image[..., None, :], queries[..., None, :].astype(image.dtype)
        means = ops.attention(queries, pixels, pixels, scale=1.0, key_valid=valid)[..., 0, :]
        means = means.reshape(*means.shape[:-2], self.heads, -1, means.shape[-1])
        values = _by_head(means, self._heads(self.image.value.weight)).swapaxes(-2, -3)
        values = added(lax.collapse(values, -2), self.image.value.bias)
        return with_gain(self.text.output, self.text.gain)(values, residual=residual)


@pytree
class TextLayer:
    """Attention within each phrase, and then an MLP."""

    attention: nn.MultiHeadAttention
    attention_norm: nn.LayerNorm
    mlp: nn.Mlp
    mlp_norm: nn.LayerNorm

    def __call__(self, text: Array, context: Context, key: Array | None) -> Array:
        placed, mask = added(text, context.text_position), context.text_mask[..., None, :, :]
        x = self.attention(placed, placed, text, mask=mask, residual=text, key=key)
        x = self.attention_norm(x)
        return self.mlp_norm(self.mlp(x, residual=x))


@pytree
class EncoderLayer:
    fusion: Fusion
    text: TextLayer
    image: nn.DeformableEncoderLayer

    @classmethod
    def init(
        cls, key: Array, channels: int, drop_rate: float, attention_dropout: float, **form: Any
    ) -> Self:
        """`form` is the deformable layer's. The other two have half its heads and hidden width."""
        keys, heads, inner = jax.random.split(key, 5), form["heads"] // 2, form["hidden"] // 2
        if not heads or inner % heads:
            raise ValueError(
                f"GroundingDino: half of the encoder's {form['heads']} heads must divide half of "
                f"its hidden width, {form['hidden']}."
            )
        norm = partial(nn.LayerNorm.init, None, channels, eps=form["eps"])
        image, text = (Side.init(own, channels, inner, form["eps"]) for own in keys[:2])
        return cls(
            Fusion(image, text, heads, drop_rate),
            TextLayer(
                nn.MultiHeadAttention.init(
                    keys[2], channels, heads=heads, dropout=attention_dropout
                ),
                norm(),
                nn.Mlp.init(keys[3], channels, inner, activation=form["activation"]),
                norm(),
            ),
            nn.DeformableEncoderLayer.init(keys[4], channels, **form),
        )

    def __call__(
        self, image: Array, text: Array, context: Context, key: Array | None
    ) -> tuple[Array, Array]:
        keys = split_key(key, 3)
        image, text = self.fusion(image, text, context, keys[0])
        image = self.image(
            image,
            context.references,
            context.level_shapes,
            position=context.image_position,
            source_mask=context.image_valid,
            key=keys[1],
        )
        return image, self.text(text, context, keys[2])
