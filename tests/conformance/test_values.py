import itertools

import jax
import numpy as np
import pytest

from jaxops import ops
from jaxops._core.accuracy import TOLERANCE
from jaxops._core.apply import registered_ops
from jaxops._core.reference import substitute
from jaxops._core.samples import Tag
from tests.conformance import CASES, FIRST, NAMED, WITH_KERNEL, beyond, every_case, every_op, over
from tests.support import assert_close, custom_calls, in_float64, pull_back

pytestmark = pytest.mark.any_jax
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE)
WITH_BACKWARD = [case for case in CASES if case.has_backward]


def test_every_op_has_its_samples():
    records = registered_ops()
    assert set(records) == set(ops.__all__) - {"WindowWeights", "pack_window_weights"}
    # No tolerance means anything for `to_fp8`, so tests/ops/test_fp8.py checks it exactly.
    assert sorted([*(case.op for case in FIRST), "to_fp8"]) == list(records)
    for name, op in records.items():
        assert {sample.op for group in op.samples.values() for sample in group} == {name}
        assert op.samples_for(Tag.VERIFY)


@every_case
def test_reference_equals_the_oracle(case):
    inputs = case.inputs()
    want = case.oracle(*inputs)
    assert_close(in_float64(case.using(None), *inputs), want, 1e-12)
    assert_close(case.using("reference")(*inputs), want)


@pytest.mark.kernel
@every_dtype
@every_case
def test_kernel_equals_the_oracle(case, dtype, run_counted):
    inputs = case.inputs(dtype)
    got = run_counted(dtype, case.using("native"), *inputs)
    assert got.dtype == dtype
    assert_close(got, case.oracle(*inputs), TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["native", "reference", None])
@pytest.mark.parametrize(
    "dtype", [pytest.param("float16", marks=pytest.mark.exhaustive), "bfloat16"]
)
@every_op
def test_half_precision_with_f32_weights(case, dtype, implementation):
    inputs = case.mixed_inputs(dtype)
    got = case.using(implementation)(*inputs)
    assert got.dtype == dtype
    assert_close(got, case.oracle(*inputs), TOLERANCE[dtype])


@pytest.mark.gpu
@over(case for case in CASES if registered_ops()[case.op].multiplies)
def test_default_matmul_precision(case):
    inputs = case.inputs()
    with jax.default_matmul_precision("default"):
        got = case.using("native")(*inputs)
    assert_close(got, case.oracle(*inputs), TOLERANCE["float16"])  # TF32 has f16's mantissa.


def check_gradients(case, dtype, run_counted):
    inputs = case.inputs(dtype)
    out = jax.eval_shape(case.using("native"), *inputs)
    cotangent = np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)
    got = run_counted(dtype, pull_back(case, "native"), cotangent, *inputs)
    assert {x.dtype.name for x in got} == {dtype}
    assert_close(
        got, in_float64(pull_back(case, "reference"), cotangent, *inputs), TOLERANCE[dtype]
    )


def backward_cases():
    """The slow back ends take every sample in f32, and each op's first in the other dtypes too."""
    in_halves = [*FIRST, NAMED["conv2d-by-patches"]]  # A fused convolution's gradient is all f32.
    for case, dtype in itertools.product(WITH_BACKWARD, TOLERANCE):
        marks = [pytest.mark.heavy] if Tag.HEAVY in case.sample.tags else []
        if dtype != "float32" and case not in in_halves:
            marks.append(pytest.mark.exhaustive)
        yield pytest.param(case, dtype, id=f"{case}-{dtype}", marks=marks)


@pytest.mark.kernel
@pytest.mark.parametrize(("case", "dtype"), list(backward_cases()))
def test_backward_kernel(case, dtype, run_counted):
    check_gradients(case, dtype, run_counted)


@over(case for case in CASES if not case.has_backward)
def test_gradients_without_a_backward_kernel(case, run_counted):
    check_gradients(case, "float32", run_counted)


@pytest.mark.gpu
@over([case for case in FIRST if case.has_backward], beyond("linear", "layer_norm"))
def test_each_gradient_alone(case):
    """A backward kernel leaves out what is not asked for."""
    inputs, function = case.inputs(), case.using("native")

    def alone(cotangent, *xs):
        return [jax.vjp(substitute(function, xs, [i]), xs[i])[1](cotangent)[0] for i in case.floats]

    arguments = function(*inputs), *inputs
    assert_close(jax.jit(alone)(*arguments), jax.jit(pull_back(case, "native"))(*arguments))


@over(WITH_KERNEL)
def test_is_a_primitive_with_a_custom_call(case):
    def count(implementation):
        compiled = jax.jit(case.using(implementation)).lower(*case.inputs()).compile()
        return custom_calls(compiled.as_text(), case.op)

    assert f"jaxops_{case.op}[" in str(jax.make_jaxpr(case.using(None))(*case.inputs()))
    assert (count("native"), count("reference")) == (1, 0)
    plain = ("add", "upsample_add", "window_partition", "window_unpartition")
    plain += ("patch_merge", "patch_expand", "token_embed")
    assert count(None) == (case.op not in plain)
