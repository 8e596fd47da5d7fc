"""An op's declaration, and the static description of one call of it.

Inside the primitives every operand, weights included, has the same number of leading batch axes,
each of the batch's size or 1. So `vmap` over any arguments adds one axis and copies nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core.placement import Placement, expand
from jaxops._core.signature import Shape, Spec


@dataclass(frozen=True)
class Preference:
    """Why the default is the reference: always, or `when(**input_types, **options)`."""

    reason: str
    when: Callable[..., bool] | None = None


@dataclass(frozen=True, eq=False)
class Declaration:
    """The arguments of `define_op`."""

    name: str
    inputs: Mapping[str, Spec]
    output: Spec
    reference: Callable[..., Array]
    derive: Callable[..., Mapping[str, int]] | None
    optional: tuple[str, ...]
    masks: tuple[str, ...]
    same_dtype: tuple[str, ...]
    has_backward: bool
    prefer_reference: Mapping[str, Preference]


@dataclass(frozen=True, repr=False)
class Plan:
    """The one parameter of every primitive.

    Attributes:
      role: "forward" takes the inputs. "tangent" takes them and tangents for `wrt`, and is linear
        in those. "backward" takes the inputs and a cotangent, and gives gradients for `wrt`.
      names: The inputs that are present.
      item_shape: The output's shape after the batch axes.
      rank: The number of batch axes; the first `mapped` of them come from `vmap`.
      strict: Whether a missing kernel is an error.
      summed: For each gradient of "backward", the batch axes that it is summed over. Only a
        weight's gradient has any, and it is always f32.
    """

    op: Declaration
    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    item_shape: Shape
    rank: int
    strict: bool
    role: Literal["forward", "tangent", "backward"] = "forward"
    mapped: int = 0
    wrt: tuple[int, ...] = ()
    summed: tuple[tuple[bool, ...], ...] = ()

    def __repr__(self) -> str:
        words = [*self.names, *(f"{key}={value}" for key, value in self.options)]
        return f"({', '.join(words + [f'd_{self.names[i]}' for i in self.wrt])})"

    def is_weight(self, index: int) -> bool:
        return self.op.inputs[self.names[index]].is_weight

    def batch(self, operands: Sequence[Any]) -> Shape:
        return jnp.broadcast_shapes(*(x.shape[: self.rank] for x in operands))

    def results(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        batch = self.batch(operands)
        if self.role != "backward":
            return [jax.ShapeDtypeStruct(batch + self.item_shape, operands[0].dtype)]
        return [
            jax.ShapeDtypeStruct(
                tuple(1 if s else size for s, size in zip(summed, batch, strict=True))
                + operands[i].shape[self.rank :],
                jnp.float32 if self.is_weight(i) else operands[i].dtype,
            )
            for i, summed in zip(self.wrt, self.summed, strict=True)
        ]

    def reference(self, *operands: Array) -> list[Array]:
        """What the primitive computes, in plain JAX."""
        count = len(self.names)
        inputs = operands[:count]
        if self.role == "forward":
            return [_over_batch(self._item, self.rank, inputs)]
        if self.role == "tangent":

            def tangent(*xs: Array) -> Array:
                primals = tuple(xs[i] for i in self.wrt)
                return jax.jvp(substitute(self._item, xs[:count], self.wrt), primals, xs[count:])[1]

            return [_over_batch(tangent, self.rank, operands)]

        shape = self.batch(operands) + self.item_shape
        cotangent = expand(operands[count], shape, operands, self.rank)

        def forward(*xs: Array) -> Array:
            out = _over_batch(self._item, self.rank, xs)
            return expand(out, cotangent.shape, operands, self.rank)

        primals = [
            expand(inputs[i].astype(result.dtype), result.shape, operands, self.rank)
            for i, result in zip(self.wrt, self.results(operands), strict=True)
        ]
        return list(jax.vjp(substitute(forward, inputs, self.wrt), *primals)[1](cotangent))

    def _item(self, *inputs: Array) -> Array:
        floats = [x.dtype for x in inputs if x.dtype != bool]
        wide = jnp.float64 if jnp.float64 in floats else jnp.float32
        arguments: dict[str, Array | None] = dict.fromkeys(self.op.inputs)
        for name, x in zip(self.names, inputs, strict=True):
            arguments[name] = x if x.dtype == bool else x.astype(wide)
        return self.op.reference(**arguments, **dict(self.options)).astype(inputs[0].dtype)


def substitute(function: Callable, arguments: Sequence, positions: Sequence[int]) -> Callable:
    """`function` of the arguments at `positions`, with the others fixed."""

    def partial(*values: Any) -> Any:
        given = dict(zip(positions, values, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(arguments)))

    return partial


def _over_batch(function: Callable[..., Array], rank: int, operands: Sequence[Array]) -> Array:
    placement = Placement([jax.typeof(x) for x in operands], rank)
    if not any(placement.entries):
        return _over_axes(function, rank, operands)
    # Explicit shardings cannot be typed through most reshapes, so XLA infers them instead.
    return jax.sharding.auto_axes(
        lambda *xs: _over_axes(function, rank, xs),
        axes=placement.mesh.explicit_axes,
        out_sharding=NamedSharding(placement.mesh, PartitionSpec(*placement.entries)),
    )(*operands)


def _over_axes(function: Callable[..., Array], rank: int, operands: Sequence[Array]) -> Array:
    if rank == 0:
        return function(*operands)

    def inner(*xs: Array) -> Array:
        return _over_axes(function, rank - 1, xs)

    axes = [None if x.shape[0] == 1 else 0 for x in operands]
    xs = [x.squeeze(0) if x.shape[0] == 1 else x for x in operands]
    return jax.vmap(inner, axes)(*xs) if 0 in axes else inner(*xs)[None]
