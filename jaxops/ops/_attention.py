"""Attention over a sequence, and within the windows of a map."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.broadcast import broadcast_against, broadcast_to, scaled, widened
from jaxops._core.op import Decomposition, Op, Rule
from jaxops._core.selection import Implementation, scope
from jaxops._core.signature import Signature, as_array
from jaxops.ops import _int8
from jaxops.ops._attention_masks import Keys, all_of, within_lengths, within_window
from jaxops.ops._math import halved, partition, plus, pool_cells, reshape_items, unpartition
from jaxops.ops._products import WITHOUT_MATRIX_UNITS, wide_einsum
from jaxops.ops._samples import attention as samples


def _attention_reference(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    key_valid: Array | None = None,
    *,
    scale: float,
    factor_dtype: Any,
    is_causal: bool = False,
) -> Array:
    keeps = [] if mask is None else [mask]
    if key_valid is not None:
        k, v = (jnp.where(key_valid[:, None, None], x, 0) for x in (k, v))
        keeps.append(key_valid[None, None])
    if is_causal:
        keeps.append(jnp.tri(len(q), len(k), dtype=bool)[None])
    if bias is not None:
        keeps.append(bias != -jnp.inf)
    scores = plus(wide_einsum("qhd,khd->hqk", q, k, factor_dtype) * scale, bias)
    for keep in keeps:
        scores = jnp.where(keep, scores, -jnp.inf)
    peak = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    weights = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))
    total = weights.sum(-1).T[..., None]
    return wide_einsum("hqk,khe->qhe", weights, v, factor_dtype) / jnp.where(total == 0, 1, total)


def _has_few_scores(q: Any, k: Any, v: Any, **_: Any) -> bool:
    """Plain JAX writes and reads each score in f32, and then its weight in the operands' dtype."""
    queries, keys, size = q.shape[-3], k.shape[-3], q.dtype.itemsize
    return queries * keys * (8 + 2 * size) < (queries + keys) * (q.shape[-1] + v.shape[-1]) * size


def _is_better_stored(q: Any, k: Any, v: Any, is_differentiated: bool, **_: Any) -> bool:
    head_bytes = max(q.shape[-1], v.shape[-1]) * q.dtype.itemsize
    scores = math.prod(map(max, q.shape[:-3], k.shape[:-3])) * math.prod(q.shape[-3:-1])
    return head_bytes > (256 if is_differentiated else 512) and scores * k.shape[-3] <= 2**28


_attention = define_op(
    Op(
        "attention",
        Signature(
            {
                "q": "*b q h d",
                "k": "*b k h d",
                "v": "*b k h dv",
                "bias": "*#b #h #q #k",
                "mask": "*#b #h #q #k",
                "key_valid": "*#b k",
            },
            "*b q h dv",
            optional=("bias", "mask", "key_valid"),
            dtypes={"mask": ("bool",), "key_valid": ("bool",)},
            same_dtype=("q", "k", "v"),
            # The log-sum-exp, as a shift and 1 / sum. In one float, a large bias would swallow it.
            saved={"statistics": "*b q h 2"},
        ),
        _attention_reference,
        samples.ATTENTION,
        rules=[
            WITHOUT_MATRIX_UNITS,
            Rule(
                "gpu",
                "for so few queries or keys that the scores are fewer bytes than the operands",
                _has_few_scores,
            ),
            Rule(
                "gpu",
                "for heads of over 512 bytes, or 256 under a gradient, since too few tokens then "
                "share a reading of the others; unless there are over 2^28 scores",
                _is_better_stored,
            ),
        ],
        gpu_gain="since it never stores the scores",
        multiplies=True,
        splits="h",
    )
)


