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


@dataclass(frozen=True)
class Composition:
    """An op as smaller ops: `function(*arrays, **options)`, with batch axes.

    Derivatives then use those ops' backward kernels. So does the op itself `beyond_kernel`, which
    takes the inputs' types and the options by name.
    """

    function: Callable[..., Array]
    beyond_kernel: Callable[..., bool]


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
    factors: tuple[str, ...]
    gpu_workspace: Callable[..., int] | None
    composition: Composition | None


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
      precision: JAX's matmul precision where the op was called. Lowering happens elsewhere.
      summed: For each gradient of "backward", the batch axes that it is summed over. Only a
        weight's gradient has any, and it is always f32.
      narrows: Whether the op's `factors` take the first input's dtype. Set in lowering for a GPU.
      workspace: The floats per item of one more result, for a GPU kernel's own use. Likewise.
    """

    op: Declaration
    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    item_shape: Shape
    rank: int
    strict: bool
    precision: str | None
    role: Literal["forward", "tangent", "backward"] = "forward"
    mapped: int = 0
    wrt: tuple[int, ...] = ()
    summed: tuple[tuple[bool, ...], ...] = ()
    narrows: bool = False
    workspace: int = 0

    def __repr__(self) -> str:
        words = [*self.names, *(f"{key}={value}" for key, value in self.options)]
        return f"({', '.join(words + [f'd_{self.names[i]}' for i in self.wrt])})"

    def is_weight(self, index: int) -> bool:
        return self.op.inputs[self.names[index]].is_weight

    def arguments(self, operands: Sequence[Any]) -> dict[str, Any]:
        """The inputs and options by name."""
        return dict(zip(self.names, operands, strict=False)) | dict(self.options)

    def prefers_reference(self, kind: str, operands: Sequence[Any]) -> bool:
        preference = None if self.strict else self.op.prefer_reference.get(kind)
        if preference is None:
            return False
        return preference.when is None or preference.when(**self.arguments(operands))

    def batch(self, operands: Sequence[Any]) -> Shape:
        return jnp.broadcast_shapes(*(x.shape[: self.rank] for x in operands))

    def results(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        batch = self.batch(operands)
        workspace = [jax.ShapeDtypeStruct((*batch, self.workspace), "f4")] * bool(self.workspace)
        if self.role != "backward":
            return [jax.ShapeDtypeStruct(batch + self.item_shape, operands[0].dtype), *workspace]
        return [
            jax.ShapeDtypeStruct(
                tuple(1 if s else size for s, size in zip(summed, batch, strict=True))
                + operands[i].shape[self.rank :],
                jnp.float32 if self.is_weight(i) else operands[i].dtype,
            )
            for i, summed in zip(self.wrt, self.summed, strict=True)
        ] + workspace

    def reference(self, *operands: Array) -> list[Array]:
        """What the primitive computes, in plain JAX."""
        with jax.default_matmul_precision(self.precision):
            return self._reference(operands)

    def _reference(self, operands: Sequence[Array]) -> list[Array]:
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
            dtype = inputs[0].dtype if self.narrows and name in self.op.factors else wide
            arguments[name] = x if x.dtype == bool else x.astype(dtype)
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
