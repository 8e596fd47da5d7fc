"""BERT, which reads Grounding DINO's text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxops import nn
from jaxops._core.pytree import pytree
from jaxops.checkpoint._names import Entry, Module, Tensor, joined
from jaxops.checkpoint._pretrained import Pretrained
from jaxops.checkpoint._settings import MOST_LAYERS, Config, checked, setting
from jaxops.models._vit import small_normal
from jaxops.models.detection._parts import take_rows
from jaxops.nn._dropout import split_key


@dataclass(frozen=True)
class BertSettings:
    channels: int = setting(768, "hidden_size")
    depth: int = setting(12, "num_hidden_layers", most=MOST_LAYERS)
    heads: int = setting(12, "num_attention_heads")
    hidden: int = setting(3072, "intermediate_size")
    activation: str = setting("gelu")
    vocabulary: int = setting(30522, "vocab_size")
    positions: int = setting(512, "max_position_embeddings")
    token_types: int = setting(2, "type_vocab_size")
    eps: float = setting(1e-12, "layer_norm_eps")
    dropout: float = setting(0.1, "hidden_dropout_prob")
    attention_dropout: float = setting(0.1, "attention_probs_dropout_prob")


@pytree
class Bert(Pretrained):
    words: Float[Array, "vocabulary c"]
    positions: Float[Array, "positions c"]
    token_types: Float[Array, "types c"]
    norm: nn.LayerNorm
    blocks: tuple[nn.TransformerBlock, ...]

    _TITLE, _TYPES, _SETTINGS = "BERT", ("bert",), BertSettings
    _RENAMES: ClassVar = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"\.beta$": ".bias"}

    @classmethod
    def init(cls, key: Array, **settings: Any) -> Self:
        s = checked(BertSettings, "BERT", settings)
        words, positions, types, *keys = jax.random.split(key, 3 + s.depth)
        form: dict[str, Any] = {"heads": s.heads, "hidden": s.hidden, "activation": s.activation}
        form |= {"eps": s.eps, "norm_first": False, "attention_dropout": s.attention_dropout}
        blocks = (nn.TransformerBlock.init(own, s.channels, **form) for own in keys)
        return cls(
            small_normal(words, s.vocabulary, s.channels),
            small_normal(positions, s.positions, s.channels),
            small_normal(types, s.token_types, s.channels),
            nn.LayerNorm.init(None, s.channels, eps=s.eps),
            tuple(replace(block, dropout=s.dropout) for block in blocks),
        )

    @property
    def settings(self) -> dict[str, Any]:
        block: Any = self.blocks[0]
        return {
            "channels": self.words.shape[-1],
            "depth": len(self.blocks),
            "heads": block.attention.heads,
            "hidden": block.mlp.layers[0].weight.shape[-1],
            "activation": block.mlp.activation,
            "vocabulary": self.words.shape[-2],
            "positions": self.positions.shape[-2],
            "token_types": self.token_types.shape[-2],
            "eps": self.norm.eps,
            "dropout": block.dropout,
            "attention_dropout": block.attention.dropout,
        }

    @classmethod
    def _read(cls, config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
        config.require({"position_embedding_type": "absolute", "is_decoder": False})
        return config.read(BertSettings) | {"activation": config.activation("hidden_act", "gelu")}

    def _owned(self) -> tuple[str, ...]:
        return ("encoder.",)

    def _table(self) -> Entry:
        qkv = joined("self.query", "self.key", "self.value")
        return Module(
            words=Tensor("embeddings.word_embeddings.weight", (0, 1)),
            positions=Tensor("embeddings.position_embeddings.weight", (0, 1)),
            token_types=Tensor("embeddings.token_type_embeddings.weight", (0, 1)),
            norm="embeddings.LayerNorm",
            blocks=lambda i: Module(
                f"encoder.layer.{i}",
                attention=Module("attention", qkv=qkv, output="output.dense"),
                attention_norm="attention.output.LayerNorm",
                mlp=Module(layers=["intermediate.dense", "output.dense"]),
                mlp_norm="output.LayerNorm",
            ),
        )

    def __call__(
        self,
        ids: Int[Array, "*b t"],
        positions: Int[Array, "*b t"],
        token_types: Int[Array, "*b t"],
        mask: Bool[Array, "*b t t"],
        key: Array | None = None,
    ) -> Float[Array, "*b t c"]:
        first, *keys = split_key(key, 1 + len(self.blocks))
        x = take_rows(self.words, ids) + take_rows(self.token_types, token_types)
        x = self.norm(x + take_rows(self.positions, positions))
        x = nn.dropout(x, self.blocks[0].dropout, first)
        for block, own in zip(self.blocks, keys, strict=True):
            x = block(x, mask=mask[..., None, :, :], key=own)
        return x
