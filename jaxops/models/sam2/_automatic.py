"""Finds every object in a picture, from a grid of clicks."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxops.models.sam2._network import Network
from jaxops.models.sam2._types import Sam2Features

_BATCH = 8  # Clicks decoded at once. Each takes about 25 MB.
_MARGIN = 1.0  # Stability is the area above this logit, over the area above its negative.


@jax.jit
def _candidates(sam: Network, features: Sam2Features, clicks: Array) -> tuple[Array, ...]:
    """For each click's masks: logits, scores, stabilities, and the pixels as bits."""
    found = sam.decode(features, clicks[:, None], multimask=True)
    logits = found.logits.astype(jnp.float32)
    inner, outer = ((logits > level).sum((-2, -1)) for level in (_MARGIN, -_MARGIN))
    bits = jnp.packbits(jax.lax.collapse(logits > 0, 2), -1)
    return logits, found.scores.astype(jnp.float32), inner / jnp.maximum(outer, 1), bits


def _decode(sam: Network, features: Sam2Features, clicks: np.ndarray) -> Iterator[tuple]:
    """`_candidates` for each click in turn."""
    for start in range(0, len(clicks), _BATCH):
        some = clicks[start : start + _BATCH]
        results = _candidates(sam, features, np.resize(some, (_BATCH, 2)))
        yield from zip(*(np.asarray(x)[: len(some)] for x in results), strict=True)


def _distinct(bits: np.ndarray, max_overlap: float) -> list[int]:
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
    """Scores and logits, best first. Only bits are kept, and the winners are decoded again."""
    h, w = features.fine.shape[:2]
    centres = (np.indices((grid, grid)).reshape(2, -1).T[:, ::-1] + 0.5) / grid
    clicks = (centres * (4 * w, 4 * h)).astype(np.float32)
    passed = [
        (scores[i], click, i, bits[i].copy())
        for click, (_, scores, stabilities, bits) in enumerate(_decode(sam, features, clicks))
        for i in np.flatnonzero((scores >= min_score) & (stabilities >= min_stability))
        if bits[i].any()
    ]
    if not passed:
        return np.zeros(0, np.float32), np.zeros((0, h, w), np.float32)
    passed.sort(key=lambda candidate: -candidate[0])
    scores, sources, choices, bits = map(np.array, zip(*passed, strict=True))
    kept = _distinct(bits, max_overlap)
    again = zip(_decode(sam, features, clicks[sources[kept]]), choices[kept], strict=True)
    return scores[kept], np.stack([result[0][i].copy() for result, i in again])
