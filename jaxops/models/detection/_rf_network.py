"""RF-DETR's network, which is pure."""

import itertools
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxops import nn
from jaxops._core import options
from jaxops._core.broadcast import broadcast_against, widened
from jaxops._core.pytree import pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.sharding.placement import gathered
from jaxops._core.signature import as_array
from jaxops.checkpoint._settings import MOST_LAYERS, checked, setting, width_ratio, without
from jaxops.models._dinov2 import Dinov2
from jaxops.models.detection import _parts
from jaxops.models.detection._rf_backbone import Projector, windowed_features
from jaxops.models.detection._types import DetectorOutput, LossSettings
from jaxops.nn._dropout import split_key

NAME = "RfDetr"
BACKBONE = {"channels": 384, "heads": 6, "image_size": 518, "antialias": True}
LOSS = {"class_cost": 2.0, "class_weight": 1.0, "auxiliary": True}
_EPS = 1e-5  # Of the norms after the projector, whatever the configuration says.


@dataclass(frozen=True)
class RfDetrSettings:
    labels: tuple[str, ...] = setting(("LABEL_0", "LABEL_1"), item="")
    channels: int = setting(256, "d_model")
    queries: int = setting(300, "num_queries")
    groups: int = setting(13, "group_detr", most=MOST_LAYERS)
    depth: int = setting(3, "decoder_layers", most=MOST_LAYERS)
    heads: int = setting(8, "decoder_self_attention_heads")
    deformable_heads: int = setting(16, "decoder_cross_attention_heads")
    points: int = setting(4, "decoder_n_points")
    hidden: int = setting(2048, "decoder_ffn_dim")
    activation: str = setting("relu")
    stages: tuple[int, ...] = setting((2, 5, 8, 11), least=0)  # As in a call of `Dinov2`.
    windows: int = setting(4, "backbone_config.num_windows")  # Along each side.
    whole_blocks: tuple[int, ...] = setting((2, 5, 8, 11), least=0)  # These see all windows.
    projector_blocks: int = setting(3, "c2f_num_blocks", least=0, most=MOST_LAYERS)
    projector_share: float = setting(0.5, "hidden_expansion")  # Its blocks' share of the channels.
    projector_activation: str = setting("silu")
    eps: float = setting(_EPS, "layer_norm_eps")
    dropout: float = setting(0.1, "dropout")
    attention_dropout: float = setting(0.0, "attention_dropout")
    size: tuple[int, ...] = setting(())  # For `detect`. Unless given, the backbone's, rounded up.
    int8: bool = setting(False)


@pytree
class ProposalHead:
    projection: nn.Linear
    norm: nn.LayerNorm
    class_head: nn.Linear
    box_head: nn.Mlp


def class_head(key: Array, channels: int, classes: int) -> nn.Linear:
    made = nn.Linear.init(key, channels, classes)
    return replace(made, bias=jnp.full(classes, _parts.RARE, "f4"))


