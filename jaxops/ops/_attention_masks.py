"""Turns the options of `attention` that its kernels lack into masks, which they have."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import options
from jaxops._core.broadcast import widened
from jaxops._core.signature import as_array

_OP = "attention"


def all_of(*masks: Array | None) -> Array | None:
    """True where all the masks that are given are. They broadcast against each other."""
    given = [mask for mask in masks if mask is not None]
    rank = max((mask.ndim for mask in given), default=0)
    ranked = [mask[(None,) * (rank - mask.ndim)] for mask in given]
    return functools.reduce(jnp.logical_and, ranked) if ranked else None


def within_lengths(name: str, lengths: Any, x: Array) -> Array | None:
    """True for the first `lengths` tokens of `x`, which is `[*b, tokens, h, d]`."""
    if lengths is None:
        return None
    lengths, batch = jnp.asarray(lengths), x.shape[:-3]
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{_OP}: `{name}` must be integers, got {lengths.dtype}.")
    if not batch and lengths.shape == (1,):  # JAX takes this shape where there is no batch.
        lengths = lengths[0]
    if lengths.shape != batch:
        raise ValueError(
            f"{_OP}: `{name}` must have the batch's shape {batch}, got {lengths.shape}."
        )
    tokens = jnp.expand_dims(jnp.arange(x.shape[-3], dtype=jnp.int32), range(len(batch)))
    return tokens < lengths.astype(jnp.int32)[..., None]


def within_window(size: Any, queries: int, keys: int) -> Array | None:
    """True for the keys from `left` before each query to `right` after it."""
    if size is None:
        return None
    left, right = options.pair(_OP, "local_window_size", size, 0)
    ahead = jnp.arange(keys, dtype=jnp.int32)[None] - jnp.arange(queries, dtype=jnp.int32)[:, None]
    return ((-left <= ahead) & (ahead <= right))[None]


@dataclass(frozen=True)
class Keys:
    """The operands of `attention` that say what each query sees."""

    k: Array
    v: Array
    bias: Array | None
    mask: Array | None
    key_valid: Array | None
    is_causal: bool

    def with_causal_mask(self, queries: int) -> "Keys":
        if not self.is_causal:
            return self
        causal = jnp.tri(queries, self.k.shape[-3], dtype=bool)[None]
        return replace(self, mask=all_of(self.mask, causal), is_causal=False)

    def with_dropout(self, q: Array, rng: Any, rate: float, is_shared: bool) -> "Keys":
        """Keys for which the weights that dropout removes multiply zeros.

        A dropped weight must still count in the softmax's sum. So each key is given twice, once
        with its value and once with zeros, and a query sees exactly one of the two.
        """
        if rng is None:
            raise ValueError(f"{_OP}: a `dropout_rate` needs a `dropout_rng`, or `deterministic`.")
        keys, (*batch, queries, heads, _) = self.with_causal_mask(q.shape[-3]), q.shape
        count = self.k.shape[-3]
        shape = (1, queries, count) if is_shared else (*batch, heads, queries, count)
        kept = jax.random.bernoulli(as_array(_OP, "dropout_rng", rng), 1 - rate, shape)

        def twice(x: Array | None) -> Any:
            return x if x is None or x.shape[-1] != count else jnp.concatenate([x, x], -1)

        return Keys(
            jnp.concatenate([keys.k, keys.k], -3),
            jnp.concatenate([keys.v, jnp.zeros_like(keys.v)], -3),
            twice(keys.bias),
            all_of(twice(keys.mask), jnp.concatenate([kept, ~kept], -1)),
            twice(keys.key_valid),
            is_causal=False,
        )

    def log_sum_exp(self, q: Array, scale: float) -> Array:
        """Of each query's scores, as `[*b, q, h]`. This is plain JAX, and stores the scores."""
        keys = self.with_causal_mask(q.shape[-3])
        q, k, bias = lax.stop_gradient((widened(q), widened(keys.k), keys.bias))
        scores = jnp.einsum("...qhd,...khd->...hqk", q, k.astype(q.dtype)) * scale
        if bias is not None:
            scores += jnp.broadcast_to(bias.astype(scores.dtype), scores.shape)
        valid = None if keys.key_valid is None else keys.key_valid[..., None, None, :]
        if (seen := all_of(keys.mask, valid)) is not None:
            scores = jnp.where(jnp.broadcast_to(seen, scores.shape), scores, -jnp.inf)
        return jax.nn.logsumexp(scores, -1).swapaxes(-1, -2)
