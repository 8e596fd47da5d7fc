"""Named-axis signatures, and the errors for arguments that do not fit them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

Shape: TypeAlias = tuple[int, ...]

_SHORT = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
FLOAT_NAMES = tuple(_SHORT)
FP8 = jnp.dtype(jnp.float8_e4m3fn)


@dataclass(frozen=True)
class Spec:
    """One operand's axes, in jaxtyping's notation.

    `*b` stands for the batch axes, which all such operands have alike, and `*#b` for axes that
    broadcast to them. An operand with neither is a weight. `#k` may be `k` or 1. Any other `*s`
    stands for a number of axes that each call sets, which are named `s0`, `s1` and so on.
    """

    batch: str
    axes: tuple[str, ...]

    @classmethod
    @functools.cache
    def parse(cls, text: str, **ranks: int) -> Self:
        words = text.split()
        batch = words.pop(0) if words[0] in ("*b", "*#b") else ""
        axes = []
        for word in words:
            is_variadic = word.startswith("*")
            axes += [f"{word[1:]}{i}" for i in range(ranks[word[1:]])] if is_variadic else [word]
        if not axes:  # XLA's batch partitioner does not split an operand that has only batch axes.
            raise ValueError(f"{text!r} must have at least one axis besides the batch.")
        return cls(batch, tuple(axes))

    @property
    def is_weight(self) -> bool:
        return not self.batch

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        return tuple(int(axis) if axis.isdigit() else sizes[axis] for axis in self.axes)

    def __str__(self) -> str:
        return f"({' '.join((self.batch, *self.axes)).strip()})"


@dataclass(frozen=True)
class Output:
    name: str
    spec: Spec
    item_shape: Shape  # After the batch axes.
    dtype: Any


@dataclass(frozen=True)
class Bound:
    """A signature as one call fills it in. `rank` is the number of batch axes."""

    inputs: tuple[tuple[str, Spec], ...]
    outputs: tuple[Output, ...]
    saved: tuple[Output, ...]
    rank: int


@dataclass(frozen=True, eq=False)
class Signature:
    """What an op takes and gives.

    Attributes:
      inputs: Each array's axes, as a `Spec`. The first gives the outputs their batch.
      outputs: Each output's axes by name, or those of the one output, which is named "out".
      optional: The inputs that may be `None`.
      dtypes: The names of the dtypes that an input may have, where those are not the usual floats.
      same_dtype: Inputs that must have one dtype.
      ranks: Takes the inputs' types and the options by name. Gives the number of axes that each
        `*s` stands for.
      derive: Takes the axes' sizes, and the options by name. Gives the sizes of the axes that
        follow from them, and raises `ValueError` for what the axes' names cannot express.
      result_dtypes: Takes what `ranks` does. Gives the dtype of each output that this call makes.
        Without it, all are made, in the first input's dtype. An integer one has no derivative.
      saved: The axes of f32 arrays that the forward kernel leaves for the backward one, which then
        takes the outputs too.
    """

    inputs: Mapping[str, str]
    outputs: str | Mapping[str, str]
    optional: tuple[str, ...] = ()
    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    same_dtype: tuple[str, ...] = ()
    ranks: Callable[..., Mapping[str, int]] | None = None
    derive: Callable[..., Mapping[str, int]] | None = None
    result_dtypes: Callable[..., Mapping[str, Any]] | None = None
    saved: Mapping[str, str] = field(default_factory=dict)

    def as_operands(self, op: str, values: Sequence[Any]) -> tuple:
        """Checks that each value is an array of a dtype that it may have."""
        return tuple(
            None
            if value is None and name in self.optional
            else as_typed(op, name, value, self.dtypes.get(name, FLOAT_NAMES))
            for name, value in zip(self.inputs, values, strict=True)
        )

    def bind(self, op: str, arrays: Mapping[str, Any], options: Mapping[str, Any]) -> Bound:
        """Checks the inputs that are present against one another, and works out the outputs."""
        ranks = self.ranks(**arrays, **options) if self.ranks else {}
        specs = {name: Spec.parse(self.inputs[name], **ranks) for name in arrays}
        batch, sizes = match(op, specs, arrays)
        alike = [name for name in self.same_dtype if name in arrays]
        if len({arrays[name].dtype for name in alike}) > 1:
            got = ", ".join(f"`{name}` is {describe(arrays[name])}" for name in alike)
            raise TypeError(f"{op}: these must have one dtype, but {got}.")
        try:
            sizes |= self.derive(sizes, **options) if self.derive else {}
        except ValueError as error:
            raise ValueError(f"{op}: {error}") from None

        def output(name: str, axes: str, dtype: Any) -> Output:
            spec = Spec.parse(axes, **ranks)
            return Output(name, spec, spec.shape(sizes), jnp.dtype(dtype))

        outputs = {"out": self.outputs} if isinstance(self.outputs, str) else self.outputs
        dtypes: Mapping[str, Any] = dict.fromkeys(outputs, next(iter(arrays.values())).dtype)
        if self.result_dtypes:
            dtypes = self.result_dtypes(**arrays, **options)
        return Bound(
            tuple(specs.items()),
            tuple(output(name, outputs[name], dtype) for name, dtype in dtypes.items()),
            tuple(output(name, axes, jnp.float32) for name, axes in self.saved.items()),
            len(batch),
        )


def as_array(op: str, name: str, value: Any) -> Any:
    """Takes what `jax.numpy` takes: arrays and scalars, but not lists."""
    if isinstance(value, bool | int | float | complex):
        return jnp.asarray(value)
    if not isinstance(value, Array | np.ndarray | np.generic):
        raise TypeError(f"{op}: `{name}` must be an array, got {type(value).__name__}.")
    return value


def as_typed(op: str, name: str, value: Any, dtypes: tuple[str, ...]) -> Any:
    value = as_array(op, name, value)
    if str(value.dtype) not in dtypes:
        choice = ", ".join(dtypes) if len(dtypes) == 1 else f"one of {', '.join(dtypes)}"
        raise TypeError(f"{op}: `{name}` must be {choice}; got {value.dtype}.")
    return value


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
