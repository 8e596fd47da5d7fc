import jax
import numpy as np
import pytest

from jaxops import ops
from jaxops._core.op import registered_ops
from jaxops._core.plan import substitute
from tests.conformance import CASES, every_case, every_op
from tests.support import TOLERANCE, assert_close, custom_calls, first_cases, in_float64, pull_back

every_dtype = pytest.mark.parametrize("dtype", TOLERANCE)
halves = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
MULTIPLYING = ("attention", "conv2d", "linear", "mlp", "patch_embed", "window_attention")
MULTIPLYING += ("patch_expand", "patch_merge", "token_embed", "window_block")
MULTIPLYING += ("neighborhood_sample", "neighborhood_upsample")
WITH_BACKWARD = [case for case in CASES if registered_ops()[case.op].has_backward]


def test_every_op_has_a_case():
    functions = set(ops.__all__) - {"WindowWeights", "pack_window_weights"}
    # No tolerance means anything for `to_fp8`, so tests/ops/test_fp8.py checks it exactly.
    assert {case.op for case in CASES} | {"to_fp8"} == set(registered_ops()) == functions


@every_case
def test_reference_equals_the_oracle(case):
    inputs = case.inputs()
    want = case.oracle(*inputs)
    assert_close(in_float64(case.using(None), *inputs), want, 1e-12)
    assert_close(case.using("reference")(*inputs), want)


@pytest.mark.kernel
@every_dtype
@every_case
def test_kernel_equals_the_oracle(case, dtype):
    inputs = case.inputs(dtype)
    got = case.using("native")(*inputs)
    assert got.dtype == dtype
    assert_close(got, case.oracle(*inputs), TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["native", "reference", None])
@halves
@every_op
def test_half_precision_with_f32_weights(case, dtype, implementation):
    inputs = case.mixed_inputs(dtype)
    got = case.using(implementation)(*inputs)
    assert got.dtype == dtype
    assert_close(got, case.oracle(*inputs), TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if case.op in MULTIPLYING], ids=str)
def test_default_matmul_precision(case):
    inputs = case.inputs()
    with jax.default_matmul_precision("default"):
        got = case.using("native")(*inputs)
    assert_close(got, case.oracle(*inputs), TOLERANCE["float16"])  # TF32 has f16's mantissa.


def check_gradients(case, dtype):
    inputs = case.inputs(dtype)
    out = jax.eval_shape(case.using("native"), *inputs)
    cotangent = np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)
    got = jax.jit(pull_back(case, "native"))(cotangent, *inputs)
    assert {x.dtype.name for x in got} == {dtype}
    assert_close(
        got, in_float64(pull_back(case, "reference"), cotangent, *inputs), TOLERANCE[dtype]
    )


@pytest.mark.kernel
@every_dtype
@pytest.mark.parametrize("case", WITH_BACKWARD, ids=str)
def test_backward_kernel(case, dtype):
    check_gradients(case, dtype)


@pytest.mark.parametrize("case", [case for case in CASES if case not in WITH_BACKWARD], ids=str)
def test_gradients_from_the_reference(case):
    check_gradients(case, "float32")


@pytest.mark.gpu
@pytest.mark.parametrize("case", first_cases(WITH_BACKWARD), ids=str)
def test_each_gradient_alone(case):
    """A backward kernel leaves out what is not asked for."""
    inputs, function = case.inputs(), case.using("native")

    def alone(cotangent, *xs):
        return [jax.vjp(substitute(function, xs, [i]), xs[i])[1](cotangent)[0] for i in case.floats]

    arguments = function(*inputs), *inputs
    assert_close(jax.jit(alone)(*arguments), jax.jit(pull_back(case, "native"))(*arguments))


@every_op
def test_is_a_primitive_with_a_custom_call(case):
    def count(implementation):
        compiled = jax.jit(case.using(implementation)).lower(*case.inputs()).compile()
        return custom_calls(compiled.as_text(), case.op)

    assert f"jaxops_{case.op}[" in str(jax.make_jaxpr(case.using(None))(*case.inputs()))
    assert (count("native"), count("reference")) == (1, 0)
    preference = registered_ops()[case.op].prefer_reference.get("cpu")
    assert count(None) == (preference is None or preference.when is not None)
