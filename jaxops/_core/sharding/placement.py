"""What array types say about devices: explicit shardings, and varying axes under `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._core.signature import Shape

Tree = TypeVar("Tree")


def axis_names(entry: Any) -> set:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return set(entry) if isinstance(entry, tuple) else {entry} - {None}


class Placement:
    """How a call is split over a mesh's explicit axes: along batch axes, and nowhere else."""

    def __init__(self, avals: Sequence[Any], rank: int) -> None:
        self.typed = next((a for a in avals if not a.sharding.mesh.empty), avals[0])
        self.mesh: AbstractMesh = self.typed.sharding.mesh
        self.entries: list[Any] = []
        taken: set = set()
        for axis in range(rank):
            offers = (a.sharding.spec[axis] for a in avals if a.shape[axis] != 1)
            entry = next((e for e in offers if e and not axis_names(e) & taken), None)
            self.entries.append(entry)
            taken |= axis_names(entry)

    def spec(self, shape: Shape) -> PartitionSpec:
        batch = [None if size == 1 else e for e, size in zip(self.entries, shape, strict=False)]
        return PartitionSpec(*batch, *[None] * (len(shape) - len(batch)))

    def sharding(self, shape: Shape) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(shape))

    def aval(self, result: jax.ShapeDtypeStruct) -> Any:
        sharding = self.typed.sharding.update(spec=self.spec(result.shape))
        return self.typed.update(
            shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
        )

    def on_each_shard(
        self, function: Callable, operands: Sequence[Array], results: Sequence[Any], check_vma: bool
    ) -> list[Array]:
        """Runs `function` on the part of the operands that each device holds."""
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=tuple(self.spec(x.shape) for x in operands),
            out_specs=[self.spec(result.shape) for result in results],
            axis_names=set(self.mesh.explicit_axes),
            check_vma=check_vma,
        )(*operands)

    def axes_along(self, chosen: Sequence[bool]) -> tuple:
        """The mesh axes that split the chosen batch axes."""
        used = set().union(*(axis_names(e) for e, c in zip(self.entries, chosen, strict=True) if c))
        return tuple(name for name in self.mesh.axis_names if name in used)


def align(operands: Sequence[Array], rank: int) -> list[Array]:
    """Gives all operands one placement.

    These casts are ordinary JAX operations, so their transposes bring each gradient back to its
    argument's placement; under `shard_map`, that is what sums a weight's gradient over devices.
    """
    placement = Placement([jax.typeof(x) for x in operands], rank)

    def placed(x: Array) -> Array:
        is_placed = tuple(jax.typeof(x).sharding.spec) == tuple(placement.spec(x.shape))
        return x if is_placed else jax.reshard(x, placement.sharding(x.shape))

    return varying_alike([placed(x) for x in operands])


def varying_alike(tree: Tree) -> Tree:
    """Under `shard_map`, makes every array vary along the mesh axes that any of them does."""
    varying = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(tree)))

    def cast(x: Array) -> Array:
        if not (missing := varying - jax.typeof(x).mat.varying):
            return x
        is_half = x.dtype in (jnp.float16, jnp.bfloat16)  # Its gradient is to be summed in f32.
        wide = x.astype(jnp.float32) if is_half else x
        return lax.pcast(wide, tuple(sorted(missing, key=str)), to="varying").astype(x.dtype)

    return jax.tree.map(cast, tree)


def gathered(weights: Tree) -> Tree:
    """Each weight whole on every device, since JAX refuses most reshapes of a sharded axis."""

    def whole(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x

    return jax.tree.map(whole, weights)


def expand(x: Array, shape: Shape, like: Sequence[Array], rank: int) -> Array:
    """Broadcasts the batch axes of `x` to `shape`, split as those of `like` are."""
    placement = Placement([jax.typeof(other) for other in like], rank)
    sharding = placement.sharding(shape) if any(placement.entries) else None
    return lax.broadcast_in_dim(x, shape, range(x.ndim), out_sharding=sharding)
