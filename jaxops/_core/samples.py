"""Example calls of an op, which the tests, `jaxops verify`, the benchmarks and the manual share."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.signature import Shape

BATCH = 8  # In a `FIRST` sample, exactly the arrays that start with this size have a batch.


class Tag(enum.Flag):
    """What a sample is for."""

    CONFORMANCE = enum.auto()  # Compared with an oracle in every dtype, forward and backward.
    TRANSFORMS = enum.auto()  # Also put through `vmap`, sharding, export and the rest.
    HEAVY = enum.auto()  # Its gradient is too slow to emulate in every run of CI.
    VERIFY = enum.auto()  # Together, these reach every GPU kernel that is compiled.
    FP8 = enum.auto()  # Scored by its share of equal codes, and not differentiated.
    CPU_TABLE = enum.auto()
    GPU_TABLE = enum.auto()
    GRADIENTS = enum.auto()  # The tables time it with its gradients too.


CONFORMANCE, VERIFY, GRADIENTS = Tag.CONFORMANCE, Tag.VERIFY, Tag.GRADIENTS
FIRST = CONFORMANCE | Tag.TRANSFORMS  # Each op has one. It is small, and uses every operand.
HEAVY = CONFORMANCE | Tag.HEAVY
BENCHMARK = Tag.CPU_TABLE | Tag.GPU_TABLE


@dataclass(frozen=True)
class Random:
    """An array of normal values, or with the dtype "bool" of flags that are true at rate `mean`.

    Attributes:
      mean: One number, or one for each place along the last axis.
      step: Values are multiples of this, so that every device computes alike with them.
      bounds: They are clipped to these.
      dtype: If it is not that of the call, as coordinates stay f32.
      grows: Whether its first axis is a batch, which a benchmark may make larger.
      is_fixed: Whether the op gives it no gradient.
    """

    shape: Shape
    scale: float = 1.0
    mean: Any = 0.0
    step: float = 0.0
    bounds: tuple[float, float] = (-np.inf, np.inf)
    dtype: str | None = None
    grows: bool = False
    is_fixed: bool = False

    def draw(self, rng: np.random.Generator, dtype: Any, leading: Shape = ()) -> np.ndarray:
        if self.dtype == "bool":
            return rng.random(leading + self.shape) < self.mean
        values = np.asarray(self.mean) + self.scale * rng.standard_normal(leading + self.shape)
        values = np.round(values / self.step) * self.step if self.step else values
        return np.clip(values, *self.bounds).astype(jnp.dtype(self.dtype or dtype))


def normal(*shape: int, **more: Any) -> Random:
    return Random(shape, **more)


def batch(*shape: int, **more: Any) -> Random:
    return Random(shape, grows=True, **more)


def flags(*shape: int, rate: float = 0.7) -> Random:
    return Random(shape, mean=rate, dtype="bool")


def weight(*shape: int, gain: float = 1.0) -> Random:
    """Its last axis is the outputs, and it keeps its inputs' scale."""
    return Random(shape, gain * max(math.prod(shape[:-1]), 1) ** -0.5)


@dataclass(frozen=True)
class Same:
    """Stands for the very array that another argument is."""

    name: str


@dataclass(frozen=True, eq=False)
class Sample:
    """One call of a public op.

    Attributes:
      arguments: By name. Each `Random` among them, at any depth, is one of the sample's arrays.
      macs: The multiply-adds of its products, done the direct way.
      function: Takes a namespace of ops and the arguments, where it is more than calling the op.
    """

    op: str
    label: str
    arguments: Mapping[str, Any]
    macs: float = 0
    function: Callable[..., Any] | None = None
    tags: Tag = field(default=Tag(0))

    def __str__(self) -> str:
        return f"{self.op}-{self.label}"

    def _flatten(self) -> tuple[list, Any]:
        return jax.tree.flatten(list(self.arguments.values()))

    @property
    def arrays(self) -> list[Random]:
        return [leaf for leaf in self._flatten()[0] if isinstance(leaf, Random)]

    def inputs(self, dtype: Any = "float32", seed: int = 0) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return [array.draw(rng, dtype) for array in self.arrays]

    def types(self, dtype: Any = "float32") -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype or dtype)) for x in self.arrays]

    def with_arrays(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The arguments, with `arrays` in the places of the random ones."""
        (leaves, tree), given = self._flatten(), iter(arrays)
        values = tree.unflatten([next(given) if isinstance(x, Random) else x for x in leaves])
        return dict(zip(self.arguments, values, strict=True))

    def grown(self, factor: int) -> "Sample":
        def grow(x: Random) -> Random:
            return replace(x, shape=(factor * x.shape[0], *x.shape[1:])) if x.grows else x

        arguments = self.with_arrays([grow(array) for array in self.arrays])
        return replace(self, arguments=arguments, macs=factor * self.macs)

    def run(self, ops: Any, *arrays: Any, **more: Any) -> Any:
        """Makes the call. `ops` is `jaxops.ops`, or a peer's stand-in for it."""
        given = self.with_arrays(arrays)
        given |= {name: given[x.name] for name, x in given.items() if isinstance(x, Same)} | more
        return self.function(ops, **given) if self.function else getattr(ops, self.op)(**given)


def sample(op: str, label: str, /, **arguments: Any) -> Sample:
    """The keywords are the op's arguments, and `macs`."""
    macs = arguments.pop("macs", 0)
    return Sample(op, label, arguments, macs)
