"""The mask decoder: tokens and the image attend to each other, and the tokens then pick masks."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxops import ops
from jaxops.models.sam2._prompt_encoder import FourierFeatures
from jaxops.models.sam2._types import Sam2Features, Sam2Masks
from jaxops.nn._layers import LayerNorm, Linear, Mlp
from jaxops.nn._pytree import pytree, static


@pytree
class Attention:
    """Multi-head attention with its projections, a residual, and the norm after it."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    norm: LayerNorm
    heads: int = static()

    def __call__(
        self, q: Array, k: Array, v: Array, residual: Array | None, key_valid: Array | None = None
    ) -> Array:
        width = self.output.weight.shape[0]
        q, k, v = (
            layer(x).reshape(*x.shape[:-1], self.heads, width // self.heads)
            for layer, x in ((self.query, q), (self.key, k), (self.value, v))
        )
        attended = lax.collapse(ops.attention(q, k, v, key_valid=key_valid), q.ndim - 2)
        return self.norm(self.output(attended, residual=residual))


@pytree
class TwoWayLayer:
    among_tokens: Attention
    tokens_to_image: Attention
    mlp: Mlp
    mlp_norm: LayerNorm
    image_to_tokens: Attention


@pytree
class Upscale:
    """A transposed convolution with a 2x2 kernel and stride 2."""

    kernel: Float[Array, "c 2 2 o"]
    bias: Float[Array, "o"]

    def __call__(self, x: Float[Array, "*b h w c"]) -> Array:
        *batch, h, w, _ = x.shape
        cells = ops.linear(x, lax.collapse(self.kernel, 1), jnp.tile(self.bias, 4))
        lines = cells.reshape(*batch, h, w, 2, 2 * len(self.bias)).swapaxes(-3, -2)
        return lines.reshape(*batch, 2 * h, 2 * w, len(self.bias))


@pytree
class MaskDecoder:
    """`output_tokens` are those of the object score, the IoUs, and then each mask."""

    output_tokens: Float[Array, "t c"]
    position: FourierFeatures
    layers: tuple[TwoWayLayer, ...]
    final_attention: Attention
    upscales: tuple[Upscale, Upscale]
    upscale_norm: LayerNorm
    mask_heads: tuple[Mlp, ...]
    iou_head: Mlp
    object_head: Mlp
    stability_margin: float = static()
    least_stability: float = static()

    def __call__(
        self,
        image: Float[Array, "*b h w c"],
        features: Sam2Features,
        prompts: Float[Array, "*b n c"],
        valid: Bool[Array, "*b n"],
    ) -> Sam2Masks:
        """Every mask: the single one first, then the candidates for an ambiguous prompt."""
        *batch, h, w, _ = image.shape
        fixed = jnp.broadcast_to(self.output_tokens, (*batch, *self.output_tokens.shape))
        tokens, flat = self._transform(
            jnp.concatenate([fixed, prompts], -2).astype(image.dtype),
            jnp.concatenate([jnp.ones(fixed.shape[:-1], bool), valid], -1),
            lax.collapse(image, len(batch), len(batch) + 2),
            lax.collapse(self.position.grid(h, w), 0, 2).astype(image.dtype),
        )
        x = ops.add(self.upscales[0](flat.reshape(image.shape)), features.medium)
        x = ops.add(self.upscales[1](self.upscale_norm(x, gelu=True)), features.fine)
        x = jax.nn.gelu(x, approximate=False)
        filters = [head(tokens[..., 2 + i, :]) for i, head in enumerate(self.mask_heads)]
        return Sam2Masks(
            jnp.einsum("...nc,...yxc->...nyx", jnp.stack(filters, -2), x),
            jax.nn.sigmoid(self.iou_head(tokens[..., 1, :])),
            self.object_head(tokens[..., 0, :])[..., 0],
        )

    def _transform(
        self, initial: Array, valid: Array, image: Array, position: Array
    ) -> tuple[Array, Array]:
        # The tokens' first values also serve as their position encoding.
        tokens = initial
        for index, layer in enumerate(self.layers):
            query, residual = (tokens, None) if index == 0 else (tokens + initial, tokens)
            tokens = layer.among_tokens(query, query, tokens, residual, valid)
            located = image + position
            tokens = layer.tokens_to_image(tokens + initial, located, image, tokens)
            tokens = layer.mlp_norm(layer.mlp(tokens, residual=tokens))
            image = layer.image_to_tokens(located, tokens + initial, tokens, image, valid)
        return self.final_attention(tokens + initial, image + position, image, tokens), image

    def choose(self, every: Sam2Masks, multimask: bool) -> Sam2Masks:
        """The candidates, or else the single mask, unless that is unstable and the best one serves.

        A mask is stable if moving its threshold by `stability_margin` barely changes its area.
        """
        logits, scores = every.logits, every.scores
        if multimask:
            return Sam2Masks(logits[..., 1:, :, :], scores[..., 1:], every.object_score)
        inner, outer = (
            (logits[..., :1, :, :] > threshold).sum((-2, -1), dtype=jnp.float32)
            for threshold in (self.stability_margin, -self.stability_margin)
        )
        best = 1 + scores[..., 1:].argmax(-1, keepdims=True)
        index = jnp.where(inner >= self.least_stability * outer, 0, best)
        return Sam2Masks(
            jnp.take_along_axis(logits, index[..., None, None], -3, mode="clip"),
            jnp.take_along_axis(scores, index, -1, mode="clip"),
            every.object_score,
        )
