"""jaxops inside Flax. This module needs Flax, so `import jaxops` leaves it out."""

import contextlib
import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops import ops
from jaxops._core.broadcast import widened
from jaxops._core.extras import require
from jaxops._core.pytree import DECLARED
from jaxops._core.selection import Implementation

require("flax", "flax")
from flax import linen, nnx, serialization  # noqa: E402

__all__ = ["Block", "attention_fn"]


class Block(nnx.Module):
    """A jaxops layer, block or model as an NNX module, with one `nnx.Param` for each weight.

    Each weight keeps its path, such as `block.qkv.weight`, and each part is a `Block` too.

    Args:
      rngs: Its `dropout` stream then gives the `key` of each call, except after `eval()`.
    """

    def __init__(self, block: Any, *, rngs: nnx.Rngs | None = None) -> None:
        if not _is_block(block):
            raise TypeError(
                f"Block takes a jaxops layer, block or model, got {type(block).__name__}."
            )
        parts, self._structure = jax.tree.flatten_with_path(block, is_leaf=lambda x: x is not block)
        self._names = tuple(path[0].name for path, _ in parts)
        for name, (_, part) in zip(self._names, parts, strict=True):
            setattr(self, name, _wrapped(part))
        takes_key = callable(block) and "key" in inspect.signature(block).parameters
        self.rngs = rngs["dropout"].fork() if rngs is not None and takes_key else None
        self.deterministic = False

    def unwrap(self) -> Any:
        """The jaxops object with the present weights, for its other methods or to save it."""
        parts = [_unwrapped(getattr(self, name)) for name in self._names]
        return jax.tree.unflatten(self._structure, parts)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes what the block does. A keyword such as `norm` may be a `Block` too."""
        keywords = {name: x.unwrap() if isinstance(x, Block) else x for name, x in keywords.items()}
        if self.rngs is not None and not self.deterministic and "key" not in keywords:
            keywords["key"] = self.rngs()
        return self.unwrap()(*arguments, **keywords)

    def set_view(self, deterministic: bool | None = None) -> None:
        """What `nnx.view` calls, to turn dropout on or off."""
        if deterministic is not None:
            self.deterministic = deterministic


def _is_block(node: Any) -> bool:
    has_fields = dataclasses.is_dataclass(node) or hasattr(node, "_fields")
    return has_fields and not jax.tree_util.all_leaves([node])


def _wrapped(node: Any) -> Any:
    if node is None:
        return None
    if _is_block(node):
        return Block(node)
    if isinstance(node, tuple | list):
        return nnx.List([_wrapped(member) for member in node])
    return nnx.Param(node)


def _unwrapped(node: Any) -> Any:
    if isinstance(node, Block):
        return node.unwrap()
    if isinstance(node, nnx.List):
        return tuple(map(_unwrapped, node))
    return node.get_value() if isinstance(node, nnx.Variable) else node


def _weights_of(block: Any) -> dict[str, Any]:
    names = (x.name for x in dataclasses.fields(block) if not x.metadata.get("static"))
    return {name: getattr(block, name) for name in names}


def _from_state(block: Any, state: dict[str, Any]) -> Any:
    return dataclasses.replace(block, **serialization.from_state_dict(_weights_of(block), state))


# So that `flax.serialization` takes linen's variables with blocks in them.
for _kind in DECLARED:
    serialization.register_serialization_state(
        _kind, lambda block: serialization.to_state_dict(_weights_of(block)), _from_state
    )


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    implementation: Implementation = None,
) -> Array:
    """`ops.attention`, as the `attention_fn` of the attention modules of NNX and linen.

    It gives what Flax's own does, and drops the same weights. A mask may have any dtype, and a
    query that sees no key gives the mean of the values. Sowing the weights needs them stored, so
    with a `module` Flax's own function runs.
    """
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError(
            "attention_fn: the kernel makes both products, so it takes no other einsum."
        )
    dropout: dict[str, Any] = {"broadcast_dropout": broadcast_dropout, "dropout_rng": dropout_rng}
    dropout |= {"dropout_rate": dropout_rate, "deterministic": deterministic}
    if module is not None:
        flax: Any = nnx if isinstance(module, nnx.Module) else linen
        more = {"dtype": dtype, "precision": precision, "module": module}
        more |= {"is_causal": True} if is_causal else {}  # Only NNX has that keyword.
        return flax.dot_product_attention(query, key, value, bias, mask, **dropout, **more)
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    if mask is not None:
        query, bias, mask = _as_flax_masks(query, key, bias, mask, is_causal)
        is_causal = False
    with _precision(precision):
        return ops.attention(
            query,
            key,
            value,
            bias,
            mask,
            is_causal=is_causal,
            implementation=implementation,
            **dropout,
        )


def _as_flax_masks(query: Array, key: Array, bias: Any, mask: Any, is_causal: bool) -> tuple:
    """Gives a query that sees no key equal scores for all of them, as Flax does."""
    mask = jnp.asarray(mask).astype(bool)
    mask = jnp.expand_dims(mask, range(query.ndim - mask.ndim))
    if is_causal:
        causal = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask &= jnp.expand_dims(causal, range(mask.ndim - 2))
    is_blind = ~mask.any(-1, keepdims=True)
    if bias is not None:
        bias = jnp.where(is_blind, 0, jnp.expand_dims(widened(bias), range(mask.ndim - bias.ndim)))
    return jnp.where(is_blind.swapaxes(-2, -3), 0, query), bias, mask | is_blind


def _precision(precision: Any) -> contextlib.AbstractContextManager:
    """The finer one, where Flax has one for each operand."""
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, jax.lax.DotAlgorithmPreset):
        return jax.default_matmul_precision(precision.name)
    both = precision if isinstance(precision, tuple) else (precision,)
    finest = max((jax.lax.Precision(x) for x in both), key=lambda x: x.value)
    return jax.default_matmul_precision(finest.name.lower())
