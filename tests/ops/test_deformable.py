import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops import ops
from jaxops.ops._samples import deformable as samples
from jaxops.ops._samples.deformable import TWO, pixels
from tests.conformance import NAMED
from tests.support import as_case, assert_close, custom_calls, in_float64, output_of

sampled, fused = as_case(samples.sampled), as_case(samples.fused)
both = pytest.mark.parametrize("implementation", ["native", "reference"])
VALUE = np.array([1, 2, 4, 8, 16, 32, 10, 20], "f4").reshape(-1, 1, 1)  # The levels of TWO.


def with_gradients(value, levels, locations, weights, **options):
    """For one query and head, with a cotangent of 1."""

    def call(value, locations, weights):
        points = locations[None, None], weights[None, None]
        return ops.deformable_attention(value, levels, *points, **options).sum()

    arrays = value, np.array(locations, "f4"), np.array(weights, "f4")
    out, gradients = jax.value_and_grad(call, (0, 1, 2))(*arrays)
    return [out.item(), *(x.ravel().tolist() for x in gradients)]


@both
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("point", "out", "slopes", "sixteenths"),
    [
        ((0.25, 0.375), 3.4375, [8.25, 17.5], [9, 3, 0, 3, 1, 0]),
        ((0, 0), 0.25, [1.5, 1], [4, 0, 0, 0, 0, 0]),
        ((1.125, 0.5), 2.25, [-54, 7], [0, 0, 1, 0, 0, 1]),
        ((0.5, 0.25), 2, [6, 28], [0, 16, 0, 0, 0, 0]),  # A kink takes the right-hand slope.
        ((0.5, -0.25), 0, [0, 4], [0] * 6),  # Exactly one pixel outside is still live.
        *(((x, 0.5), 0, [0, 0], [0] * 6) for x in (1.5, 1e20, 1e30, np.inf, -np.inf, np.nan)),
        ((0.5, np.nan), 0, [0, 0], [0] * 6),
    ],
)
def test_one_point_by_hand(implementation, point, out, slopes, sixteenths):
    got = with_gradients(VALUE[:6], TWO[:1], [[point]], [[1]], implementation=implementation)
    assert got == [out, [n / 16 for n in sixteenths], slopes, [out]]


@both
@pytest.mark.kernel
def test_two_levels_by_hand(implementation):
    def run(locations, weights=(0.5, 0.25, 0.25), **options):
        options |= {"points_per_level": (2, 1), "implementation": implementation}
        return with_gradients(VALUE, TWO, locations, weights, **options)

    points = [(0.25, 0.375), (0, 0), (0.5, 0.5)]
    d_value = [n / 32 for n in (11, 3, 0, 3, 1, 0, 4, 4)]
    assert run(points) == [
        5.53125,
        d_value,
        [4.125, 8.75, 0.375, 0.25, 5, -3.75],
        [3.4375, 0.25, 15],
    ]
    assert run(points, (0, 0, 0))[3] == [3.4375, 0.25, 15]
    d_value = [0.25, 0, 0, 0, 0.5, 0, 0, 0.25]
    assert run(points, sampling="discrete") == [13.25, d_value, [0] * 6, [16, 1, 20]]
    beyond = [(np.inf, -1e30), (np.nan, 0), (-np.inf, 7)]
    assert run(beyond, sampling="discrete")[::3] == [4.5, [4, 0, 10]]


@both
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("reference", "out"), [((0.5, 0.5, 0.5, 0.25), 11.921875), ((0.5, 0.5), 77 / 6)]
)
def test_the_fused_op_by_hand(implementation, reference, out):
    got = ops.fused_deformable_attention(
        np.ones((1, 1), "f4"),
        VALUE,
        np.array([[reference]], "f4"),
        TWO,
        points_per_level=(2, 1),
        offsets=(np.array([[-1, -1, 1, 0, 0.5, 0]], "f4"), None),
        logits=(np.zeros((1, 3), "f4"), None),
        implementation=implementation,
    )
    assert got.item() == pytest.approx(out, rel=1e-6)


