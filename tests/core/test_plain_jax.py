"""Where plain JAX is chosen, it costs what a user's own code would."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxops import ops
from jaxops._core import library
from jaxops._core.accuracy import TOLERANCE
from jaxops._core.apply import registered_ops
from tests.conformance import FIRST, over, programs
from tests.support import assert_close, in_float64, pull_back

MULTIPLYING = [case for case in FIRST if registered_ops()[case.op].multiplies]


@pytest.fixture(autouse=True)
def _on_a_device_without_kernels(monkeypatch):
    monkeypatch.delitem(library.LIBRARIES, "cpu")
    jax.clear_caches()
    yield
    jax.clear_caches()


def factor_dtypes(lowered):
    """Those of each product's two operands."""
    products = re.findall(
        r"stablehlo\.(?:dot_general|convolution)\b.*: \((.*)\) ->", lowered.as_text()
    )
    return [re.findall(r"(b?f\d+)>", operands) for operands in products]


def both_passes(function):
    def run(*arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, pull_back(out)

    return jax.jit(run)


@over(MULTIPLYING)
def test_products_take_the_activations_dtype_both_ways(case):
    lowered = both_passes(case.using(None)).lower(*case.mixed_inputs("bfloat16"))
    assert {dtype for pair in factor_dtypes(lowered) for dtype in pair} == {"bf16"}
    assert not programs.narrow_sums(lowered)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@over(MULTIPLYING)
def test_results_and_gradients_are_still_right(case, dtype):
    inputs = case.inputs(dtype)
    got = case.using(None)(*inputs)
    assert_close(got, case.oracle(*inputs), TOLERANCE[dtype])
    want = in_float64(pull_back(case, "reference"), got, *inputs)
    assert_close(jax.jit(pull_back(case, None))(got, *inputs), want, TOLERANCE[dtype])


def in_a_scan(function):
    """Its two passes are then two loops, so XLA could not merge what they both compute."""
    return lambda x, *rest: lax.scan(lambda x, _: (function(x, *rest), None), x, length=2)[0]


@pytest.mark.parametrize("transform", [lambda function: function, in_a_scan], ids=["alone", "scan"])
@pytest.mark.parametrize(
    ("function", "shapes", "forward"),
    [
        (lambda x, w: ops.linear(x, w, activation="gelu"), [(9, 8), (8, 8)], 1),
        (lambda x, up, down: ops.mlp(x, up, None, down, None), [(9, 8), (8, 16), (16, 8)], 2),
        (ops.attention, [(9, 2, 8)] * 3, 2),
        (lambda x, k: ops.conv2d(x, k, padding=1, activation="silu"), [(5, 5, 4), (3, 3, 4, 4)], 1),
    ],
    ids=["linear", "mlp", "attention", "conv2d"],
)
def test_no_product_is_computed_twice(function, shapes, forward, transform):
    """Each has two in the backward pass."""
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    assert len(factor_dtypes(both_passes(transform(function)).lower(*arrays))) == 3 * forward


def test_large_f16_scores_do_not_overflow():
    q, v = jnp.full((5, 1, 32), 200, "float16"), jnp.arange(5, dtype="float16").reshape(5, 1, 1)
    assert ops.attention(q, q, v).ravel().tolist() == [2] * 5


@pytest.mark.parametrize(("op", "shape"), [(ops.linear, (4, 4)), (ops.conv2d, (1, 1, 4, 4))])
def test_the_gradient_of_an_f32_weight_may_pass_the_range_of_f16(op, shape):
    x = jnp.full((32, 32, 4), 100, "float16")
    gradient = jax.grad(lambda weight: op(x, weight).astype("f4").sum())(jnp.ones(shape))
    assert gradient.ravel().tolist() == [102400] * 16
