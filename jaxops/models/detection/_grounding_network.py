"""Grounding DINO's network, which is pure."""

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logit
from jaxtyping import Array, Bool, Float, Int

from jaxops import nn
from jaxops._core import options
from jaxops._core.broadcast import added, broadcast_against, widened
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import gathered
from jaxops._core.signature import as_array
from jaxops.checkpoint._settings import MOST_LAYERS, checked, setting, without
from jaxops.models._swin import Swin
from jaxops.models._vit import small_normal
from jaxops.models.detection import _parts, _text
from jaxops.models.detection._bert import Bert
from jaxops.models.detection._fusion import Context, EncoderLayer
from jaxops.models.detection._types import DetectorOutput, LossSettings
from jaxops.nn._dropout import split_key

NAME = "GroundingDino"
_NECK_GROUPS = 32
_LOGIT_MARGIN = 1e-5


@dataclass(frozen=True)
class GroundingSettings:
    channels: int = setting(256, "d_model")
    queries: int = setting(900, "num_queries")
    levels: int = setting(4, "num_feature_levels", most=MOST_LAYERS)
    encoder_depth: int = setting(6, "encoder_layers", most=MOST_LAYERS)
    encoder_heads: int = setting(8, "encoder_attention_heads")
    encoder_hidden: int = setting(2048, "encoder_ffn_dim")
    encoder_points: int = setting(4, "encoder_n_points")
    decoder_depth: int = setting(6, "decoder_layers", most=MOST_LAYERS)
    decoder_heads: int = setting(8, "decoder_attention_heads")
    decoder_hidden: int = setting(2048, "decoder_ffn_dim")
    decoder_points: int = setting(4, "decoder_n_points")
    activation: str = setting("relu")
    eps: float = setting(1e-5, "layer_norm_eps")
    temperature: float = setting(20.0, "positional_embedding_temperature")
    longest_text: int = setting(256, "max_text_len")
    shared_boxes: bool = setting(True, "decoder_bbox_embed_share")
    score_bias: bool = setting(False)  # MM-Grounding-DINO scales its scores, and adds a bias.
    shared_bias: bool = setting(False)
    dropout: float = setting(0.1, "dropout")
    attention_dropout: float = setting(0.0, "attention_dropout")
    drop_rate: float = setting(0.1, "fusion_droppath")
    size: tuple[int, ...] = setting(
        (800, 1333)
    )  # The limits of `detect`'s shorter and longer side.
    tokenizer: str = setting("")  # The text of its file.
    int8: bool = setting(False)


