import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops import ops
from jaxops._core.samples import BATCH, normal
from jaxops.ops._samples import attention, deformable, neighborhood
from tests.conformance import NAMED, WITH_KERNEL, every_op, over
from tests.support import Case, assert_close, in_float64

every_mode = pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
MOVES_DATA = re.compile(r"all-gather|all-to-all|collective-permute")


def make_mesh(mode, shape=(4,), names=("d",)):
    kind = AxisType.Auto if mode == "auto" else AxisType.Explicit
    return jax.make_mesh(shape, names, (kind,) * len(shape))


def place(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def gradient_of(function, floats):
    return jax.grad(lambda *xs: jnp.square(function(*xs) + 1).sum(), floats)


@cache  # So that the modes share one compiled reference.
def with_gradient(using, floats):
    return lambda *xs: (using("reference")(*xs), gradient_of(using("reference"), floats)(*xs))


def check(mode, mesh, using, inputs, specs, out_spec, floats, local_output):
    """Values and gradients are right, nothing is gathered, and a kernel makes only its part."""
    function = using("native")
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=tuple(specs), out_specs=out_spec)
    placed = place(mesh, inputs, specs)
    with jax.set_mesh(mesh):
        forward = jax.jit(function).lower(*placed).compile()
        backward = jax.jit(gradient_of(function, floats)).lower(*placed).compile()
        out, gradients = forward(*placed), backward(*placed)
    assert_close((out, gradients), in_float64(with_gradient(using, tuple(floats)), *inputs))
    assert out.sharding.is_equivalent_to(NamedSharding(mesh, out_spec), out.ndim)
    assert not MOVES_DATA.search(forward.as_text() + backward.as_text())
    assert "all-reduce" not in forward.as_text()
    (shape,) = re.findall(r"[fs]32\[([\d,]+)\]\S* custom-call\(", forward.as_text())
    assert np.prod([int(size) for size in shape.split(",")]) == out.size * local_output


def batch_specs(inputs, axis="d"):
    return [P(axis) if x.shape[0] == BATCH else P() for x in inputs]


@every_mode
@over(WITH_KERNEL)
def test_sharded_batch(case, mode):
    inputs = case.inputs()
    check(
        mode, make_mesh(mode), case.using, inputs, batch_specs(inputs), P("d"), case.floats, 1 / 4
    )


# Only the heads or the queries number 12.
SPLIT = [
    attention.attention("heads", (2,), 5, 7, 12, 3, 2, bias=normal(12, 5, 7)),
    attention.attention("shared-bias", (), 5, 7, 12, 3, 2, bias=normal(5, 7), is_causal=True),
    deformable.sampled("queries", (2,), deformable.TWO, 12, 2, 3, 2),
    deformable.fused("queries", (), deformable.TWO, 12, 5, 2, 4, 2, (12, 2, 2)),
    neighborhood.neighborhood("points", (6, 7), (3, 4), (2, 3, 5), 3, points=12, items=(2,)),
]


@every_mode
@over(map(Case, SPLIT))
def test_sharded_heads_or_queries(case, mode):
    def spec(x):
        return P(*("d" if size == 12 else None for size in x.shape))

    inputs = case.inputs()
    out = spec(jax.eval_shape(case.using("native"), *inputs))
    check(mode, make_mesh(mode), case.using, inputs, [*map(spec, inputs)], out, case.floats, 1 / 4)


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_batch_and_heads_on_two_mesh_axes(mode):
    case, spec = Case(attention.attention("", (2,), 5, 7, 4, 3, 2)), P("b", None, "h")
    mesh = make_mesh(mode, (2, 2), ("b", "h"))
    check(mode, mesh, case.using, case.inputs(), [spec] * 3, spec, case.floats, 1 / 4)


@every_mode
@pytest.mark.parametrize("members", [3, 4, 5])
def test_mapped_weights_under_a_sharded_batch(mode, members):
    case = NAMED["linear-fused"]
    rng = np.random.default_rng(0)
    axes = [None if array.shape[0] == BATCH else 0 for array in case.arrays]
    inputs = [
        array.draw(rng, "f4", () if axis is None else (members,))
        for array, axis in zip(case.arrays, axes, strict=True)
    ]

    def using(implementation):
        return jax.vmap(case.using(implementation), axes)

    check(
        mode, make_mesh(mode), using, inputs, batch_specs(inputs), P(None, "d"), case.floats, 1 / 4
    )


def ensemble(implementation):
    return jax.vmap(lambda x, w: ops.linear(x, w, implementation=implementation), (None, 0))


def draw(*shapes):
    return [np.random.default_rng(0).standard_normal(shape, "f4") for shape in shapes]


