"""An op's declaration, and the static description of one call of it.

Inside the primitives every operand, weights included, has the same number of leading batch axes,
each of the batch's size or 1. So `vmap` over any arguments adds one axis and copies nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core import splitting
from jaxops._core.placement import Placement, expand
from jaxops._core.selection import Implementation, default_implementation
from jaxops._core.signature import Shape, Spec
from jaxops._core.symbolic import typical


@dataclass(frozen=True)
class Preference:
    """Why the default is not the kernel: always, or `when(**input_types, **options)`.

    It is then the reference, unless `instead` computes an item from smaller ops. That takes what
    the reference does, but with the arrays in their own dtypes.
    """

    reason: str
    when: Callable[..., bool] | None = None
    instead: Callable[..., Any] | None = None
    forward_only: bool = False  # Whether the backward kernel is taken all the same.

    def holds(self, arguments: Mapping[str, Any]) -> bool:
        return self.when is None or self.when(**arguments)


@dataclass(frozen=True)
class Composition:
    """An op as smaller ops: `function(*arrays, **options)`, with batch axes.

    Derivatives then use those ops' backward kernels. So does the op itself `beyond_kernel`, which
    takes the inputs' types and the options by name.
    """

    function: Callable[..., Array]
    beyond_kernel: Callable[..., bool] = lambda **_: False


@dataclass(frozen=True, eq=False)
class Declaration:
    """The arguments of `define_op`."""

    name: str
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    reference: Callable[..., Any]
    derive: Callable[..., Mapping[str, int]] | None = None
    optional: tuple[str, ...] = ()
    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    result_dtypes: Callable[..., Mapping[str, Any]] | None = None
    same_dtype: tuple[str, ...] = ()
    has_backward: bool = False
    saved: Mapping[str, Spec] = field(default_factory=dict)
    backward_limits: Mapping[str, Preference] = field(default_factory=dict)
    prefer_reference: Mapping[str, Preference] = field(default_factory=dict)
    factors: tuple[str, ...] = ()
    factor_dtype: Callable[..., Any] | None = None
    gpu_workspace: Callable[..., int] | None = None
    composition: Composition | None = None
    splits: str | None = None
    has_kernel: bool = True


@dataclass(frozen=True)
class Output:
    name: str
    item_shape: Shape  # After the batch axes.
    dtype: Any


@dataclass(frozen=True, repr=False)
class Plan:
    """The one parameter of every primitive.

    Attributes:
      role: "forward" takes the inputs. "tangent" takes them and tangents for `wrt`, and is linear
        in those. "backward" takes the inputs and cotangents, and gives gradients for `wrt`. For
        both, what is `kept` follows the inputs.
      names: The inputs that are present.
      outputs: The outputs that are made.
      saved: What the forward kernel can leave for the backward one. It does so if `saves`.
      rank: The number of batch axes; the first `mapped` of them come from `vmap`.
      strict: Whether a missing kernel is an error.
      precision: JAX's matmul precision where the op was called. Lowering happens elsewhere.
      summed: For each gradient of "backward", the batch axes that it is summed over. Only a
        weight's gradient has any, and it is always f32.
      on_gpu: Whether the op's `factors` are narrowed, as a GPU takes them. Set in lowering.
      workspace: The floats per item of one more result, for a GPU kernel's own use. Likewise.
      instead: What a `Preference` has put in the reference's place. Likewise.
    """

    op: Declaration
    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    outputs: tuple[Output, ...]
    saved: tuple[Output, ...]
    rank: int
    strict: bool
    precision: str | None
    role: Literal["forward", "tangent", "backward"] = "forward"
    saves: bool = False
    mapped: int = 0
    wrt: tuple[int, ...] = ()
    summed: tuple[tuple[bool, ...], ...] = ()
    on_gpu: bool = False
    workspace: int = 0
    instead: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        words = [*self.names, *(f"{key}={value}" for key, value in self.options)]
        return f"({', '.join(words + [f'd_{self.names[i]}' for i in self.wrt])})"

    @property
    def made(self) -> tuple[Output, ...]:
        """The results of "forward" or "tangent"."""
        return self.outputs + self.saved * self.saves

    @property
    def kept(self) -> tuple[Output, ...]:
        """The forward results that this takes. Only kernels read them, so they have no tangents."""
        return self.outputs + self.saved if self.saved and self.role != "forward" else ()

    @property
    def first_linear(self) -> int:
        """Where the tangents or cotangents start among the operands."""
        return len(self.names) + len(self.kept)

    def is_weight(self, index: int) -> bool:
        return self.op.inputs[self.names[index]].is_weight

    def arguments(self, operands: Sequence[Any]) -> dict[str, Any]:
        """The inputs' types and the options by name, for the rules that choose and size a kernel.

        A kernel is right at any batch size, so a symbolic one may be taken for a typical one.
        """
        types = (
            jax.ShapeDtypeStruct(
                (*map(typical, x.shape[: self.rank]), *x.shape[self.rank :]), x.dtype
            )
            for x in operands
        )
        return dict(zip(self.names, types, strict=False)) | dict(self.options)

    def preference(self, kind: str, operands: Sequence[Any]) -> Preference | None:
        """The preference or limit that holds for this call on a "cpu" or "gpu", if any does."""
        preferred = None if self.strict else self.op.prefer_reference.get(kind)
        candidates = [preferred]
        if self.role == "backward":
            kept = None if preferred and preferred.forward_only else preferred
            candidates = [kept, self.op.backward_limits.get(kind)]
        return next((p for p in candidates if p and p.holds(self.arguments(operands))), None)

    def narrowed(self, operands: Sequence[Array]) -> list[Array]:
        """The operands, with the op's `factors` in the dtype that a GPU multiplies."""
        choose = self.op.factor_dtype
        dtype = choose(self.role, **self.arguments(operands)) if choose else operands[0].dtype
        pairs = zip_longest(self.names, operands)
        return [x.astype(dtype) if name in self.op.factors else x for name, x in pairs]

    def batch(self, operands: Sequence[Any]) -> Shape:
        return jnp.broadcast_shapes(*(x.shape[: self.rank] for x in operands))

    def results(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        batch = self.batch(operands)
        workspace = [jax.ShapeDtypeStruct((*batch, self.workspace), "f4")] * bool(self.workspace)
        if self.role != "backward":
            outputs = [jax.ShapeDtypeStruct(batch + o.item_shape, o.dtype) for o in self.made]
            return outputs + workspace
        return [
            jax.ShapeDtypeStruct(
                tuple(1 if s else size for s, size in zip(summed, batch, strict=True))
                + self._gradient_shape(i, operands),
                jnp.float32 if self.is_weight(i) else operands[i].dtype,
            )
            for i, summed in zip(self.wrt, self.summed, strict=True)
        ] + workspace

    def _gradient_shape(self, index: int, operands: Sequence[Any]) -> Shape:
        """A kernel's tasks divide the axis that `splits`, so they cannot sum over it."""
        first = self.op.inputs[self.names[0]].axes
        return tuple(
            operands[0].shape[self.rank + first.index(axis[1:])]
            if axis == f"#{self.op.splits}"
            else size
            for axis, size in zip(
                self.op.inputs[self.names[index]].axes,
                operands[index].shape[self.rank :],
                strict=True,
            )
        )

    def reference(self, *operands: Array) -> list[Array]:
        """What the primitive computes, in plain JAX."""
        with jax.default_matmul_precision(self.precision):
            return self._reference(operands)

    def _reference(self, operands: Sequence[Array]) -> list[Array]:
        count = len(self.names)
        inputs, linear = operands[:count], operands[self.first_linear :]
        if self.role == "forward":
            return _over_batch(self._item, self.rank, inputs)

        def over_all(function: Callable, xs: Sequence[Array]) -> list[Array]:
            """The outputs, over the batch of all the operands."""
            pairs = zip(_over_batch(function, self.rank, xs), self.outputs, strict=True)
            return [whole(x, output) for x, output in pairs]

        def whole(x: Array, output: Output) -> Array:
            return expand(x, self.batch(operands) + output.item_shape, operands, self.rank)

        if self.role == "tangent":

            def tangent(*xs: Array) -> list[Array]:
                primals = tuple(xs[i] for i in self.wrt)
                return jax.jvp(substitute(self._item, xs[:count], self.wrt), primals, xs[count:])[1]

            return over_all(tangent, [*inputs, *linear])

        primals = [
            expand(inputs[i].astype(result.dtype), result.shape, operands, self.rank)
            for i, result in zip(self.wrt, self.results(operands), strict=True)
        ]
        if self.instead:  # It keeps narrow dtypes, in which JAX must not sum over shared items.
            shape = self.batch(operands) + inputs[0].shape[self.rank :]
            inputs = [expand(inputs[0], shape, operands, self.rank), *inputs[1:]]
        forward = substitute(lambda *xs: over_all(self._item, xs), inputs, self.wrt)
        return list(jax.vjp(forward, *primals)[1](list(map(whole, linear, self.outputs))))

    def _item(self, *inputs: Array) -> list[Array]:
        wide = jnp.float64 if any(x.dtype == jnp.float64 for x in inputs) else jnp.float32
        arguments: dict[str, Array | None] = dict.fromkeys(self.op.inputs)
        given = self.narrowed(inputs) if self.on_gpu else inputs
        for name, x in zip(self.names, given, strict=True):
            stays = self.instead or (self.on_gpu and name in self.op.factors)
            is_float = jnp.issubdtype(x.dtype, jnp.floating)
            arguments[name] = x.astype(wide) if is_float and not stays else x
        of_parts: Implementation = "native" if self.strict else None
        choice = of_parts if self.instead else "reference"
        with default_implementation(choice), splitting.suspended():
            results = (self.instead or self.op.reference)(**arguments, **dict(self.options))
        pairs = zip(jax.tree.leaves(results), self.outputs, strict=True)
        # Where the forward kernel is not used, neither is the backward one.
        unread = [jnp.full(o.item_shape, jnp.nan, o.dtype) for o in self.saved * self.saves]
        return [x.astype(output.dtype) for x, output in pairs] + unread


_BROADCAST = Declaration(
    "broadcast",
    {"other": Spec("*b", ()), "x": Spec("", ())},
    {"out": Spec("*b", ())},
    lambda other, x: x,
    has_kernel=False,
)


def broadcast_plan(rank: int) -> Plan:
    """Broadcasts `x` against `other`, as an op on scalars whose every axis is a batch axis.

    `x` counts as a weight, so its gradient is summed as any weight's is.
    """
    out = Output("out", (), jnp.dtype("f4"))
    return Plan(_BROADCAST, tuple(_BROADCAST.inputs), (), (out,), (), rank, False, None)


def substitute(function: Callable, arguments: Sequence, positions: Sequence[int]) -> Callable:
    """`function` of the arguments at `positions`, with the others fixed."""

    def partial(*values: Any) -> Any:
        given = dict(zip(positions, values, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(arguments)))

    return partial


def _over_batch(function: Callable, rank: int, operands: Sequence[Array]) -> list[Array]:
    placement = Placement([jax.typeof(x) for x in operands], rank)
    if not any(placement.entries):
        return _over_axes(function, rank, operands)
    # Explicit shardings cannot be typed through most reshapes, so XLA infers them instead.
    return jax.sharding.auto_axes(
        lambda *xs: _over_axes(function, rank, xs),
        axes=placement.mesh.explicit_axes,
        out_sharding=NamedSharding(placement.mesh, PartitionSpec(*placement.entries)),
    )(*operands)


def _over_axes(function: Callable, rank: int, operands: Sequence[Array]) -> list[Array]:
    if rank == 0:
        return function(*operands)

    def inner(*xs: Array) -> list[Array]:
        return _over_axes(function, rank - 1, xs)

    axes = [None if x.shape[0] == 1 else 0 for x in operands]
    xs = [x.squeeze(0) if x.shape[0] == 1 else x for x in operands]
    return jax.vmap(inner, axes)(*xs) if 0 in axes else [y[None] for y in inner(*xs)]