@both
@pytest.mark.kernel
def test_what_is_not_sampled_may_hold_anything(implementation):
    value = np.array([np.nan, 5, np.inf], "f4").reshape(3, 1, 1)
    points = [[(7, 7), (np.nan, 0.5)], [(0.25, 1), (9, 9)], [(-3, 0), (0, np.inf)]]
    weights = [[np.inf, np.nan], [1, np.nan], [1, np.nan]]
    got = with_gradients(value, ((1, 1),) * 3, points, weights, implementation=implementation)
    assert got == [1.875, [0, 0.375, 0], [0] * 4 + [2.5, -3.75] + [0] * 6, [0, 0, 1.875, 0, 0, 0]]


ON_EDGES = """
import jax, numpy as np
from jaxops import nn

levels, rng = ((100, 167), (50, 84), (25, 42), (13, 21)), np.random.default_rng(0)
block = nn.DeformableAttention.init(jax.random.key(0), 8, heads=8, levels=4, points=4)
block = jax.tree.map(lambda x: x + 1e-6 * rng.standard_normal(x.shape, "f4"), block)
query, source = rng.standard_normal((2, 1, 22223, 8), "f4")
points = nn.encoder_reference_points(levels)[None]
ours, plain = (
    jax.jit(lambda b, *xs: b(*xs, levels, implementation=choice))(block, query, source, points)
    for choice in ("native", "reference")
)
print(abs(ours - plain).max())
"""


def test_the_compiled_reference_keeps_a_point_in_one_cell():
    """A new block samples on the cells' edges. Only optimised code fuses multiplies with adds."""
    assert float(output_of(ON_EDGES, JAX_DISABLE_MOST_OPTIMIZATIONS="0", XLA_FLAGS="")) < 1e-3


@pytest.mark.kernel
def test_both_modes_take_one_side_of_a_kink():
    value = np.random.default_rng(0).standard_normal((167, 1, 1), "f4")
    centres = np.stack([(np.arange(167) + 0.5) / 167, np.full(167, 0.5)], -1).astype("f4")

    def total(locations):
        points = locations[:, None, None, None], np.ones((167, 1, 1, 1), "f4")
        return ops.deformable_attention(value, ((1, 167),), *points, implementation="native").sum()

    assert_close(jax.jit(jax.grad(total))(centres), jax.jit(jax.jacfwd(total))(centres))


@both
@pytest.mark.parametrize("size", [np.nan, np.inf])
def test_a_box_of_no_finite_size_spoils_no_gradient(implementation, size):
    case = fused("", (), TWO, 3, 4, 2, 4, 2, (3, 1, 4), n=3)
    inputs = case.inputs()
    inputs[2][0, 0, 2] = size
    gradients = jax.jit(case.gradient(implementation))(*inputs)
    assert all(np.isfinite(x).all() for x in gradients)
    assert not gradients[0][0].any()


@both
@pytest.mark.kernel
def test_coordinates_are_never_narrowed(implementation):
    value = jnp.zeros((1000, 1, 1), "bfloat16").at[900].set(1)
    got = with_gradients(
        value, ((1, 1000),), [[(0.9005, 0.5)]], [[1]], implementation=implementation
    )
    assert got[0] == 1


@pytest.mark.kernel
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_colliding_samples_are_summed_in_f32(dtype, deterministic):
    def total(value):
        locations, weights = np.full((4096, 1, 1, 1, 2), 0.5, "f4"), np.ones((4096, 1, 1, 1), "f4")
        options = {"deterministic": deterministic, "implementation": "native"}
        return ops.deformable_attention(value, ((3, 3),), locations, weights, **options).sum(
            dtype="f4"
        )

    assert (
        jax.grad(total)(jnp.ones((9, 1, 1), dtype)).ravel().tolist() == [0] * 4 + [4096] + [0] * 4
    )