@every_mode
def test_ensemble_and_batch_on_two_mesh_axes(mode):
    mesh = make_mesh(mode, (2, 2), ("e", "d"))
    inputs = draw((8, 5), (4, 5, 7))
    check(mode, mesh, ensemble, inputs, [P("d"), P("e")], P("e", "d"), (0, 1), 1 / 4)


@every_mode
def test_a_sharded_axis_of_vmap(mode):
    def using(implementation):
        return jax.vmap(lambda x, w: ops.linear(x, w, implementation=implementation), (0, None))

    check(
        mode, make_mesh(mode), using, draw((8, 3, 5), (5, 7)), [P("d"), P()], P("d"), (0, 1), 1 / 4
    )


@every_mode
def test_a_mesh_with_an_idle_axis(mode):
    case = NAMED["linear-fused"]
    inputs, mesh = case.inputs(), make_mesh(mode, (2, 2), ("d", "idle"))
    check(mode, mesh, case.using, inputs, batch_specs(inputs), P("d"), case.floats, 1 / 2)


@pytest.mark.parametrize("rows", [1, 3, 6, 9])
def test_an_uneven_split_is_still_right(rows):
    mesh, (x, weight) = make_mesh("auto"), draw((rows, 5), (5, 7))

    def loss(x, weight):
        x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("d")))
        return ops.linear(x + 1, weight, implementation="native").sum()

    got = jax.jit(jax.value_and_grad(loss, 1))(*place(mesh, (x, weight), (P(), P())))
    assert_close(got, (((x + 1) @ weight).sum(), (x + 1).T @ np.ones((rows, 7))))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("implementation", ["native", "reference"])
def test_sharded_channels_and_weights_are_gathered(mode, implementation):
    inputs = draw((6, 8), (8, 4))

    def gradient(choice):
        return jax.grad(lambda x, w: (ops.linear(x, w, implementation=choice) ** 2).sum(), (0, 1))

    mesh = make_mesh(mode)
    placed = place(mesh, inputs, (P(None, "d"), P("d")))
    with jax.set_mesh(mesh):
        got = jax.jit(gradient(implementation))(*placed)
    assert_close(got, in_float64(gradient("reference"), *inputs))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@every_op
def test_sharded_weights(case, mode):
    """Each operand without a batch is split along its last even axis, as FSDP might."""

    def spec(x):
        even = [axis for axis, size in enumerate(x.shape) if size % 2 == 0]
        chosen = [0] if x.shape[0] == BATCH else even[-1:]
        return P(*("d" if axis in chosen else None for axis in range(x.ndim)))

    inputs, mesh = case.inputs(), make_mesh(mode, (2,))
    function = case.using(None)
    with jax.set_mesh(mesh):
        both = jax.jit(lambda *xs: (function(*xs), gradient_of(function, case.floats)(*xs)))
        got = both(*place(mesh, inputs, map(spec, inputs)))
    assert_close(got, in_float64(with_gradient(case.using, tuple(case.floats)), *inputs))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("implementation", ["native", "reference"])
@every_op
def test_eager_call_with_unplaced_weights_and_no_mesh_set(case, implementation, mode):
    inputs, mesh = case.inputs(), make_mesh(mode)
    placed = [place(mesh, [x], [P("d")])[0] if x.shape[0] == BATCH else x for x in inputs]
    assert_close(case.using(implementation)(*placed), case.oracle(*inputs))


def test_a_mesh_that_is_part_explicit_and_part_automatic():
    mesh = jax.make_mesh((2, 2), ("e", "d"), (AxisType.Explicit, AxisType.Auto))
    inputs = draw((8, 5), (4, 5, 7))
    check("mixed", mesh, ensemble, inputs, [P("d"), P("e")], P("e", "d"), (0, 1), 1 / 4)


def test_the_reference_with_two_explicit_axes():
    mesh, inputs = make_mesh("explicit", (2, 2), ("e", "d")), draw((8, 5), (4, 5, 7))
    with jax.set_mesh(mesh):
        got = jax.jit(ensemble("reference"))(*place(mesh, inputs, [P("d"), P("e")]))
    assert_close(got, inputs[0] @ inputs[1])


def test_gradients_inside_a_shard_map_over_some_axes():
    mesh, inputs = make_mesh("explicit", (2, 2), ("a", "b")), draw((8, 5), (5,))

    def norm(x, scale):
        return ops.layer_norm(x, scale, scale)

    def gradient(function):
        return jax.grad(lambda *xs: (function(*xs) ** 3).sum(), (0, 1))

    with jax.set_mesh(mesh):
        manual = jax.shard_map(norm, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
        got = jax.jit(gradient(manual))(*place(mesh, inputs, [P(("a", "b")), P()]))
    assert_close(got, in_float64(gradient(norm), *inputs))
