"""The names that users' files hold. All are public, and changing one needs a new format."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxops import models, nn
from jaxops._core.pytree import Fixed
from jaxops.checkpoint._names import Entry
from jaxops.models.naf import _weights as naf_weights
from jaxops.models.sam2 import _names as sam2_names
from jaxops.models.sam2._decoder import MaskDecoder
from jaxops.models.sam2._encoder import ImageEncoder

PLAIN = (type(None), bool, int, float, str)

# Each of these is stored by its fields, which docs/api.md lists.
BLOCKS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(nn.Conv2d, nn.GroupNorm, nn.LayerNorm, nn.Linear, nn.Mlp),
        *(nn.MultiHeadAttention, nn.NeighborhoodAttention, nn.SelfAttention, nn.TransformerBlock),
        *(nn.DeformableAttention, nn.DeformableDecoderLayer, nn.DeformableEncoderLayer),
        *(nn.WindowBlock, nn.WindowNorm, models.WindowUNet),
    )
}


class Model(NamedTuple):
    """It is stored as its `settings` for `init`, and its tensors under a checkpoint's names."""

    kind: Any
    table: Callable[[Any], Entry]


MODELS = {
    "Dinov2": Model(models.Dinov2, models.Dinov2._table),
    "Dinov3": Model(models.Dinov3, models.Dinov3._table),
    "GroundingDino": Model(models.GroundingDino, models.GroundingDino._table),
    "Naf": Model(models.Naf, lambda _: naf_weights.TABLE),
    "RfDetr": Model(models.RfDetr, models.RfDetr._table),
    "Sam2": Model(models.Sam2, sam2_names.network),
    "Sam2.image_encoder": Model(ImageEncoder, sam2_names.image_encoder),
    "Sam2.mask_decoder": Model(MaskDecoder, sam2_names.mask_decoder),
    "Swin": Model(models.Swin, models.Swin._table),
}


def fields_of(block: Any) -> dict[str, Any]:
    if isinstance(block, nn.WindowNorm):
        return block._asdict()
    return {field.name: getattr(block, field.name) for field in dataclasses.fields(block)}


def children_of(node: Any) -> tuple[dict[str, Any], Any]:
    """The members of any pytree by name, and the structure that puts them together again."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    children: dict[str, Any] = {}
    for path, child in pairs:
        name = jax.tree_util.keystr(path, simple=True)
        while name in children:  # The keys 1 and "1" print alike.
            name += "'"
        children[name] = child
    return children, structure


def tables_of(node: Any) -> dict[str, Any]:
    """The fixed tables among a block's own fields, which are not members of its pytree."""
    fields = fields_of(node) if dataclasses.is_dataclass(node) else {}
    return {name: x.array for name, x in fields.items() if isinstance(x, Fixed)}
