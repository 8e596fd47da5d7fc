"""The mask decoder for a grid of single clicks on one picture.

A click has eight tokens, and the image thousands. So it is less arithmetic to apply the image's
projections to the tokens, one head at a time, than to the image.
"""

import os
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops import nn, ops
from jaxops._core.broadcast import added
from jaxops._core.pytree import pytree, static
from jaxops.models.sam2._decoder import Attention, MaskDecoder, skips_of
from jaxops.models.sam2._network import Network
from jaxops.models.sam2._prompt_encoder import PromptEncoder
from jaxops.models.sam2._types import Sam2Features
from jaxops.nn._attention import split_channels
from jaxops.ops._int8 import as_floats


@pytree
class KnownKeys:
    """Attention from the tokens to an image that is the same for all clicks."""

    attend: nn.MultiHeadAttention
    keys: Float[Array, "n h d"]
    values: Float[Array, "n h d"]

    def __call__(self, q: Array, k: Array, v: Array, residual: Array, key_valid: None) -> Array:
        attend = self.attend
        mixed = ops.attention(split_channels(attend.query(q), attend.heads), self.keys, self.values)
        return attend.output(lax.collapse(mixed, 1), residual=residual)


@pytree
class FewQueries:
    """Attention from the tokens to the image, which is read without being projected.

    The keys' bias adds the same to all of a query's scores, so it is left out.
    """

    attend: nn.MultiHeadAttention

    def __call__(self, q: Array, k: Array, v: Array, residual: Array, key_valid: None) -> Array:
        attend, heads = self.attend, self.attend.heads
        q = split_channels(attend.query(q), heads)
        wide = jnp.einsum(
            "thd,chd->thc", q, split_channels(as_floats(attend.key.weight), heads).astype(q.dtype)
        )
        queries, scale = lax.collapse(wide, 0, 2)[:, None], q.shape[-1] ** -0.5
        mixed = ops.attention(queries, k[:, None], v[:, None], scale=scale).reshape(wide.shape)
        to_values = split_channels(as_floats(attend.value.weight), heads).astype(q.dtype)
        values = lax.collapse(jnp.einsum("thc,chd->thd", mixed, to_values), 1)
        return attend.output(added(values, attend.value.bias), residual=residual)


@pytree
class WantedQueries:
    """`FewQueries`, for only those tokens that are read afterwards."""

    attend: nn.MultiHeadAttention
    wanted: tuple[int, ...] = static()

    def __call__(self, q: Array, k: Array, v: Array, residual: Array, key_valid: None) -> Array:
        rows = np.array(self.wanted)
        return residual.at[rows].set(FewQueries(self.attend)(q[rows], k, v, residual[rows], None))


@pytree
class FewKeys:
    """Attention from the image to the tokens, as two dense layers with a softmax between them.

    A single click has no padding, so every token is valid.
    """

    attend: nn.MultiHeadAttention

    def __call__(self, q: Array, k: Array, v: Array, residual: Array, key_valid: Array) -> Array:
        attend, heads = self.attend, self.attend.heads
        k, v = (split_channels(x, heads).astype("f4") for x in (attend.key(k), attend.value(v)))
        k *= k.shape[-1] ** -0.5
        weight, bias = (
            lax.collapse(
                jnp.einsum("...hd,thd->...ht", split_channels(x, heads).astype("f4"), k), -2
            )
            for x in attend.query
        )
        weights = lax.collapse(ops.softmax(split_channels(ops.linear(q, weight, bias), heads)), 1)
        outputs = as_floats(attend.output.weight).reshape(*v.shape[1:], -1).astype("f4")
        mixing = lax.collapse(jnp.einsum("thd,hdc->htc", v, outputs), 0, 2)
        return ops.linear(weights, mixing, attend.output.bias, residual=residual)


@pytree
class KnownQueries:
    """`FewKeys`, for an image that is the same for all clicks, and so has been projected."""

    attend: nn.MultiHeadAttention
    queries: Float[Array, "n inner"]

    def __call__(self, q: Array, k: Array, v: Array, residual: Array, key_valid: Array) -> Array:
        inner = self.queries.shape[-1]
        unchanged = nn.Linear(jnp.eye(inner, dtype="f4"), jnp.zeros(inner, "f4"))
        attend = FewKeys(replace(self.attend, query=unchanged))
        return attend(self.queries, k, v, residual, key_valid)


def _together(clicks: int) -> int:
    """On a CPU, about a click for each core. More would push their images out of the cache."""
    enough = (os.cpu_count() or 1) if jax.default_backend() == "cpu" else clicks
    return next(n for n in range(min(enough, clicks), clicks + 1) if clicks % n == 0)


def _with(attention: Attention, kind: Any, *more: Any) -> Attention:
    return replace(attention, attend=kind(attention.attend, *more))


@pytree
class GridDecoder:
    """The decoder with those attentions, and all of its inputs that no click changes."""

    prompt_encoder: PromptEncoder
    decoder: MaskDecoder
    image: Float[Array, "h w c"]
    positions: Float[Array, "h*w c"]
    skips: tuple[Array, Array]

    @classmethod
    def of(cls, sam: Network, features: Sam2Features) -> Self:
        decoder = sam.mask_decoder
        image = sam.prompt_encoder(added(features.coarse, sam.no_memory))[2]
        flat, positions = lax.collapse(image, 0, 2), decoder.positions(image)
        located, (first, second) = flat + positions, decoder.layers
        reads, writes = first.tokens_to_image.attend, first.image_to_tokens.attend
        known = (split_channels(x, reads.heads) for x in (reads.key(located), reads.value(flat)))
        first = replace(
            first,
            tokens_to_image=_with(first.tokens_to_image, KnownKeys, *known),
            image_to_tokens=_with(first.image_to_tokens, KnownQueries, writes.query(located)),
        )
        second = replace(
            second,
            tokens_to_image=_with(second.tokens_to_image, FewQueries),
            image_to_tokens=_with(second.image_to_tokens, FewKeys),
        )
        wanted = 1, *range(3, len(decoder.output_tokens))  # The IoUs' token, and the candidates'.
        final = _with(decoder.final_attention, WantedQueries, wanted)
        decoder = replace(decoder, layers=(first, second), final_attention=final)
        return cls(sam.prompt_encoder, decoder, image, positions, skips_of(features))

    def __call__(self, clicks: Float[Array, "n 2"], min_score: Array) -> tuple[Array, Array]:
        """The scores and logits of each click's candidates.

        A click with no score of at least `min_score` is not upscaled, and its logits are 0.
        """

        def transform(click: Array) -> tuple[Array, Array, Array]:
            prompts = self.prompt_encoder.click_tokens(self.image, click)
            valid = jnp.ones(len(prompts), bool)
            tokens, image = decoder.transform(self.image, self.positions, prompts, valid)
            return decoder.scores(tokens)[1:].astype("f4"), decoder.filters(tokens)[1:], image

        def upscale(click: tuple[Array, Array, Array]) -> Array:
            scores, filters, image = click
            return lax.cond(
                (scores >= min_score).any(),
                lambda: decoder.upscale(image, self.skips, filters).astype("f4"),
                lambda: jnp.zeros((len(scores), 4 * h, 4 * w), "f4"),
            )

        def decode(clicks: Array) -> tuple[Array, Array]:
            transformed = jax.vmap(transform)(clicks)
            return transformed[0], lax.map(upscale, transformed)

        decoder, (h, w, _) = self.decoder, self.image.shape
        results = lax.map(decode, clicks.reshape(-1, _together(len(clicks)), 2))
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)
