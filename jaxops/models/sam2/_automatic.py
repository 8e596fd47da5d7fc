"""Finds every object in a picture, from a grid of clicks."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxops._core.sharding.placement import gathered
from jaxops.models.sam2._grid import GridDecoder
from jaxops.models.sam2._network import Network
from jaxops.models.sam2._types import Sam2Features

BATCH = 16  # Clicks in one call of the decoder.
_KEPT_BYTES = 2**27  # Of candidates' logits. A winner beyond that is decoded again.
_MARGIN = 1.0  # Stability is the area above this logit, over the area above its negative.


class _Candidate(NamedTuple):
    score: np.float32
    click: np.ndarray
    choice: int  # Which of the click's masks it is.
    bits: np.ndarray
    logits: np.ndarray | None


@jax.jit
def _prepare(sam: Network, features: Sam2Features) -> GridDecoder:
    return GridDecoder.of(gathered(sam), features)


@jax.jit
def _candidates(decoder: GridDecoder, clicks: Array, min_score: Array) -> tuple[Array, ...]:
    """For each click's masks: logits, scores, stabilities, and the pixels as bits."""
    scores, logits = decoder(clicks, min_score)
    inner, outer = ((logits > level).sum((-2, -1)) for level in (_MARGIN, -_MARGIN))
    bits = jnp.packbits(jax.lax.collapse(logits > 0, 2), -1)
    return logits, scores, inner / jnp.maximum(outer, 1), bits


def _decode(decoder: GridDecoder, clicks: np.ndarray, min_score: float) -> Iterator[tuple]:
    """`_candidates` for each click in turn."""
    for start in range(0, len(clicks), BATCH):
        some = clicks[start : start + BATCH]
        results = _candidates(decoder, np.resize(some, (BATCH, 2)), np.float32(min_score))
        yield from zip(*(np.asarray(x)[: len(some)] for x in results), strict=True)


def distinct(bits: np.ndarray, max_overlap: float) -> list[int]:
    """Of masks that come best first, those whose IoU with each better one kept is within that."""
    words = bits.view(np.uint64)
    areas, kept = np.bitwise_count(words).sum(1, dtype=np.int64), list[int]()
    for index, mask in enumerate(words):
        shared = np.bitwise_count(words[kept] & mask).sum(1, dtype=np.int64)
        if (shared <= max_overlap * (areas[kept] + areas[index] - shared)).all():
            kept.append(index)
    return kept


def find_all(
    sam: Network,
    features: Sam2Features,
    grid: int,
    min_score: float,
    min_stability: float,
    max_overlap: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Scores and logits, best first."""
    h, w = features.fine.shape[:2]
    centres = (np.indices((grid, grid)).reshape(2, -1).T[:, ::-1] + 0.5) / grid
    clicks = (centres * (4 * w, 4 * h)).astype(np.float32)
    decoder, passed = _prepare(sam, features), list[_Candidate]()
    results = _decode(decoder, clicks, min_score)
    for click, (logits, scores, stabilities, bits) in zip(clicks, results, strict=True):
        for i in np.flatnonzero((scores >= min_score) & (stabilities >= min_stability)):
            if bits[i].any():
                own = logits[i].copy() if len(passed) * logits[i].nbytes < _KEPT_BYTES else None
                passed.append(_Candidate(scores[i], click, int(i), bits[i].copy(), own))
    if not passed:
        return np.zeros(0, np.float32), np.zeros((0, h, w), np.float32)

    passed.sort(key=lambda each: -each.score)
    winners = [passed[i] for i in distinct(np.stack([each.bits for each in passed]), max_overlap)]
    again = _decode(decoder, np.array([each.click for each in winners if each.logits is None]), 0)
    found = np.empty((len(winners), h, w), np.float32)
    for place, each in zip(found, winners, strict=True):
        place[:] = next(again)[0][each.choice] if each.logits is None else each.logits
    return np.array([each.score for each in winners]), found
