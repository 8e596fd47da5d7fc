"""The mask decoder: tokens and the image attend to each other, and the tokens then pick masks.

It is written for one object in one image; `vmap` supplies the batch.
"""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxops import nn, ops
from jaxops._core.broadcast import broadcast_against, widened
from jaxops._core.pytree import pytree, static
from jaxops.models.sam2._prompt_encoder import FourierFeatures
from jaxops.models.sam2._settings import check_settings
from jaxops.models.sam2._types import Sam2Features, Sam2Masks

_TRANSFORMER_EPS, _UPSCALE_EPS = 1e-5, 1e-6  # Neither is in the configuration.


@pytree
class Attention:
    """Multi-head attention with its projections, a residual, and the norm after it."""

    attend: nn.MultiHeadAttention
    norm: nn.LayerNorm

    def __call__(
        self, q: Array, k: Array, v: Array, residual: Array | None, key_valid: Array | None = None
    ) -> Array:
        return self.norm(self.attend(q, k, v, residual=residual, key_valid=key_valid))


@pytree
class TwoWayLayer:
    among_tokens: Attention
    tokens_to_image: Attention
    mlp: nn.Mlp
    mlp_norm: nn.LayerNorm
    image_to_tokens: Attention


@pytree
class Upscale:
    """A transposed convolution with a 2x2 kernel and stride 2."""

    kernel: Float[Array, "c 2 2 o"]
    bias: Float[Array, "o"]

    @classmethod
    def init(cls, key: Array, inputs: int, outputs: int) -> Self:
        weight = nn.Linear.init(key, inputs, 4 * outputs).weight
        return cls(weight.reshape(inputs, 2, 2, outputs), jnp.zeros(outputs, "f4"))

    def __call__(self, x: Float[Array, "*b c"], skip: Float[Array, "*b 2 2 o"]) -> Array:
        """The cell that each pixel becomes, plus `skip`. They are not yet laid out as a map."""
        weight, bias = lax.collapse(self.kernel, 1), jnp.tile(widened(self.bias), 4)
        return ops.linear(x, weight, bias, residual=lax.collapse(skip, -3)).reshape(skip.shape)