@pytest.mark.kernel
def test_atomics_give_the_same_gradients():
    levels = ((4, 8), (2, 4))
    case = sampled("", (2,), levels, 30, 3, 7, 2, deterministic=False)
    # With few binary digits, every sum is exact in any order.
    inputs = [np.round(8 * x) / 8 for x in case.inputs()]
    out, pull_back = jax.vjp(case.using("native"), *inputs)
    cotangent = np.sign(out)
    want = jax.vjp(case.using("reference"), *inputs)[1](cotangent)
    assert_close(pull_back(cotangent), want, 0)


@pytest.mark.gpu
def test_colliding_gradients_have_the_same_bits_every_time():
    case = sampled("", (), TWO, 200, 2, 8, 4)
    gradient, inputs = jax.jit(case.gradient("native")), case.inputs()
    assert len({gradient(*inputs)[0].tobytes() for _ in range(20)}) == 1


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("argument", range(3))
def test_each_gradient_alone(argument):
    case = NAMED["deformable_attention-decoder"]
    want = in_float64(jax.grad(case.loss("reference"), argument), *case.inputs())
    assert_close(jax.jit(jax.grad(case.loss("native"), argument))(*case.inputs()), want)


@pytest.mark.gpu
def test_the_fused_gradient_comes_from_backward_kernels():
    case = NAMED["fused_deformable_attention-encoder"]
    text = jax.jit(case.gradient("native")).lower(*case.inputs()).compile().as_text()
    assert custom_calls(text, "deformable_attention_backward") == 1
    assert " scatter(" not in text


def test_an_encoder_needs_no_temporaries():
    levels = ((100, 167), (50, 84), (25, 42), (13, 21))
    s = pixels(levels)

    def temporaries(function, case):
        arrays = [jax.ShapeDtypeStruct(array.shape, "f4") for array in case.arrays]
        return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes

    case = sampled("", (1,), levels, s, 8, 32, 4)
    assert temporaries(case.using(None), case) < 1024
    assert temporaries(lambda *xs: jax.vjp(case.using(None), *xs)[1](xs[0]), case) < 1024
    case = fused("", (1,), levels, s, 256, 8, 32, 4, (1, s, 4, 2), n=256)
    assert temporaries(case.using(None), case) < 1024


side = st.integers(1, 9)


@pytest.mark.gpu
@given(
    st.lists(st.tuples(side, side, st.integers(0, 7)), min_size=1, max_size=5),
    side,
    st.integers(1, 70),
)
def test_any_pyramid(levels, queries, width):
    shapes, points = tuple(level[:2] for level in levels), tuple(level[2] for level in levels)
    case = sampled("any", (), shapes, queries, 2, width, points)
    assert_close(case.using("native")(*case.inputs()), case.oracle(*case.inputs()))


@pytest.mark.parametrize(
    ("levels", "weights", "options", "error", "message"),
    [
        (TWO, (5, 1, 2, 4), {}, ValueError, "axis `p` is 3 in `locations` but 4 in `weights`"),
        (((2, 4),), None, {}, ValueError, "`level_shapes` has 1 levels, but `locations` has 2"),
        (((2, 3), (1, 3)), None, {}, ValueError, "9 pixels in all, but `value` has 8"),
        (((2, 4), (0, 3)), None, {}, ValueError, "`level_shapes` must be from 1"),
        (((1, 1),) * 17, None, {}, ValueError, "1 to 16 levels, got 17"),
        (8, None, {}, TypeError, "`level_shapes` must be a static sequence"),
        (TWO, None, {"sampling": "nearest"}, ValueError, "`sampling` must be .* got 'nearest'"),
        (TWO, None, {"points_per_level": (1, 1, 1)}, ValueError, "must have 2 values"),
    ],
)
def test_refusals(levels, weights, options, error, message):
    locations, weights = np.ones((5, 1, 2, 3, 2)), np.ones(weights or (5, 1, 2, 3))
    with pytest.raises(error, match=message):
        ops.deformable_attention(VALUE, levels, locations, weights, **options)