def _in_windows(
    attend: Callable[..., Array],
    qkv: Array,
    pad: Array | None,
    window_rows: int,
    window_columns: int,
    pool_queries: bool,
    scale: float,
    int8: bool,
    factor_dtype: Any,
) -> Array:
    """Window attention, from an `attend` that takes a batch of windows."""
    # The part of a window that is larger than the whole map holds only padding. As in the kernel,
    # n such tokens act as one whose score is higher by log(n).
    axis, cell = qkv.ndim - 5, 1 + pool_queries
    h, w, _, *heads = qkv.shape[axis:]
    rows, columns = min(window_rows, max(h, cell)), min(window_columns, max(w, cell))
    beyond = window_rows * window_columns - rows * columns
    filler = jnp.zeros((3, *heads), qkv.dtype) if pad is None else pad
    if pad is not None and (beyond or h % rows or w % columns):
        qkv = broadcast_against(qkv, pad).astype(qkv.dtype)  # `vmap` may map the `pad` alone.

    def tokens(part: int) -> Array:
        x = lax.index_in_dim(qkv, part, axis + 2, keepdims=False)
        x = partition(x, rows, columns, filler[part], axis)
        x = pool_cells(x, axis + 1) if pool_queries and part == 0 else x
        x = reshape_items(x, axis + 1, (x.shape[-4] * x.shape[-3], *heads))
        if part == 0 or not beyond:
            return x
        last = broadcast_against(filler[part], x[..., :1, :, :]).astype(x.dtype)
        return jnp.concatenate([x, last], -3)

    bias = None
    if beyond:
        wide = widened(filler).dtype
        bias = jnp.zeros((1, 1, rows * columns + 1), wide).at[..., -1].set(math.log(beyond))
    q, k, v = map(tokens, range(3))
    if int8:
        q, k, v = map(widened, (q, k, v))
        q, k = _int8.round_around_zero(q, -1), _int8.round_within_range(k)
        factor_dtype = q.dtype  # Half precision does not hold these codes times their scales.
    out = attend(q, k, v, bias=bias, scale=scale, factor_dtype=factor_dtype).astype(qkv.dtype)
    out = reshape_items(out, axis + 1, (rows // cell, columns // cell, *heads))
    return unpartition(out, h // cell, w // cell, axis)


def _each_by_reference(q: Array, k: Array, v: Array, **shared: Any) -> Array:
    return jax.vmap(lambda *window: _attention_reference(*window, **shared))(q, k, v)


def _each_by_op(q: Array, k: Array, v: Array, factor_dtype: Any, **shared: Any) -> Array:
    return attention(q, k, v, **shared)


def _window_attention_sizes(
    sizes: Mapping[str, int], window_rows: int, window_columns: int, pool_queries: bool, **o: Any
) -> dict[str, int]:
    _int8.check_terms(o["int8"], sizes["d"])
    if not pool_queries:
        return {"y": sizes["rows"], "x": sizes["columns"]}
    halved("window", window_rows, window_columns)
    return halved("qkv", sizes["rows"], sizes["columns"])


_window_attention = define_op(
    Op(
        "window_attention",
        Signature(
            {"qkv": "*b rows columns 3 h d", "pad": "3 h d"},
            "*b y x h d",
            optional=("pad",),
            derive=_window_attention_sizes,
        ),
        partial(_in_windows, _each_by_reference),
        samples.WINDOW_ATTENTION,
        Decomposition(partial(_in_windows, _each_by_op)),
        rules=[
            WITHOUT_MATRIX_UNITS,
            Rule(
                "gpu",
                "under a gradient, or for heads of over 512 bytes, where `attention` decides",
                lambda qkv, is_differentiated, **_: (
                    is_differentiated or qkv.shape[-1] * qkv.dtype.itemsize > 512
                ),
                "parts",
            ),
        ],
        gpu_gain="since it stores neither the scores nor copies of the windows",
        multiplies=True,
        gpu_factors=("pad",),
    )
)


def scale_or_default(op: str, scale: float | None, queries: Array) -> float:
    if scale is None:
        return max((*queries.shape[-1:], 1)) ** -0.5
    return options.real(op, "scale", scale)


def _per_score(name: str, x: Array | None, q: Array) -> Array | None:
    if x is None:
        return None
    x = as_array("attention", name, x)
    if q.ndim == 3 and x.ndim == 4 and len(x) == 1:  # JAX takes this where there is no batch.
        return x[0]
    return x[(None,) * (3 - x.ndim)] if x.ndim < 3 else x


def _repeat_heads(x: Array, times: int) -> Array:
    x = jnp.asarray(x)
    return lax.collapse(broadcast_to(x[..., None, :], (times, 1)), -3, -1).astype(x.dtype)


def _either(name: str, value: Any, alias: str, other: Any) -> Array:
    if (value is None) == (other is None):
        raise TypeError(f"attention: pass exactly one of `{name}` and `{alias}`.")
    return as_array("attention", name, other if value is None else value)


def _check_operands(q: Array, keys: Keys) -> None:
    """Before masks are derived from the operands, so that an error quotes the caller's shapes."""
    arrays = q, keys.k, keys.v, keys.bias, keys.mask, keys.key_valid
    jax.eval_shape(partial(_attention, scale=1.0, is_causal=False, implementation=None), *arrays)


def attention(
    q: Float[Array, "*b q h d"] | None = None,
    k: Float[Array, "*b k h d"] | None = None,
    v: Float[Array, "*b k h dv"] | None = None,
    bias: Float[Array, "*#b #h #q #k"] | None = None,
    mask: Bool[Array, "*#b #h #q #k"] | None = None,
    *,
    scale: float | Float[Array, ""] | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[Array, "*b"] | None = None,
    key_value_seq_lengths: Int[Array, "*b"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    key_valid: Bool[Array, "*#b k"] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    deterministic: bool = False,
    query: Array | None = None,
    key: Array | None = None,
    value: Array | None = None,
) -> Any:
    """Computes `softmax(scale * q k^T + bias) v` for each head, without storing the scores.

    It takes the arguments of `jax.nn.dot_product_attention`, and those with which Flax asks for
    dropout. The result is `[*b, q, h, dv]`. A query whose keys are all masked gives 0. `k` and `v`
    may have fewer heads than `q`; each is then copied for a group of neighbouring ones.

    Args:
      bias: Broadcasts to `[*b, h, q, k]`. -inf masks a key.
      mask: Broadcasts alike. True where a query may see a key.
      scale: `1 / sqrt(d)` unless given. An array, which may be traced, multiplies `q` first.
      is_causal: Whether query `i` sees only keys up to `i`.
      query_seq_lengths: How many queries of each item count. The others give 0.
      key_value_seq_lengths: How many keys of each item count.
      local_window_size: How many keys a query sees on each side of it, or (left, right).
      return_residual: Also returns the log-sum-exp of each query's scores, as `[*b, q, h]`. That
        has no gradient, and stores the scores.
      key_valid: False for keys to leave out altogether. Their `k` and `v` may hold anything, NaN
        included, and runs of them cost no time.
      dropout_rate: How often a weight is dropped, as drawn with the random key `dropout_rng`.
      broadcast_dropout: Whether all items and heads drop the same weights.
      deterministic: True turns dropout off.
      query, key, value: JAX's names for `q`, `k` and `v`.
    """
    name = "attention"
    q, k, v = (
        _either("q", q, "query", query),
        _either("k", k, "key", key),
        _either("v", v, "value", value),
    )
    heads, groups, of_values = (x.shape[-2] if x.ndim >= 3 else 0 for x in (q, k, v))
    if heads > groups == of_values > 0 and heads % groups == 0:
        with scope(implementation):
            k, v = (_repeat_heads(x, heads // groups) for x in (k, v))
    dtype = jax.dtypes.canonicalize_dtype(q.dtype)
    if isinstance(scale, Array):
        if scale.ndim:
            raise ValueError(f"attention: `scale` must be a scalar, got shape {scale.shape}.")
        if q.dtype == k.dtype == v.dtype and dtype in (jnp.float16, jnp.bfloat16):
            q, k, v = (x.astype(jnp.float32) for x in (q, k, v))  # Or the product would round.
        with scope(implementation):
            q, scale = scaled(jnp.asarray(q), scale), 1.0
    scale = scale_or_default(name, scale, q)
    rate = options.rate(name, "dropout_rate", dropout_rate)
    drops = rate > 0 and not options.flag(name, "deterministic", deterministic)
    is_causal = options.flag(name, "is_causal", is_causal)
    bias, mask = _per_score("bias", bias, q), _per_score("mask", mask, q)
    keys = Keys(k, v, bias, mask, key_valid, is_causal)

    limits = query_seq_lengths, key_value_seq_lengths, local_window_size
    counted = None
    if drops or any(limit is not None for limit in limits):
        _check_operands(q, keys)
        counted = within_lengths("query_seq_lengths", query_seq_lengths, q)
        valid = within_lengths("key_value_seq_lengths", key_value_seq_lengths, k)
        near = within_window(local_window_size, q.shape[-3], k.shape[-3])
        keys = replace(keys, mask=all_of(keys.mask, near), key_valid=all_of(key_valid, valid))
    seen = keys.with_dropout(q, dropout_rng, rate, broadcast_dropout) if drops else keys
    arrays = q, seen.k, seen.v, seen.bias, seen.mask, seen.key_valid
    out = _attention(*arrays, scale=scale, is_causal=seen.is_causal, implementation=implementation)
    if drops:
        out = widened(out) / (1 - rate)
    if counted is not None:
        out = jnp.where(counted[..., None, None], out, 0)
    if options.flag(name, "return_residual", return_residual):
        return out.astype(dtype), keys.log_sum_exp(q, scale).astype(dtype)
    return out.astype(dtype)


def window_attention(
    qkv: Float[Array, "*b rows columns 3 h d"],
    window: int | tuple[int, int],
    *,
    scale: float | None = None,
    pad: Float[Array, "3 h d"] | None = None,
    pool_queries: bool = False,
    int8: bool = False,
    implementation: Implementation = None,
) -> Float[Array, "*b y x h d"]:
    """Self-attention within each window of a map, read from and written to the map itself.

    Args:
      qkv: Each token's query, key and value, as one projection leaves them.
      window: Its side, or (height, width). Windows start at the top left; one of the map's size
        gives global attention.
      scale: `1 / sqrt(d)` unless given.
      pad: The token that fills windows past the map's edge, zeros unless given. It is attended to
        like any other. Hiera pads before projecting, so there it is the projection's bias.
      pool_queries: Whether each 2x2 cell of queries becomes its maximum, which halves the output's
        height and width. The map and the window must then be even.
      int8: Rounds each query and key of a head to 8 bits, as `linear` does its factors. It is meant
        for large windows, on a CPU.
    """
    name = "window_attention"
    rows, columns = options.pair(name, "window", window, 1)
    return _window_attention(
        qkv,
        pad,
        window_rows=rows,
        window_columns=columns,
        pool_queries=options.flag(name, "pool_queries", pool_queries),
        int8=options.flag(name, "int8", int8),
        scale=scale_or_default(name, scale, as_array(name, "qkv", qkv)),
        implementation=implementation,
    )
