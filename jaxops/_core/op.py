"""The record that describes an op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from jaxops._core.samples import Sample, Tag
from jaxops._core.signature import Signature

# The op's own kernel, its decomposition into smaller ops, or its reference as plain JAX.
Choice: TypeAlias = Literal["kernel", "parts", "plain"]


def _always(**_: Any) -> bool:
    return True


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
    applies: Callable[..., bool] = _always
    is_per_item: bool = False


@dataclass(frozen=True)
class Rule:
    """A rule of thumb about speed: where a call that the kernel takes is better off without it.

    Attributes:
      kind: Of the devices that it is for.
      reason: For users. It completes "The default is plain JAX ...".
      when: Takes the inputs' types and the options by name, and also the `device`, the first
        input's `dtype`, the floats of `workspace` that the kernel wants for each item, and whether
        the call `is_differentiated`.
    """

    kind: Literal["cpu", "gpu"]
    reason: str
    when: Callable[..., bool] = _always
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
      multiplies: Whether it has matrix products. The reference and the decomposition then also
        take `factor_dtype`, to which they round those products' operands.
      gpu_factors: The inputs that a GPU kernel takes in the first input's dtype.
      gpu_factor_dtype: Chooses another dtype for those. It takes the role, "forward" or "backward",
        and then the inputs' types and the options by name.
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
    multiplies: bool = False
    gpu_factors: tuple[str, ...] = ()
    gpu_factor_dtype: Callable[..., Any] | None = None
    splits: str | None = None
    make_valid: Callable[..., Mapping[str, Any]] | None = None

    def samples_for(self, tag: Tag) -> list[Sample]:
        groups = ((tags, group) for tags, group in self.samples.items() if tag & tags)
        return [replace(sample, tags=tags) for tags, group in groups for sample in group]
