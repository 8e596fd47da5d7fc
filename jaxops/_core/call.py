"""The static description of one call of an op.

Inside the primitives every operand, weights included, has the same number of leading batch axes,
each of the batch's size or 1. So `vmap` over any arguments adds one axis and copies nothing.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp

from jaxops._core import choices
from jaxops._core.op import Choice, Op
from jaxops._core.selection import Implementation, default_implementation
from jaxops._core.sharding import splitting
from jaxops._core.signature import Output, Shape, Spec, describe
from jaxops._core.symbolic import typical


@dataclass(frozen=True)
class Settings:
    """What held where the op was called. Its derivatives and its lowering come later, elsewhere."""

    implementation: Implementation = None
    precision: str | None = None
    table: choices.Choices | None = None

    @classmethod
    def current(cls, implementation: Implementation) -> Self:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        return cls(implementation, precision, choices.active())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """For the ops inside this one, which has been split among devices already if it can be."""
        with (
            default_implementation(self.implementation),
            jax.default_matmul_precision(self.precision),
            choices.applying(self.table),
            splitting.suspended(),
        ):
            yield


@dataclass(frozen=True, repr=False)
class Call:
    """The one parameter of every primitive.

    Attributes:
      inputs: The name and axes of each input that is present.
      outputs: The outputs that are made.
      saved: What the forward kernel can leave for the backward one. It does so if `saves`.
      rank: The number of batch axes. The first `mapped` of them come from `vmap`.
      role: "forward" takes the inputs. "tangent" takes them and tangents for `wrt`, and is linear
        in those. "backward" takes the inputs and cotangents, and gives gradients for `wrt`. For
        both, what is `kept` follows the inputs.
      wrt: The inputs that are differentiated. A forward call has them too, once that is known.
      summed: For each gradient of "backward", the batch axes that it is summed over. Only a
        weight's gradient has any, and it is always f32.
      chosen: A platform and the choice that has been made for it, which every role then follows.
      workspace: The floats per item of one more result, for a GPU kernel's own use. It is set in
        lowering, when the operands have been given the dtypes that the kernel takes.
    """

    op: Op
    inputs: tuple[tuple[str, Spec], ...]
    options: tuple[tuple[str, Any], ...]
    outputs: tuple[Output, ...]
    saved: tuple[Output, ...]
    rank: int
    settings: Settings
    mapped: int = 0
    role: Literal["forward", "tangent", "backward"] = "forward"
    saves: bool = False
    wrt: tuple[int, ...] = ()
    summed: tuple[tuple[bool, ...], ...] = ()
    chosen: tuple[str, Choice] | None = None
    workspace: int | None = None

    def __repr__(self) -> str:
        words = [*self.names, *(f"{key}={value}" for key, value in self.options)]
        return f"({', '.join(words + [f'd_{self.names[i]}' for i in self.wrt])})"

    def describe(self, operands: Sequence[Any]) -> str:
        """The call in words, which are also its key in a table of choices."""
        words = [f"{name}={describe(x)}" for name, x in zip(self.names, operands, strict=False)]
        words += [f"{key}={value}" for key, value in self.options]
        text = f"{self.op.name}({', '.join(words)})"
        if self.op.multiplies and self.settings.precision:
            text += f" at {self.settings.precision} precision"
        if self.wrt:
            text += f" with gradients of {', '.join(self.names[i] for i in self.wrt)}"
        return text

    @property
    def allows_tf32(self) -> bool:
        """False for "highest", and for the dot algorithms that keep more bits than TF32 does."""
        return not re.fullmatch(
            r"highest|float32|F(32|64)_.*|.*_X\d", self.settings.precision or ""
        )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.inputs)

    @property
    def differentiable(self) -> tuple[Output, ...]:
        """The outputs that have tangents and cotangents. Integers have none."""
        return tuple(x for x in self.outputs if jnp.issubdtype(x.dtype, jnp.floating))

    @property
    def made(self) -> tuple[Output, ...]:
        """The results of "forward" or "tangent"."""
        if self.role == "tangent":
            return self.differentiable
        return self.outputs + self.saved if self.saves else self.outputs

    @property
    def kept(self) -> tuple[Output, ...]:
        """The forward results that this takes. Only kernels read them, so they have no tangents."""
        return self.outputs + self.saved if self.saved and self.role != "forward" else ()

    @property
    def first_linear(self) -> int:
        """Where the tangents or cotangents start among the operands."""
        return len(self.inputs) + len(self.kept)

    def is_weight(self, index: int) -> bool:
        return self.inputs[index][1].is_weight

    def arguments(self, operands: Sequence[Any]) -> dict[str, Any]:
        """The inputs' types and the options by name. A symbolic size becomes a typical one."""
        types = (jax.ShapeDtypeStruct(tuple(map(typical, x.shape)), x.dtype) for x in operands)
        return dict(zip(self.names, types, strict=False)) | dict(self.options)

    def batch(self, operands: Sequence[Any]) -> Shape:
        return jnp.broadcast_shapes(*(x.shape[: self.rank] for x in operands))

    def results(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        batch = self.batch(operands)
        if self.role == "backward":
            results = [
                self._gradient(i, summed, batch, operands)
                for i, summed in zip(self.wrt, self.summed, strict=True)
            ]
        else:
            results = [jax.ShapeDtypeStruct(batch + x.item_shape, x.dtype) for x in self.made]
        if self.workspace:
            results.append(jax.ShapeDtypeStruct((*batch, self.workspace), jnp.float32))
        return results

    def _gradient(
        self, index: int, summed: tuple[bool, ...], batch: Shape, operands: Sequence[Any]
    ) -> jax.ShapeDtypeStruct:
        leading = [1 if is_summed else size for is_summed, size in zip(summed, batch, strict=True)]
        item = list(operands[index].shape[self.rank :])
        axes, first_axes = self.inputs[index][1].axes, self.inputs[0][1].axes
        # A kernel's tasks divide the axis that `splits`, so they cannot sum over it.
        if self.op.splits and (shared := f"#{self.op.splits}") in axes:
            full = operands[0].shape[self.rank + first_axes.index(self.op.splits)]
            item[axes.index(shared)] = full
        dtype = jnp.float32 if self.is_weight(index) else operands[index].dtype
        return jax.ShapeDtypeStruct((*leading, *item), dtype)
