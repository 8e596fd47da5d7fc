"""What only a GPU's kernels do. The tests run where the default device is one, real or emulated."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxops import ops
from jaxops._core import library
from tests.conformance import CASES
from tests.support import TOLERANCE, assert_close, in_float64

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
    with pytest.raises(jax.errors.JaxRuntimeError, match="at most 256 wide"):
        ops.attention(q, q, q, implementation="native").block_until_ready()


def test_linear_gradients_at_default_precision():
    (case,) = (case for case in CASES if str(case) == "linear-fused")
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