@pytree
class GroundingNetwork:
    """`box_heads` and `score_biases` have one member for each decoder layer, or one for all."""

    backbone: Swin
    neck: tuple[tuple[nn.Conv2d, nn.GroupNorm], ...]
    level_embedding: Float[Array, "levels c"]
    bert: Bert
    text_projection: nn.Linear
    encoder: tuple[EncoderLayer, ...]
    proposal_projection: nn.Linear
    proposal_norm: nn.LayerNorm
    proposal_box_head: nn.Mlp
    proposal_bias: Float[Array, ""] | None
    queries: Float[Array, "q c"]
    position_head: nn.Mlp
    decoder: tuple[nn.DeformableDecoderLayer, ...]
    norm: nn.LayerNorm
    box_heads: tuple[nn.Mlp, ...]
    score_biases: tuple[Array, ...] | None
    temperature: float = static()
    longest_text: int = static()
    size: tuple[int, ...] = static()
    tokenizer: str = static()
    loss: LossSettings = static()

    @classmethod
    def init(
        cls, key: Array, *, backbone: Any = (), text: Any = (), loss: Any = (), **settings: Any
    ) -> Self:
        """Makes a model with random weights, which is Grounding DINO tiny unless told otherwise.

        Args:
          backbone, text, loss: Dicts of settings for `Swin`, for BERT, and for `detection_loss`.
        """
        s, keys = (
            checked(GroundingSettings, NAME, settings),
            (jax.random.fold_in(key, i) for i in itertools.count()),
        )
        c, form = s.channels, {"backbone_stages": (1, 2, 3)} | dict(backbone) | {"int8": s.int8}
        swin, bert = Swin.init(next(keys), **form), Bert.init(next(keys), **dict(text))
        widths = [len(norm.scale) for norm in swin.stage_norms or () if norm]
        if not 0 < len(widths) <= s.levels or len(s.size) != 2 or s.size[0] > s.size[1]:
            raise ValueError(
                f"{NAME}: the backbone must give from 1 to {s.levels} `levels`, and `size` must be "
                f"a shorter and a longer side; got {len(widths)} and {s.size}."
            )
        convolutions = [nn.Conv2d.init(next(keys), width, c, 1) for width in widths] + [
            nn.Conv2d.init(next(keys), c if level else widths[-1], c, 3, stride=2, padding=1)
            for level in range(s.levels - len(widths))
        ]
        shared: dict[str, Any] = {"levels": s.levels, "activation": s.activation, "eps": s.eps}
        shared |= {"dropout": s.dropout, "attention_dropout": s.attention_dropout}

        encoding = shared | {"heads": s.encoder_heads, "hidden": s.encoder_hidden}
        decoding: dict[str, Any] = {"heads": s.decoder_heads, "hidden": s.decoder_hidden}
        decoding |= shared | {"text": True}

        def encoder_layer() -> EncoderLayer:
            rate = options.rate(NAME, "drop_rate", s.drop_rate)
            layer = EncoderLayer.init(next(keys), c, rate, points=s.encoder_points, **encoding)
            return replace(layer, image=_without_hidden_dropout(layer.image))

        def decoder_layer() -> nn.DeformableDecoderLayer:
            layer = nn.DeformableDecoderLayer.init(
                next(keys), c, points=s.decoder_points, **decoding
            )
            return _without_hidden_dropout(layer)

        def per_layer(is_shared: bool) -> range:
            return range(1 if is_shared else s.decoder_depth)

        biases = tuple(jnp.float32(_parts.RARE) for _ in per_layer(s.shared_bias))
        return cls(
            backbone=swin,
            neck=tuple((x, nn.GroupNorm.init(None, c, groups=_NECK_GROUPS)) for x in convolutions),
            level_embedding=jax.random.normal(next(keys), (s.levels, c), "f4"),
            bert=bert,
            text_projection=nn.Linear.init(next(keys), bert.words.shape[-1], c),
            encoder=tuple(encoder_layer() for _ in range(s.encoder_depth)),
            proposal_projection=nn.Linear.init(next(keys), c, c),
            proposal_norm=nn.LayerNorm.init(None, c, eps=s.eps),
            proposal_box_head=_parts.box_head(next(keys), c),
            proposal_bias=jnp.float32(_parts.RARE) if s.score_bias else None,
            queries=small_normal(next(keys), s.queries, c),
            position_head=_parts.position_head(next(keys), c),
            decoder=tuple(decoder_layer() for _ in range(s.decoder_depth)),
            norm=nn.LayerNorm.init(None, c, eps=s.eps),
            box_heads=tuple(_parts.box_head(next(keys), c) for _ in per_layer(s.shared_boxes)),
            score_biases=biases if s.score_bias else None,
            temperature=s.temperature,
            longest_text=min(s.longest_text, bert.positions.shape[-2]),
            size=s.size,
            tokenizer=s.tokenizer,
            loss=checked(LossSettings, NAME, dict(loss)),
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which `init` makes a model of this form."""
        first, decoder = self.encoder[0], self.decoder[0]
        sizes: dict[str, Any] = {}
        for role, layer in (("encoder", first.image), ("decoder", decoder)):
            sizes[f"{role}_depth"] = len(getattr(self, role))
            sizes[f"{role}_heads"] = layer.attention.heads
            sizes[f"{role}_hidden"] = layer.mlp.layers[0].weight.shape[-1]
            sizes[f"{role}_points"] = layer.attention.points[0]
        return sizes | {
            "backbone": without(self.backbone.settings, "int8"),
            "text": self.bert.settings,
            "loss": asdict(self.loss),
            "channels": self.queries.shape[-1],
            "queries": self.queries.shape[-2],
            "levels": len(self.neck),
            "activation": decoder.mlp.activation,
            "eps": self.norm.eps,
            "temperature": self.temperature,
            "longest_text": self.longest_text,
            "shared_boxes": len(self.box_heads) == 1,
            "score_bias": self.score_biases is not None,
            "shared_bias": len(self.score_biases or ()) == 1,
            "dropout": decoder.dropout,
            "attention_dropout": decoder.self_attention.dropout,
            "drop_rate": first.fusion.drop_rate,
            "size": self.size,
            "tokenizer": self.tokenizer,
            "int8": self.backbone.settings["int8"],
        }

    def __call__(
        self,
        pixels: Float[Array, "*b h w 3"],
        input_ids: Int[Array, "*b t"],
        attention_mask: Bool[Array, "*b t"] | None = None,
        pixel_mask: Bool[Array, "*b h w"] | None = None,
        *,
        token_type_ids: Int[Array, "*b t"] | None = None,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> DetectorOutput:
        """Scores boxes in normalised pixels against each token of a text, in the pixels' dtype.

        Args:
          input_ids: As `tokenize` gives them. One past the vocabulary gives NaN.
          attention_mask: False or 0 for padded tokens. Unless given, those are the ids of 0.
          pixel_mask: False or 0 for padding, which lies to the right of the picture and below it.
          key: Turns dropout and stochastic depth on.
        """
        shape, length = (
            _parts.check_pixels(NAME, pixels),
            as_array(NAME, "input_ids", input_ids).shape[-1:],
        )
        if not length or not 0 < length[0] <= self.longest_text:
            raise ValueError(
                f"{NAME}: `input_ids` must be [*b, t] with t from 1 to the model's limit of "
                f"{self.longest_text} tokens, got {input_ids.shape}."
            )

        def per_token(name: str, given: Any, default: Any) -> Array:
            value = default if given is None else given
            return _parts.check_integers(NAME, name, value, shape[:-2] + length)

        ids = per_token("input_ids", input_ids, None).astype("i4")
        valid = per_token("attention_mask", attention_mask, ids != _text.PAD).astype(bool)
        types = per_token("token_type_ids", token_type_ids, jnp.zeros_like(ids)).astype("i4")
        if pixel_mask is not None:
            pixel_mask = _parts.check_integers(NAME, "pixel_mask", pixel_mask, shape).astype(bool)
        with scope(implementation):
            return _run(self, pixels, pixel_mask, ids, valid, types, key)


def _without_hidden_dropout(layer: Any) -> Any:
    return replace(layer, mlp=replace(layer.mlp, dropout=0.0))


def _pyramid(model: GroundingNetwork, pixels: Array, key: Array | None) -> list[Array]:
    stages = zip(
        model.backbone(pixels, key=key).stages, model.backbone.stage_norms or (), strict=True
    )
    inputs, maps = [x for x, norm in stages if norm], list[Array]()
    for level, (convolution, norm) in enumerate(model.neck):
        x = inputs[min(level, len(inputs) - 1)] if level <= len(inputs) else maps[-1]
        maps.append(norm(convolution(x)))
    return maps


def _scores(x: Array, text: Array, valid: Array, bias: Array | None) -> Array:
    scores = _parts.dot_products(widened(x), widened(text))
    scores = scores if bias is None else added(scores * x.shape[-1] ** -0.5, bias)
    return jnp.where(valid[..., None, :], scores, -jnp.inf)


def _moved(boxes: Array, change: Array) -> Array:
    return jax.nn.sigmoid(logit(boxes.clip(_LOGIT_MARGIN, 1 - _LOGIT_MARGIN)) + widened(change))


def _propose(
    model: GroundingNetwork, image: Array, text: Array, valid: Array, masks: list[Array]
) -> tuple[Array, Array]:
    """The pixels that best match any token, and a box for each. No gradient passes."""
    anchors, usable = _parts.anchors(masks)
    x = model.proposal_norm(model.proposal_projection(jnp.where(usable[..., None], image, 0)))
    best = _scores(x, text, valid, model.proposal_bias).max(-1)
    selected = _parts.select(NAME, best, len(model.queries))
    # An anchor that may not be used becomes a box of ones.
    starts = _parts.take_rows(jnp.where(usable[..., None], logit(anchors), jnp.inf), selected)
    changes = model.proposal_box_head(_parts.take_rows(x, selected))
    return selected, lax.stop_gradient(jax.nn.sigmoid(starts.astype(changes.dtype) + changes))


@jax.jit
def _run(
    model: GroundingNetwork,
    pixels: Array,
    pixel_mask: Array | None,
    ids: Array,
    valid: Array,
    types: Array,
    key: Array | None,
) -> DetectorOutput:
    model, channels = gathered(model), model.queries.shape[-1]
    keys = iter(split_key(key, 2 + len(model.encoder) + len(model.decoder)))
    text_mask, places = _text.layout(ids)
    words = model.text_projection(model.bert(ids, places, types, text_mask, next(keys)))
    maps = _pyramid(model, pixels, next(keys))
    masks = _parts.level_masks(pixel_mask, maps)

    def position(level: int) -> Array:
        size: Any = masks[level].shape[-2:]
        own = None if pixel_mask is None else masks[level]
        table = nn.sine_positions(size, channels, valid=own, temperature=model.temperature)
        return added(table, model.level_embedding[level])

    (image, shapes), image_valid = nn.flatten_pyramid(maps), nn.flatten_pyramid(masks)[0]
    ratios, text = nn.valid_ratios(image_valid, shapes), words.astype(image.dtype)
    context = Context(
        shapes,
        nn.encoder_reference_points(shapes, ratios),
        nn.flatten_pyramid([position(level) for level in range(len(maps))])[0],
        None if pixel_mask is None else image_valid,
        _parts.sines(places.astype("f4"), channels),
        valid,
        text_mask,
    )
    for encoder_layer in model.encoder:
        image, text = encoder_layer(image, text, context, next(keys))

    selected, proposals = _propose(model, image, text, valid, masks)
    queries = broadcast_against(model.queries, proposals[..., :1])
    x, current, logits, boxes = queries.astype(image.dtype), proposals, [], []
    for layer, head, bias in zip(
        model.decoder,
        itertools.cycle(model.box_heads),
        itertools.cycle(model.score_biases or [None]),
    ):
        references = nn.decoder_reference_points(current, ratios.astype(current.dtype))
        x = layer(
            x,
            image,
            references,
            shapes,
            position=_parts.query_positions(model.position_head, references, x.dtype),
            source_mask=context.image_valid,
            text=text,
            text_mask=valid,
            key=next(keys),
        )
        result = widened(model.norm(x))
        logits.append(_scores(result, text, valid, bias))
        boxes.append(_moved(current, head(result)))
        current = lax.stop_gradient(_moved(current, head(widened(x))))
    return DetectorOutput(
        logits=logits[-1],
        boxes=boxes[-1],
        auxiliary_logits=jnp.stack(logits, -3)[..., :-1, :, :],
        auxiliary_boxes=jnp.stack(boxes, -3)[..., :-1, :, :],
        # As in transformers, these are of the learned queries and the text before the encoder.
        proposal_logits=_scores(queries, words, valid, model.proposal_bias),
        proposal_boxes=proposals,
        selected=selected,
        phrases=_text.phrase_numbers(ids, valid),
        groups=1,
        loss=model.loss,
    )
