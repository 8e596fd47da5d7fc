"""What only a GPU's kernels do. The tests run where the default device is one, real or emulated."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxops import default_implementation, ops
from jaxops._core import library
from jaxops._core.accuracy import TOLERANCE
from jaxops._core.apply import samples_for
from jaxops._core.samples import Tag
from jaxops.cli import _verify
from jaxops.nn import WindowBlock
from jaxops.ops._samples.deformable import fused
from tests.conformance import NAMED
from tests.support import Case, assert_close, in_float64

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def gpu():
    native = library.LIBRARIES[library.platform_of(jax.devices()[0])]
    if native.kind != "gpu":
        pytest.skip("the default device is a CPU")
    return native


@pytest.mark.kernel
def test_the_self_test_passes(gpu):
    assert library._self_test(jax.devices()[0]) == ""


def test_highest_precision_keeps_every_bit():
    x, eye = np.full((16, 16), 1 + 2**-20, "f4"), np.eye(16, dtype="f4")
    np.testing.assert_array_equal(ops.linear(x, eye, implementation="native"), x)


def test_heads_past_the_limit():
    q = np.random.default_rng(0).standard_normal((3, 1, 257), "f4")
    assert_close(ops.attention(q, q, q), in_float64(ops.attention, q, q, q))
    with pytest.raises(NotImplementedError, match="at most 256 wide"):
        ops.attention(q, q, q, implementation="native")


def test_linear_gradients_at_default_precision():
    case = NAMED["linear-fused"]
    with jax.default_matmul_precision("default"):
        got = jax.jit(case.gradient("native"))(*case.inputs())
    assert_close(got, in_float64(case.gradient("reference"), *case.inputs()), TOLERANCE["float16"])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_workspace_is_split_with_the_batch(axis_type):
    if 8 % jax.device_count():
        pytest.skip("the batch does not divide among the devices")
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (axis_type,))
    rng = np.random.default_rng(0)
    x, weight, scale = (rng.standard_normal(s, "f4") for s in [(8, 300, 8), (8, 16), (8,)])

    def loss(*arrays, implementation="native"):
        x, weight, scale = arrays
        options = {"norm": (scale, scale), "activation": "gelu", "implementation": implementation}
        return (ops.linear(x, weight, **options) ** 2).sum()

    want = in_float64(
        jax.grad(lambda *xs: loss(*xs, implementation=None), (0, 1, 2)), x, weight, scale
    )
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
        compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, weight, scale).compile()
        assert_close(compiled(x, weight, scale), want)
    assert "all-gather" not in compiled.as_text()


def test_a_workspace_alone_is_no_work():
    q = np.ones((0, 1, 8), "f4")
    results = [jax.ShapeDtypeStruct(shape, "f4") for shape in (q.shape, (4,))]
    numbers = dict.fromkeys(("batch_rank", "is_causal", "allow_tf32"), np.int64(0))
    names = {"operands": "q,k,v", "results": "out,workspace", "version": library.VERSION}
    out, _ = jax.ffi.ffi_call("jaxops_attention", results)(
        q, q, q, scale=np.float32(1), **names, **numbers
    )
    assert out.block_until_ready().shape == q.shape


def test_the_kernels_take_every_sample_of_verify_but_that_in_int8():
    refused = []
    for sample in samples_for(Tag.VERIFY):
        try:
            _verify.program(sample, "native", "highest").lower(*_verify.arrays_for(sample, "f4"))
        except NotImplementedError:
            refused.append(str(sample))
    assert refused == ["linear-int8"]


def takes(function, *shapes, dtype="float32", **options):
    """The kernels in the lowered program, where they are asked for."""
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    with default_implementation("native"):
        text = jax.jit(partial(function, **options)).lower(*arrays).as_text()
    return set(re.findall(r"custom_call @jaxops_(\w+)", text))


def test_the_default_follows_the_kernels_own_answer():
    def default(*shapes):
        arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
        return "@jaxops_attention(" in jax.jit(ops.attention).lower(*arrays).as_text()

    assert [default(*[(2**15, 1, width)] * 3) for width in (256, 257)] == [True, False]


@pytest.mark.parametrize(
    ("channels", "dtype", "options", "is_fused"),
    [
        (128, "float32", {}, True),
        (160, "float32", {}, False),
        (256, "bfloat16", {}, True),
        (288, "bfloat16", {}, False),
        (32, "bfloat16", {"window": 9}, False),
    ],
)
def test_a_window_block_past_the_limits_is_smaller_ops(channels, dtype, options, is_fused):
    def run(x):
        return WindowBlock.init(jax.random.key(0), channels, **{"heads": 2, "window": 8} | options)(
            x
        )

    kernels = takes(run, (10, 10, channels), dtype=dtype)
    assert ("window_block" in kernels, "attention" in kernels) == (is_fused, not is_fused)


def test_a_kernel_sizes_its_own_workspace():
    """A bare layer's gradient needs only partial sums, and none when its rows are few."""

    def workspace(rows):
        gradient = jax.grad(lambda w, x: ops.linear(x, w, implementation="native").sum())
        types = [jax.ShapeDtypeStruct(shape, "f4") for shape in ((32, 32), (rows, 32))]
        (line,) = (
            x for x in jax.jit(gradient).lower(*types).as_text().splitlines() if "_backward(" in x
        )
        floats = re.findall(rf"tensor<{rows}x(\d+)xf32>", line.rpartition("->")[2])
        return rows * int(floats[0]) if floats else 0

    assert [workspace(rows) for rows in (511, 512, 4096)] == [0, 2 * 32 * 32, 16 * 32 * 32]


