"""One flipped code is a step of 6 to 12%, so FP8 results are scored by their equal codes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ops
from jaxops._core import library
from jaxops._core.device import Device
from jaxops._core.samples import normal
from jaxops.ops._samples import window as samples
from jaxops.ops._samples.window import OFFSETS, dense
from jaxops.ops._window import reference
from tests.ops import window_oracles as oracles
from tests.support import as_case, assert_close, both, custom_calls, widen

block, stage = as_case(samples.block), as_case(samples.stage)
FP8 = jnp.float8_e4m3fn
EVERY_F16 = np.arange(2**16, dtype="u2").view("f2").reshape(256, 256)


def wide(x):
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype("f8")


@both
@pytest.mark.parametrize("dtype", ["float16", "float32", "bfloat16", "float8_e4m3fn"])
def test_to_fp8_is_exact(implementation, dtype, run_counted):
    with np.errstate(invalid="ignore"):
        x = EVERY_F16.astype(dtype) if dtype == "float32" else EVERY_F16.view(jnp.dtype(dtype))
        want = oracles.q8(wide(x))
    got = run_counted(dtype, partial(ops.to_fp8, implementation=implementation), x)
    assert got.dtype == FP8
    np.testing.assert_array_equal(wide(got), want)


@both
def test_to_fp8_by_hand(implementation):
    # The last is rounded down to a tie by f16, and then to the even code.
    x = np.array([2**-10, 0.003, 0.3, 1.0625, 1.1875, 6.28125, 500, -1000, 1.0626], "f4")
    codes = np.asarray(ops.to_fp8(x, implementation=implementation)).view("u1")
    assert codes.tolist() == [0x00, 0x02, 0x2A, 0x38, 0x3A, 0x4D, 0x7E, 0xFE, 0x38]
    assert ops.to_fp8(np.zeros((3, 0), "f4"), implementation=implementation).shape == (3, 0)


def test_to_fp8_under_transforms():
    x = np.array([[0.3, -500, 2], [447, 0, 1e4]], "f4")
    compiled = jax.jit(jax.vmap(ops.to_fp8, 1)).lower(x).compile()
    assert custom_calls(compiled.as_text(), "to_fp8") == 1
    np.testing.assert_array_equal(wide(compiled(x)), oracles.q8(x.T))
    slopes = jax.grad(lambda x: ops.to_fp8(x).astype("f4").sum())(x)
    assert slopes.tolist() == [[1, 0, 1], [1, 1, 0]]
    mesh = jax.make_mesh((2,), ("d",))
    sharding = jax.NamedSharding(mesh, jax.P("d"))
    assert ops.to_fp8(jax.device_put(x, sharding)).sharding.is_equivalent_to(sharding, 2)
    with pytest.raises(TypeError, match=r"to_fp8: `x` must be .* got int32"):
        ops.to_fp8(x.astype("i4"))


@both
def test_the_exponential_is_exact(implementation, run_counted):
    if implementation == "native":
        if "fp8_exponential" not in Device.default().library.kernels:
            pytest.skip("only a build with JAXOPS_TEST_KERNELS has this kernel")
        call = jax.ffi.ffi_call("jaxops_fp8_exponential", jax.ShapeDtypeStruct((256, 256), "f2"))
        numbers = {"batch_rank": np.int64(1), "allow_tf32": np.int64(0)}
        names = {"operands": "x", "results": "out", "version": library.VERSION}
        got = run_counted("float16", partial(call, **names, **numbers), EVERY_F16)
    else:
        got = jax.jit(lambda x: reference.fp8_exponential(x.astype("f4")))(EVERY_F16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(got), oracles.exponential_b(wide(EVERY_F16)))


def form(label, x, heads, d=32, **more):
    return block(label, "fp8", x, 4, heads, d, 2, **more)


LAYERS = [
    form("encoder", (12, 20, 32), 2, embed=(32, 32), merge=64, offset=(1, 1), hidden=128),
    form("plain", (3, 9, 10, 128), 4, offset=OFFSETS),
    form("decoder", (12, 12, 96), 4, low=128, offset=(1, 0)),
    form("ragged", (2, 10, 14, 21), 3, d=7, low=5, branch_scales=normal(2, 2)),
    stage("patch_merge", "merge", (12, 20, 32), (128, 64), fp8=True),
    stage("patch_expand", "expand", (6, 9, 64), (64, 128), skip=normal(12, 18, 32), fp8=True),
    stage("token_embed", "embed", (9, 20, 32), (32, 32), second=dense(32, 40), fp8=True),
]


def inputs_of(case, dtype):
    """The maps are in `dtype`, and hold FP8 values."""
    maps = 1 + any(name in case.arguments(case.arrays) for name in ("coarse", "skip"))
    inputs = case.inputs()
    return [oracles.q8(x).astype(dtype) for x in inputs[:maps]] + inputs[maps:]


@both
@pytest.mark.any_jax
@pytest.mark.parametrize("dtype", [FP8, "float32"])
@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_a_layer_has_the_codes_of_the_oracle(case, dtype, implementation, run_counted):
    def layer(*arrays):
        """An encoder's two maps stay apart."""
        call = partial(samples.layer, ops) if case.op == "window_block" else getattr(ops, case.op)
        return call(**case.arguments(arrays), implementation=implementation)

    inputs = inputs_of(case, dtype)
    got = run_counted(jnp.dtype(dtype).name, layer, *inputs)
    want = getattr(oracles, case.op)(**case.arguments(widen(inputs)))
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        keeps_f16 = case.op in ("patch_expand", "token_embed") and dtype == FP8
        assert ours.dtype == ("float16" if keeps_f16 else dtype)
        equal, is_border = wide(ours) == theirs, np.ones(theirs.shape, bool)
        is_border[..., 2:-2, 2:-2, :] = False
        assert equal.mean() >= 0.99
        assert equal[is_border].mean() >= 0.99


