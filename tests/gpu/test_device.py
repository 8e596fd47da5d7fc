"""What only a GPU's kernels do. The tests run where the default device is one, real or emulated."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxops import ops
from jaxops._core import library
from jaxops._core.accuracy import TOLERANCE
from jaxops._core.apply import samples_for
from jaxops._core.samples import Tag
from jaxops.cli import _verify
from jaxops.nn import WindowBlock
from tests.conformance import NAMED
from tests.support import assert_close, in_float64

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def gpu():
    native = library.LIBRARIES[library.platform_of(jax.devices()[0])]
    if native.kind != "gpu":
        pytest.skip("the default device is a CPU")
    return native


@pytest.mark.kernel
def test_the_self_test_passes(gpu):
    assert gpu.module.check_device(0) == ""
    assert gpu.module.check_device(999) != ""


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
    """The kernels in the lowered program."""
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    text = jax.jit(partial(function, **options)).lower(*arrays).as_text()
    return set(re.findall(r"custom_call @jaxops_(\w+)", text))


def mlp_shapes(width):
    return (9, width), (width, 8), (8,), (8, width), (width,)


@pytest.mark.parametrize(
    ("op", "shapes", "options", "is_kernel"),
    [
        ("mlp", mlp_shapes(192), {}, True),
        ("mlp", mlp_shapes(193), {}, False),
        ("linear", [(9, 8), (8, 8)], {"int8": True}, False),
        ("attention", [(99, 1, 256)] * 3, {}, True),
        ("attention", [(99, 1, 257)] * 3, {}, False),
        ("window_attention", [(8, 8, 3, 1, 256)], {"window": 4}, True),
        ("window_attention", [(8, 8, 3, 1, 257)], {"window": 4}, False),
    ],
)
def test_the_default_follows_the_kernels_own_answer(op, shapes, options, is_kernel):
    assert takes(getattr(ops, op), *shapes, **options) == ({op} if is_kernel else set())


@pytest.mark.parametrize(
    ("channels", "dtype", "options", "is_fused"),
    [
        (128, "float32", {}, True),
        (160, "float32", {}, False),
        (256, "bfloat16", {}, True),
        (288, "bfloat16", {}, False),
        (32, "bfloat16", {"window": 9}, False),
        (32, "bfloat16", {"kind": "hiera", "pool_to": 64}, False),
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
