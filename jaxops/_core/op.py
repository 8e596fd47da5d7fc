"""The record that describes an op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from jaxops._core.samples import Sample, Tag
from jaxops._core.signature import Signature

# The op's own kernel, its decomposition into smaller ops, or its reference as plain JAX.
Choice: TypeAlias = Literal["kernel", "parts", "plain"]


def always(**_: Any) -> bool:
    return True


def _is_int8(int8: bool = False, **_: Any) -> bool:
    return int8


@dataclass(frozen=True)
class Decomposition:
    """An op as smaller ops, each of which makes its own choice of kernel.

    Attributes:
      function: Takes what the reference does, but the arrays keep their dtypes and batch axes.
      applies: Takes the inputs' types and the options by name. It must be false for a call that
        `function` would only repeat.
      is_per_item: Whether `function` takes one item instead, with no batch axes.
    """

    function: Callable[..., Any]
    applies: Callable[..., bool] = always
    is_per_item: bool = False


@dataclass(frozen=True)
class Rule:
    """A rule of thumb about speed: where a call that the kernel takes is better off without it.

    Attributes:
      kind: Of the devices that it is for.
      reason: For users. It completes "The default is plain JAX ...".
      when: Takes the inputs' types and the options by name, and also the `device`, the first
        input's `dtype`, whether the call `is_differentiated`, and whether it `allows_tf32`.
    """

    kind: Literal["cpu", "gpu"]
    reason: str
    when: Callable[..., bool] = always
    choice: Choice = "plain"


@dataclass(frozen=True, eq=False)
class Op:
    """All that jaxops knows of an op, but for what its kernels say about themselves.

    Attributes:
      name: That of its public function. A library may have the kernels `name` and `name_backward`.
      reference: Computes one item, with no batch axes. It takes arrays and options by name. Floats
        come as f32, or as f64 if any is, and an array that was left out is `None`.
      samples: Example calls, by the tags that say what they are for.
      rules: The first that holds is followed. Where none does, the default is the kernel.
      gpu_gain: Why its kernel wins on a GPU by design: it must move about half of plain JAX's bytes
        or fewer. Without that or a rule, the default there is plain JAX. It completes "It is the
        kernel, ...".
      multiplies: Whether it has matrix products. The reference and the decomposition then also
        take `factor_dtype`, to which they round those products' operands.
      gpu_factors: The inputs that a GPU kernel takes in the first input's dtype.
      prepare_gpu_factor: Takes the place of that cast, for a kernel that needs more. It takes one
        of those inputs; and by name whether the chip `is_nvidia`, whether the call `allows_tf32`,
        the inputs' types and the options.
      is_coded: Takes the inputs' types and the options by name. Whether the call rounds to 8 bits
        on the way, so that two right results may differ by a whole code.
      splits: An axis of the output, and of some inputs, whose parts are independent. Devices may
        then share it out as they do the batch.
      make_valid: For an op whose kernels assume something of their operands' values. It takes
        random arrays and the options by name, and gives those that must change, by name.
    """

    name: str
    signature: Signature
    reference: Callable[..., Any]
    samples: Mapping[Tag, Sequence[Sample]]
    decomposition: Decomposition | None = None
    rules: Sequence[Rule] = ()
    gpu_gain: str = ""
    multiplies: bool = False
    gpu_factors: tuple[str, ...] = ()
    prepare_gpu_factor: Callable[..., Any] | None = None
    is_coded: Callable[..., bool] = _is_int8
    splits: str | None = None
    make_valid: Callable[..., Mapping[str, Any]] | None = None

    def samples_for(self, tag: Tag) -> list[Sample]:
        groups = ((tags, group) for tags, group in self.samples.items() if tag & tags)
        return [replace(sample, tags=tags) for tags, group in groups for sample in group]