def default_precision(function):
    def run(*arrays):
        with jax.default_matmul_precision("default"):
            return function(*arrays)

    return jax.jit(run)


@pytest.mark.parametrize(
    "name",
    [
        "attention-unmasked-steps",
        "attention-heads-of-256",
        "mlp-hiera",
        "neighborhood_sample-uneven",
        "fused_deformable_attention-boxes",
        "window_block-l2-decoder",
    ],
)
def test_tf32_factors_are_rounded(name):
    """The emulator refuses one that is not, where a chip would cut its last bits off."""
    case = NAMED[name]
    got = default_precision(case.using("native"))(*case.inputs())
    assert_close(got, case.oracle(*case.inputs()), TOLERANCE["float16"])
    if case.has_backward:
        got = default_precision(case.gradient("native"))(*case.inputs())
        want = in_float64(case.gradient("reference"), *case.inputs())
        assert_close(got, want, 2 * TOLERANCE["float16"])


@pytest.mark.parametrize("is_causal", [False, True])
def test_invalid_keys_may_hold_nan_in_every_split_and_step(is_causal):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((n, 1, 32), "f4").astype("f2") for n in (130, 800, 800))
    valid = (rng.random(800) < 0.8) & (abs(np.arange(800) - 450) > 200)  # A whole split is invalid.

    def run(implementation, q, k, v):
        options = {"key_valid": valid, "is_causal": is_causal, "implementation": implementation}
        out, pull_back = jax.vjp(partial(ops.attention, **options), q, k, v)
        return out, *pull_back(out)

    poisoned = (np.where(valid[:, None, None], x, np.float16("nan")) for x in (k, v))
    got = jax.jit(partial(run, "native"))(q, *poisoned)
    assert_close(got, in_float64(partial(run, None), q, k, v), TOLERANCE["float16"])


def test_a_gradient_samples_where_the_plain_call_does():
    """The kernel rounds f32 weights to the activations' dtype, and so must the smaller ops."""
    sample = fused("far", (), ((9, 9),), 40, 64, 2, 8, 2, (40, 1, 2), sampling="discrete")
    arrays = Case(sample).mixed_inputs("bfloat16")
    arrays = [8 * x if x.shape == (64, 8) else x for x in arrays]  # So rounding moves some points.
    function = partial(sample.run, ops)
    plain, (out, _) = jax.jit(function)(*arrays), jax.jit(partial(jax.vjp, function))(*arrays)
    assert_close(out, plain, 4e-3)