def _gelu(x: Array) -> Array:
    """`jax.nn.gelu` uses erfc, which XLA computes several times more slowly."""
    wide = widened(x)
    return (0.5 * wide * (1 + lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def _to_cells(x: Array, levels: int) -> Array:
    """From a map to `[h, w, 2, 2, c]`, or with two levels to `[h, w, 2, 2, 2, 2, c]`."""
    for _ in range(levels):
        h, w, *rest = x.shape
        x = x.reshape(h, w // 2, 2, *rest).reshape(h // 2, 2, w // 2, 2, *rest).swapaxes(1, 2)
    return x


def _to_maps(x: Float[Array, "h w 2 2 2 2 n"]) -> Float[Array, "n 4*h 4*w"]:
    # One merge at a time, which explicit shardings can follow.
    return lax.collapse(lax.collapse(x.transpose(6, 0, 2, 4, 1, 3, 5), 4), 1, 4)


def skips_of(features: Sam2Features) -> tuple[Array, Array]:
    """The finer features, as `MaskDecoder.upscale` takes them."""
    return _to_cells(features.medium, 1), _to_cells(features.fine, 2)


@pytree
class MaskDecoder:
    """`output_tokens` are those of the object score, the IoUs, and then each mask."""

    output_tokens: Float[Array, "t c"]
    position: FourierFeatures
    layers: tuple[TwoWayLayer, ...]
    final_attention: Attention
    upscales: tuple[Upscale, Upscale]
    upscale_norm: nn.LayerNorm
    mask_heads: tuple[nn.Mlp, ...]
    iou_head: nn.Mlp
    object_head: nn.Mlp
    stability_margin: float = static()
    least_stability: float = static()

    @classmethod
    def init(cls, key: Array, **settings: Any) -> Self:
        s = check_settings(settings)
        c, masks, narrow = s.width, s.candidates + 1, s.width // s.downsample
        keys = iter(jax.random.split(key, 14 + masks))
        norm = partial(nn.LayerNorm.init, None, c, eps=_TRANSFORMER_EPS)

        def attention(inner: int) -> Attention:
            attend = nn.MultiHeadAttention.init(next(keys), c, heads=s.decoder_heads, inner=inner)
            return Attention(attend, norm())

        def mlp(hidden: list[int], outputs: int) -> nn.Mlp:
            return nn.Mlp.init(next(keys), c, hidden, outputs, activation="relu")

        def layer() -> TwoWayLayer:
            middle = mlp([s.decoder_mlp], c), norm()
            return TwoWayLayer(attention(c), attention(narrow), *middle, attention(narrow))

        return cls(
            output_tokens=jax.random.normal(next(keys), (2 + masks, c), "f4"),
            position=FourierFeatures.init(c),
            layers=(layer(), layer()),
            final_attention=attention(narrow),
            upscales=(
                Upscale.init(next(keys), c, c // 4),
                Upscale.init(next(keys), c // 4, c // 8),
            ),
            upscale_norm=nn.LayerNorm.init(None, c // 4, eps=_UPSCALE_EPS),
            mask_heads=tuple(mlp([c, c], c // 8) for _ in range(masks)),
            iou_head=mlp([s.iou_width] * (s.iou_depth - 1), masks),
            object_head=mlp([c, c], 1),
            stability_margin=s.stability_margin,
            least_stability=s.least_stability,
        )

    @property
    def settings(self) -> dict[str, Any]:
        attend = self.final_attention.attend
        width, narrow = attend.query.weight.shape[-2:]
        return {
            "width": width,
            "decoder_heads": attend.heads,
            "decoder_mlp": self.layers[0].mlp.layers[0].weight.shape[-1],
            "downsample": width // narrow,
            "candidates": len(self.mask_heads) - 1,
            "iou_depth": len(self.iou_head.layers),
            "iou_width": self.iou_head.layers[0].weight.shape[-1],
            "stability_margin": self.stability_margin,
            "least_stability": self.least_stability,
        }

    def __call__(
        self,
        image: Float[Array, "h w c"],
        features: Sam2Features,
        prompts: Float[Array, "n c"],
        valid: Bool[Array, "n"],
    ) -> tuple[Sam2Masks, Array]:
        """Every mask and its token: the single one, then the candidates for an ambiguous prompt."""
        tokens, image = self.transform(image, self.positions(image), prompts, valid)
        logits = self.upscale(image, skips_of(features), self.filters(tokens))
        every = Sam2Masks(logits, self.scores(tokens), self.object_head(tokens[0])[0])
        return every, tokens[2 : 2 + len(self.mask_heads)]

    def positions(self, image: Float[Array, "h w c"]) -> Float[Array, "h*w c"]:
        return lax.collapse(self.position.grid(*image.shape[:2]), 0, 2).astype(image.dtype)

    def transform(
        self, image: Float[Array, "h w c"], positions: Array, prompts: Array, valid: Array
    ) -> tuple[Array, Array]:
        """The tokens and the image, after they have attended to each other."""
        initial = jnp.concatenate([widened(self.output_tokens), prompts])
        tokens, flat = self._attend(
            # Under `vmap`, several pictures may share these tokens.
            broadcast_against(initial, image[0, 0]).astype(image.dtype),
            jnp.pad(valid, (len(self.output_tokens), 0), constant_values=True),
            lax.collapse(image, 0, 2),
            positions,
        )
        return tokens, flat.reshape(image.shape)

    def scores(self, tokens: Array) -> Array:
        """Each mask's predicted IoU."""
        return jax.nn.sigmoid(self.iou_head(tokens[1]))

    def filters(self, tokens: Array) -> Array:
        """For each mask, the weights that make its logits of the upscaled image's channels."""
        return jnp.stack([head(tokens[2 + i]) for i, head in enumerate(self.mask_heads)])

    def upscale(self, image: Array, skips: tuple[Array, Array], filters: Array) -> Array:
        """Each filter's logits, at four times the size of the transformed image."""
        x = self.upscale_norm(self.upscales[0](image, skips[0]), gelu=True)
        x = _gelu(self.upscales[1](x, skips[1]))
        return _to_maps(jnp.einsum("...c,nc->...n", x, filters))

    def _attend(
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
            return Sam2Masks(logits[1:], scores[1:], every.object_score)
        inner, outer = (
            (logits[0] > sign * self.stability_margin).sum(dtype="f4") for sign in (1, -1)
        )
        index = jnp.where(inner >= self.least_stability * outer, 0, 1 + scores[1:].argmax())
        logits, scores = (lax.select_n(index.astype(jnp.int32), *x)[None] for x in (logits, scores))
        return Sam2Masks(logits, scores, every.object_score)