@pytree
class RfNetwork:
    """Each group of queries has a head for its proposals, and a run of `queries` and `offsets`."""

    backbone: Dinov2
    projector: Projector
    proposal_heads: tuple[ProposalHead, ...]
    queries: Float[Array, "groups*q c"]
    offsets: Float[Array, "groups*q 4"]
    position_head: nn.Mlp
    decoder: tuple[nn.DeformableDecoderLayer, ...]
    norm: nn.LayerNorm
    class_head: nn.Linear
    box_head: nn.Mlp
    labels: tuple[str, ...] = static()
    stages: tuple[int, ...] = static()
    windows: int = static()
    whole_blocks: tuple[int, ...] = static()
    size: tuple[int, ...] = static()
    loss: LossSettings = static()

    @classmethod
    def init(cls, key: Array, *, backbone: Any = (), loss: Any = (), **settings: Any) -> Self:
        """Makes a model with random weights, which is RF-DETR base unless told otherwise.

        Args:
          backbone: A dict of settings for `Dinov2`, or a `Dinov2` to build on.
          loss: A dict of settings for `detection_loss`.
        """
        s, keys = (
            checked(RfDetrSettings, NAME, settings),
            (jax.random.fold_in(key, i) for i in itertools.count()),
        )
        if not isinstance(backbone, Dinov2):
            backbone = Dinov2.init(next(keys), **BACKBONE | dict(backbone))
        backbone = nn.with_int8(backbone, s.int8)
        c, step = s.channels, backbone.patch_size * s.windows
        size = s.size or (-(-backbone.settings["image_size"] // step) * step,) * 2
        if not s.labels or not s.stages or max(s.stages) > len(backbone.blocks):
            raise ValueError(
                f"{NAME}: it needs `labels`, and `stages` from 0 to {len(backbone.blocks)}; got "
                f"{len(s.labels)} labels and stages {s.stages}."
            )
        if len(size) != 2 or any(n % step for n in size):
            raise ValueError(f"{NAME}: `size` must be two multiples of {step}, got {size}.")

        def proposal_head() -> ProposalHead:
            return ProposalHead(
                nn.Linear.init(next(keys), c, c),
                nn.LayerNorm.init(None, c, eps=_EPS),
                class_head(next(keys), c, len(s.labels)),
                _parts.box_head(next(keys), c),
            )

        def decoder_layer() -> nn.DeformableDecoderLayer:
            form: dict[str, Any] = {"heads": s.deformable_heads, "levels": 1, "points": s.points}
            form |= {"hidden": s.hidden, "activation": s.activation, "dropout": s.dropout}
            among = nn.MultiHeadAttention.init(
                next(keys), c, heads=s.heads, dropout=s.attention_dropout
            )
            layer = nn.DeformableDecoderLayer.init(next(keys), c, eps=_EPS, **form)
            return replace(layer, self_attention=among)

        widths = len(s.stages) * backbone.class_token.shape[-1], int(c * s.projector_share), c
        return cls(
            backbone=backbone,
            projector=Projector.init(
                next(keys), *widths, s.projector_blocks, s.projector_activation, s.eps
            ),
            proposal_heads=tuple(proposal_head() for _ in range(s.groups)),
            queries=jax.random.normal(next(keys), (s.groups * s.queries, c), "f4"),
            offsets=jnp.zeros((s.groups * s.queries, 4), "f4"),
            position_head=_parts.position_head(next(keys), c),
            decoder=tuple(decoder_layer() for _ in range(s.depth)),
            norm=nn.LayerNorm.init(None, c, eps=_EPS),
            class_head=class_head(next(keys), c, len(s.labels)),
            box_head=_parts.box_head(next(keys), c),
            labels=s.labels,
            stages=s.stages,
            windows=s.windows,
            whole_blocks=s.whole_blocks,
            size=size,
            loss=checked(LossSettings, NAME, LOSS | dict(loss)),
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which `init` makes a model of this form."""
        layer, first, channels = self.decoder[0], self.projector.first, self.queries.shape[-1]
        return {
            "backbone": without(self.backbone.settings, "int8"),
            "loss": asdict(self.loss),
            "labels": self.labels,
            "channels": channels,
            "queries": self.queries.shape[-2] // len(self.proposal_heads),
            "groups": len(self.proposal_heads),
            "depth": len(self.decoder),
            "heads": layer.self_attention.heads,
            "deformable_heads": layer.attention.heads,
            "points": layer.attention.points[0],
            "hidden": layer.mlp.layers[0].weight.shape[-1],
            "activation": layer.mlp.activation,
            "stages": self.stages,
            "windows": self.windows,
            "whole_blocks": self.whole_blocks,
            "projector_blocks": len(self.projector.blocks),
            "projector_share": width_ratio([(channels, first.norm.scale.shape[-1] // 2)]),
            "projector_activation": first.activation,
            "eps": first.norm.eps,
            "dropout": layer.dropout,
            "attention_dropout": layer.self_attention.dropout,
            "size": self.size,
            "int8": self.backbone.settings["int8"],
        }

    def __call__(
        self,
        pixels: Float[Array, "*b h w 3"],
        pixel_mask: Bool[Array, "*b h w"] | None = None,
        *,
        training: bool = False,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> DetectorOutput:
        """Scores boxes in normalised pixels for each class, in the pixels' dtype.

        Args:
          pixels: Their sides are multiples of the patch's side times `windows`.
          pixel_mask: False or 0 for padding, which lies to the right of the picture and below it.
          training: Runs all the groups of queries, and not only the first.
          key: Turns dropout and stochastic depth on.
        """
        first, second = split_key(key, 2)
        with scope(implementation):
            features = self.encode(pixels, key=first)
            return self.decode(features, pixel_mask, training=training, key=second)

    def encode(
        self,
        pixels: Float[Array, "*b h w 3"],
        *,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> Float[Array, "*b y x stages*c"]:
        """The backbone's half of a call. While that is frozen, once for each picture is enough."""
        _parts.check_pixels(NAME, pixels, self.backbone.patch_size * self.windows)
        with scope(implementation):
            return windowed_features(
                self.backbone, pixels, key, self.stages, self.windows, self.whole_blocks
            )

    def decode(
        self,
        features: Float[Array, "*b y x stages*c"],
        pixel_mask: Bool[Array, "*b h w"] | None = None,
        *,
        training: bool = False,
        key: Array | None = None,
        implementation: Implementation = None,
    ) -> DetectorOutput:
        """The rest of a call, on the result of `encode`."""
        shape, inputs = as_array(NAME, "features", features).shape, self.projector.inputs
        if len(shape) < 3 or shape[-1] != inputs:
            raise ValueError(f"{NAME}: `features` must be [*b, y, x, {inputs}], got {shape}.")
        if pixel_mask is not None:
            wanted = *shape[:-3], *(n * self.backbone.patch_size for n in shape[-3:-1])
            pixel_mask = _parts.check_integers(NAME, "pixel_mask", pixel_mask, wanted).astype(bool)
        groups = len(self.proposal_heads) if options.flag(NAME, "training", training) else 1
        with scope(implementation):
            return _decode(self, features, pixel_mask, key, groups)


def _moved(boxes: Array, change: Array) -> Array:
    """`change` shifts the centre by shares of the size, and scales that by its exponential."""
    (centre, size), (shift, growth) = (jnp.split(widened(x), 2, -1) for x in (boxes, change))
    return jnp.concatenate([centre + shift * size, jnp.exp(growth) * size], -1)


@partial(jax.jit, static_argnames="groups")
def _decode(
    model: RfNetwork, features: Array, pixel_mask: Array | None, key: Array | None, groups: int
) -> DetectorOutput:
    model, rank = gathered(model), features.ndim - 3
    source, shapes = nn.flatten_pyramid([model.projector(features)])
    masks = _parts.level_masks(pixel_mask, [features])
    valid, (anchors, usable) = nn.flatten_pyramid(masks)[0], _parts.anchors(masks)
    anchors, candidates = (jnp.where(usable[..., None], x, 0) for x in (anchors, source))
    ratios = nn.valid_ratios(valid, shapes)

    def group(head: ProposalHead, queries: Array, offsets: Array, key: Array | None) -> tuple:
        x = widened(head.norm(head.projection(candidates)))
        scores = head.class_head(x)
        selected = _parts.select(NAME, jnp.where(usable, scores.max(-1), -jnp.inf), len(queries))
        changes = head.box_head(_parts.take_rows(x, selected))
        proposals = _moved(_parts.take_rows(anchors, selected).astype(changes.dtype), changes)
        start = _moved(lax.stop_gradient(proposals), broadcast_against(offsets, proposals))
        references = nn.decoder_reference_points(start, ratios.astype(start.dtype))
        position = _parts.query_positions(model.position_head, references, source.dtype)
        x, results = broadcast_against(queries, start[..., :1]).astype(source.dtype), []
        for layer, own in zip(model.decoder, split_key(key, len(model.decoder)), strict=True):
            mask = None if pixel_mask is None else valid
            x = layer(x, source, references, shapes, position=position, source_mask=mask, key=own)
            results.append(widened(model.norm(x)))
        # The queries come first here, so that the groups can be joined along them.
        stacked = jnp.stack(results, -2)
        changes = model.box_head(stacked)
        boxes = _moved(broadcast_against(start[..., None, :], changes), changes)
        return (
            model.class_head(stacked),
            boxes,
            _parts.take_rows(scores, selected),
            proposals,
            selected,
        )

    heads = jax.tree.map(lambda *each: jnp.stack(each), *model.proposal_heads[:groups])
    queries, offsets = (
        x.reshape(len(model.proposal_heads), -1, x.shape[-1])[:groups]
        for x in (model.queries, model.offsets)
    )
    keys = None if key is None else jax.random.split(key, groups)
    by_group = jax.vmap(group, out_axes=rank)(heads, queries, offsets, keys)
    logits, boxes, proposal_logits, proposal_boxes, selected = (
        lax.collapse(x, rank, rank + 2) for x in by_group
    )
    return DetectorOutput(
        logits=logits[..., -1, :],
        boxes=boxes[..., -1, :],
        auxiliary_logits=logits[..., :-1, :].swapaxes(-2, -3),
        auxiliary_boxes=boxes[..., :-1, :].swapaxes(-2, -3),
        proposal_logits=proposal_logits,
        proposal_boxes=proposal_boxes,
        selected=selected,
        phrases=None,
        groups=groups,
        loss=model.loss,
    )
