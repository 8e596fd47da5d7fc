"""Named-axis signatures, and the errors for arguments that do not fit them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeAlias

import jax.numpy as jnp
import numpy as np

Shape: TypeAlias = tuple[int, ...]

_SHORT = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
FLOAT_NAMES = tuple(_SHORT)
FP8 = jnp.dtype(jnp.float8_e4m3fn)


@dataclass(frozen=True)
class Spec:
    """One operand's axes, in jaxtyping's notation.

    `*b` stands for the batch axes, which all such operands have alike, and `*#b` for axes that
    broadcast to them. An operand with neither is a weight. `#k` may be `k` or 1.
    """

    batch: str
    axes: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        words = text.split()
        batch = words.pop(0) if words[0].startswith("*") else ""
        if batch not in ("", "*b", "*#b") or not words:
            # XLA's batch partitioner does not split an operand that has only batch axes.
            raise ValueError(f"{text!r} must be `*b`, `*#b` or nothing, then at least one axis.")
        return cls(batch, tuple(words))

    @property
    def is_weight(self) -> bool:
        return not self.batch

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        return tuple(int(axis) if axis.isdigit() else sizes[axis] for axis in self.axes)

    def __str__(self) -> str:
        return f"({' '.join((self.batch, *self.axes)).strip()})"


def describe(array: Any) -> str:
    name = np.dtype(array.dtype).name
    return f"{_SHORT.get(name, name)}[{','.join(map(str, array.shape))}]"


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def match(op: str, specs: Mapping[str, Spec], arrays: Mapping[str, Any]) -> tuple[Shape, dict]:
    """The batch shape and the size of each named axis. The first array sets the batch."""

    def fail(problem: str, culprit: str, remedy: str = "") -> NoReturn:
        rows = [("argument", "expected", "got")]
        rows += [(name, str(specs[name]), describe(array)) for name, array in arrays.items()]
        left, middle = (max(len(row[i]) for row in rows) for i in range(2))
        table = "\n".join(
            f"  {name:{left}}  {expected:{middle}}  {got}{'  <--' * (name == culprit)}"
            for name, expected, got in rows
        )
        raise ValueError(f"{op}: {problem}.\n\n{table}\n\n{remedy}".rstrip())

    first = next(iter(arrays))
    batch = arrays[first].shape[: -len(specs[first].axes)]
    sizes: dict[str, int] = {}
    owners: dict[str, str] = {}
    for name, array in arrays.items():
        spec, rank = specs[name], len(specs[name].axes)
        if array.ndim < rank or (spec.is_weight and array.ndim > rank):
            least = "" if spec.is_weight else "at least "
            hint = "To use a batch of them, call the op under `jax.vmap`." * (array.ndim > rank)
            fail(f"`{name}` must have {least}{rank} axes but has {array.ndim}", name, hint)
        leading, core = array.shape[:-rank], list(array.shape[-rank:])
        if not (leading == batch if spec.batch == "*b" else _broadcasts(leading, batch)):
            problem = f"the batch axes are {batch} in `{first}` but {leading} in `{name}`"
            fail(problem, name, f"Pass `{name}` of shape {(*batch, *core)}.")
        for index, (label, size) in enumerate(zip(spec.axes, core, strict=True)):
            axis = label.removeprefix("#")
            if axis != label and size == 1:
                continue
            expected = int(axis) if axis.isdigit() else sizes.setdefault(axis, size)
            owner = owners.setdefault(axis, name)
            if size != expected:
                core[index] = expected
                problem = (
                    f"axis {index - rank} of `{name}` must be {axis} but is {size}"
                    if axis.isdigit()
                    else f"axis `{axis}` is {expected} in `{owner}` but {size} in `{name}`"
                )
                fail(problem, name, f"Pass `{name}` of shape {(*leading, *core)}.")
    return batch, sizes
