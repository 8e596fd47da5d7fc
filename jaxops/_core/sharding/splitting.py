"""Lets devices share out an axis that is not a batch axis, such as heads or queries.

The axis is cut into groups, and the op is mapped over those. To the primitives that is one more
batch axis. Where it is the sharded one, each device has one group, and so nothing moves.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._core.sharding.placement import Placement, axis_names
from jaxops._core.signature import Spec
from jaxops._core.symbolic import is_known

_FEW_ELEMENTS = 2**18
_is_on = ContextVar("jaxops_splitting", default=True)


def is_on() -> bool:
    return _is_on.get()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For the smaller ops that make up one, which has been split already if it can be."""
    token = _is_on.set(False)
    try:
        yield
    finally:
        _is_on.reset(token)


def _position(x: Any, spec: Spec, axis: str) -> int | None:
    """Where `x` has the axis, unless it lacks it or broadcasts along it."""
    if x is None:
        return None
    for index, name in enumerate(spec.axes, -len(spec.axes)):
        if name.lstrip("#") == axis and x.shape[index] != 1:
            return x.ndim + index
    return None


def _chosen_entry(operands: Sequence[tuple[Any, Spec, int | None]]) -> Any:
    """The explicit mesh axes that shard the axis, if no batch axis has them."""
    batch = [e for x, spec, _ in operands for e in x.sharding.spec[: -len(spec.axes)]]
    taken = set().union(*map(axis_names, batch))
    offers = (x.sharding.spec[at] for x, _, at in operands if at is not None)
    return next((entry for entry in offers if entry and not axis_names(entry) & taken), None)


def _guessed_groups(
    operands: Sequence[tuple[Any, Spec, int | None]], size: int, devices: int
) -> int:
    """With automatic axes, the shardings are not known until XLA has chosen them.

    An operand without the axis is copied for each group that a device has. If that would be most
    of the memory, and the batch can fill the devices, then it is taken to be what is sharded.
    """
    if devices == 1 or not is_known(*(x.size for x, _, _ in operands)):
        return 1
    first, spec, _ = operands[0]
    cut = sum(x.size for x, _, at in operands if at is not None)
    copied = sum(x.size for x, spec, at in operands if at is None and not spec.is_weight)
    fills = math.prod(first.shape[: -len(spec.axes)]) % devices == 0
    return 1 if fills and copied > max(cut, _FEW_ELEMENTS) else math.gcd(size, devices)


def split(
    function: Callable[..., Array],
    arrays: Sequence[Any],
    specs: Sequence[Any],
    output: Spec,
    axis: str,
    is_plain: bool,
) -> Array:
    """`function(*arrays)`, by groups along `axis`. XLA shards what `is_plain` JAX by itself."""
    positions = [_position(x, spec, axis) for x, spec in zip(arrays, specs, strict=True)]
    triples = zip(arrays, specs, positions, strict=True)
    operands = [(jax.typeof(x), spec, at) for x, spec, at in triples if x is not None]
    size = next((x.shape[at] for x, _, at in operands if at is not None), 0)
    mesh = Placement([x for x, _, _ in operands], 0).mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    entry = _chosen_entry(operands)
    groups = math.prod(mesh.shape[name] for name in axis_names(entry))
    if not entry and not is_plain:
        groups = _guessed_groups(operands, size, math.prod(mesh.shape[n] for n in mesh.auto_axes))
    if groups == 1 or size == 0:
        return function(*arrays)

    def reshape(x: Array, at: int, old: int, new: tuple[int, ...]) -> Array:
        """Makes `old` axes from `at` on into `new`, the first of which is the sharded one."""
        spec = tuple(jax.typeof(x).sharding.spec)
        others = [None if axis_names(e) & axis_names(entry) else e for e in spec]
        entries = (*others[:at], entry, *[None] * (len(new) - 1), *others[at + old :])
        sharding = NamedSharding(mesh, PartitionSpec(*entries)) if mesh.explicit_axes else None
        return lax.reshape(x, (*x.shape[:at], *new, *x.shape[at + old :]), out_sharding=sharding)

    grouped = [
        x if at is None else reshape(x, at, 1, (groups, size // groups))
        for x, at in zip(arrays, positions, strict=True)
    ]
    at = operands[0][0].ndim - len(specs[0].axes) + output.axes.index(axis)
    return reshape(jax.vmap(function, positions, at)(*grouped), at, 2, (size,))
