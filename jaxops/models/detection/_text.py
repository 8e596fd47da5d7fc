"""Grounding DINO's text: phrases that each end with a full stop, as BERT's tokens."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.extras import require

# The model is built on these numbers from BERT's vocabulary.
PAD, _START, _END, _FULL_STOP, _QUESTION_MARK = 0, 101, 102, 1012, 1029
_LONGEST_TOKEN = 100  # In characters. WordPiece takes no longer word.


def as_phrases(name: str, text: Any) -> tuple[str, ...]:
    """From a list, or from one string with full stops between its phrases."""
    if isinstance(text, str):
        text = [part for part in text.split(".") if part.strip()]
    if not isinstance(text, Sequence) or not all(isinstance(part, str) for part in text):
        raise TypeError(f'{name}: `phrases` must be a list such as ["cat", "dog"], got {text!r}.')
    if not text:
        raise ValueError(f'{name}: the text has no phrase. Give one or more, as in "cat. dog".')
    return tuple(" ".join(unicodedata.normalize("NFC", part).split()) for part in text)


@functools.lru_cache(maxsize=2)
def _parsed(tokenizer: str) -> Any:
    """From the text of a `tokenizer.json` or of a `vocab.txt`."""
    library = require("tokenizers", "detect")
    try:
        if not tokenizer.lstrip().startswith("{"):
            return library.BertWordPieceTokenizer(
                {x: i for i, x in enumerate(tokenizer.split("\n"))}
            )
        made = library.Tokenizer.from_str(tokenizer)
    except Exception as error:  # The library has no class of its own for them.
        raise ValueError(f"The model's tokenizer file is damaged: {error}") from None
    made.no_truncation()
    made.no_padding()
    return made


def tokenize(
    name: str, tokenizer: str, phrases: Sequence[str], limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and the number of each one's phrase, which is -1 for those between phrases."""
    if not tokenizer:
        raise ValueError(
            f"{name}: this model has no tokenizer. Load it from a folder that also holds BERT's "
            "tokenizer.json or vocab.txt, or call it with `input_ids`."
        )
    too_long = ValueError(
        f"{name}: the text is longer than the model's limit of {limit} tokens. Look for fewer "
        "phrases at a time."
    )
    if sum(map(len, phrases)) > limit * _LONGEST_TOKEN:
        raise too_long
    ids, owners = [_START], [-1]
    for number, phrase in enumerate(phrases):
        own = _parsed(tokenizer).encode(phrase.lower().rstrip(". "), add_special_tokens=False).ids
        if not own:
            raise ValueError(f"{name}: the phrase {phrase!r} has no word.")
        ids += [*own, _FULL_STOP]
        owners += [number] * len(own) + [-1]
        if len(ids) >= limit:
            raise too_long
    return np.array([*ids, _END], "i4"), np.array([*owners, -1], "i4")


def _is_delimiter(ids: Array) -> Array:
    return (ids == _START) | (ids == _END) | (ids == _FULL_STOP) | (ids == _QUESTION_MARK)


def _shifted(x: Array, first: Any) -> Array:
    """The value of the token before each."""
    return jnp.concatenate([jnp.full_like(x[..., :1], first), x[..., :-1]], -1)


def layout(ids: Array) -> tuple[Array, Array]:
    """Which tokens see one another, as `[*b, t, t]`, and each one's position.

    A phrase, with the delimiter that ends it, is read as a text of its own. Words that no delimiter
    ends before the last token see only themselves.
    """
    count, axis, ends = ids.shape[-1], ids.ndim - 1, _is_delimiter(ids)
    index = jnp.arange(count, dtype="i4")[(None,) * axis]
    previous = _shifted(lax.cummax(jnp.where(ends, index, -1), axis), -1)
    end = lax.cummin(jnp.where(ends, index, count), axis, reverse=True)
    is_whole = (end > 0) & (end < count - 1)
    together = (end[..., None] == end[..., None, :]) & is_whole[..., None]
    mask = together | (index[..., None] == index[..., None, :])
    return mask, jnp.where(is_whole, index - previous - 1, 0)


def phrase_numbers(ids: Array, valid: Array) -> Array:
    """That of each token, or -1 for delimiters and padding."""
    is_word = ~_is_delimiter(ids) & (ids != PAD) & valid
    starts = is_word & ~_shifted(is_word, False)
    return jnp.where(is_word, jnp.cumsum(starts, -1, "i4") - 1, -1)