@both
def test_the_last_layer_can_keep_f16(implementation):
    case = form("head", (8, 8, 32), 2, round_output=False)
    inputs = inputs_of(case, FP8)
    got = case.using(implementation)(*inputs)
    assert got.dtype == "float16"
    assert_close(got, case.oracle(*inputs), 2e-3)


@both
def test_a_merge_is_stored_as_at_most_6_and_a_half(implementation):
    x, weight = np.ones((2, 2, 1), FP8), np.full((4, 2), [9, -9], "f4")
    assert wide(ops.patch_merge(x, weight, implementation=implementation)).ravel().tolist() == [
        6.5,
        -6.5,
    ]


def test_gradients_pass_straight_through_the_roundings():
    case = stage("token_embed", "embed", (5, 4, 6), (6, 7), fp8=True)
    x, weight, _ = inputs = case.inputs()
    got = jax.grad(lambda *xs: case.using("native")(*xs).sum(), (0, 1, 2))(*inputs)
    live = (case.oracle(*inputs) > 0).reshape(-1, 7) * 1.0
    x, weight = map(oracles.q8, widen([x, weight]))
    want = (live @ weight.T).reshape(x.shape), x.reshape(-1, 6).T @ live, live.sum(0)
    assert_close(got, want)


@both
@pytest.mark.parametrize("case", LAYERS[3:], ids=str)
def test_no_derivative_is_rounded_to_fp8(case, implementation):
    inputs = inputs_of(case, FP8)
    with pytest.raises(TypeError, match=r"rounded to FP8\. Keep them in float32"):
        jax.grad(lambda *xs: case.using(implementation)(*xs).astype("f4").sum())(*inputs)
    with pytest.raises(TypeError, match="rounded to FP8"):
        jax.jvp(case.using(implementation), inputs, inputs)


@pytest.mark.kernel
@pytest.mark.parametrize("gain", [1, 8])  # The second takes scores and maps past their clamps.
def test_the_backward_kernel_passes_through_them_too(gain):
    case = form("whole-windows", (2, 8, 12, 32), 2, branch_scales=normal(2, 2, mean=1))
    x, *weights = case.inputs()
    inputs = oracles.q8(gain * x).astype("f4"), *(gain**0.5 * w for w in weights)
    cotangent = case.inputs(seed=1)[0]

    def pull_back(implementation):
        function = jax.jit(lambda *xs: jax.vjp(case.using(implementation), *xs)[1](cotangent))
        return function.lower(*inputs).compile()

    ours = pull_back("native")
    assert custom_calls(ours.as_text(), "window_block_backward") == case.has_backward
    # A flipped code changes its token's terms.
    assert_close(ours(*inputs), pull_back("reference")(*inputs), 2e-2)
