"""Dropout and stochastic depth. Without a random key, neither does anything."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core import options
from jaxops._core.broadcast import widened


def split_key(key: Array | None, count: int) -> Sequence[Array | None]:
    """`count` keys, or as many `None`."""
    return [None] * count if key is None else list(jax.random.split(key, count))


def _drop(x: Array, rate: float, key: Array | None, shape: tuple[int, ...]) -> Array:
    if key is None or not rate:
        return x
    kept = jax.random.bernoulli(key, 1 - rate, shape)
    kept = jnp.expand_dims(kept, range(kept.ndim, x.ndim))
    return jnp.where(kept, widened(x) / (1 - rate), 0).astype(x.dtype)


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    """Zeroes each element with probability `rate`, and scales the others to keep the mean.

    With `key=None`, it returns `x`.
    """
    return _drop(x, options.rate("dropout", "rate", rate), key, x.shape)


def drop_items(x: Array, rate: float, key: Array | None, item_rank: int) -> Array:
    """As `dropout`, for whole items of a batch. An item has the last `item_rank` axes."""
    return _drop(x, rate, key, x.shape[:-item_rank])
