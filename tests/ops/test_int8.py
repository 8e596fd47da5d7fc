"""Products in 8 bits. f32 rounding may flip a code, so only values on the grid are exact."""

import os
from functools import partial

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn, ops
from jaxops._core.samples import Tag
from jaxops.ops._samples import dense
from tests.conformance import CASES, over
from tests.ops import oracles
from tests.support import assert_close, custom_calls, relative_error, widen

pytestmark = pytest.mark.any_jax
on_a_cpu = pytest.mark.skipif(
    "JAXOPS_EMULATED" in os.environ or jax.default_backend() != "cpu", reason="a CPU kernel"
)
both = pytest.mark.parametrize(
    "implementation", [pytest.param("native", marks=[pytest.mark.kernel, on_a_cpu]), "reference"]
)


def rounded(x, weight):
    if not (x.size and weight.size):
        return x, weight
    low, step = x.min(-1, keepdims=True), np.ptp(x, -1, keepdims=True) / 255
    scale = abs(weight).max(0) / 127
    return low + step * np.rint((x - low) / np.where(step, step, 1)), scale * np.rint(
        weight / scale
    )


def linear(x, weight, norm=None, eps=1e-6, **rest):
    x = x if norm is None else oracles.layer_norm(x, *norm, eps)
    return oracles.linear(*rounded(x, weight), **rest)


def mlp(x, weight1, bias1, weight2, bias2, activation="gelu", residual=None, **norm):
    hidden = linear(x, weight1, bias=bias1, activation=activation, **norm)
    return linear(hidden, weight2, bias=bias2, residual=residual)


@both
@over(
    [case for case in CASES if case.op in ("linear", "mlp")],
    lambda case: pytest.mark.heavy if Tag.HEAVY in case.sample.tags else (),
)
def test_equals_the_oracle(case, implementation, run_counted):
    inputs = case.inputs()
    function = partial(case.sample.run, ops, int8=True, implementation=implementation)
    got = run_counted("int8", function, *inputs)
    want = {"linear": linear, "mlp": mlp}[case.op](**case.arguments(widen(inputs)))
    assert_close(got, want, 1e-3)  # Not rounding at all would be some 1e-2 away.


@on_a_cpu
@pytest.mark.kernel
@pytest.mark.parametrize("inputs", [2, 7, 66, 2**17])
def test_the_kernel_sums_codes_exactly(inputs):
    rng = np.random.default_rng(0)
    x, weight = rng.integers(0, 256, (13, inputs)), rng.integers(-127, 128, (inputs, 21))
    x[0], weight[:, 0], weight[:, 1] = 255, 127, -127  # These would saturate 16-bit sums.
    x[:, :2], weight[0, 2:] = (0, 255), 127
    got = ops.linear(x.astype("f4"), weight.astype("f4"), int8=True, implementation="native")
    if inputs < 100:
        np.testing.assert_array_equal(got, x @ weight)
    np.testing.assert_allclose(got[0, :2], (x @ weight)[0, :2], rtol=1e-6)


@both
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_by_hand(dtype, implementation):
    # The row's step is 2, so 100.5 becomes 100. The column's is 1/2, so 1.25 becomes the even 1.
    x = np.array([[0, 100.5, 510], [7, 7, 7], [0, 0, 0]], dtype)
    weight = np.array([[63.5, 0], [1.25, 0], [0.5, 0]], dtype)
    got = ops.linear(x, weight, int8=True, implementation=implementation)
    assert (got.dtype, got.tolist()) == (dtype, [[355, 0], [455, 0], [0, 0]])


@both
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_row_or_column(bad, implementation):
    x, weight = dense.linear("", (3,), 19, 4).inputs()
    x[1, 17], weight[2, 3] = bad, -bad
    got = np.isnan(ops.linear(x, weight, int8=True, implementation=implementation))
    np.testing.assert_array_equal(got, (np.arange(3) == 1)[:, None] | (np.arange(4) == 3))


def mixed_in_8_bits(scores, v):
    """softmax(scores) @ v, with the weights and the values rounded in runs of 192 keys."""
    weights, out = np.exp(scores - scores.max(1, keepdims=True)), 0
    for start in range(0, len(v), 192):
        w, values = weights[:, start : start + 192], v[start : start + 192]
        step, mean = w.max(1, keepdims=True) / 255, values.mean(0)
        out += step * np.rint(w / step) @ rounded(w, values - mean)[1] + w.sum(1)[:, None] * mean
    return out / weights.sum(1, keepdims=True)


@both
@pytest.mark.parametrize(("size", "d"), [((23, 25), 24), ((2, 3), 7)])
def test_window_attention(size, d, implementation, run_counted):
    qkv = np.random.default_rng(0).standard_normal((*size, 3, 2, d), "f4")
    function = partial(ops.window_attention, window=size, int8=True, implementation=implementation)
    got = run_counted("int8", function, qkv)
    q, k, v = np.moveaxis(qkv.astype("f8"), 2, 0)
    k, q = rounded(k, q.reshape(-1, d).T)
    q = q.T.reshape(v.shape)
    want = oracles.window_attention(np.stack([q, k, v], 2), size)
    if implementation == "native":
        heads = zip(*(x.reshape(-1, 2, d).swapaxes(0, 1) for x in (q, k, v)), strict=True)
        want = np.stack([mixed_in_8_bits(q @ k.T / d**0.5, v) for q, k, v in heads], 1)
    assert_close(got, want.reshape(got.shape), 5e-4)
    assert 1e-3 < relative_error(got, oracles.window_attention(qkv, size)) < 2e-2


@on_a_cpu
@pytest.mark.kernel
@over(case for case in CASES if case.op == "memory_attention")
def test_memory_attention_is_near_the_exact_result(case, run_counted):
    inputs = case.inputs()
    given = case.arguments(inputs)
    gains = 10.0 ** (
        np.arange(len(given["weight"])) % 3
    )  # The small channels must keep their bits.
    given["source"] *= gains
    given["weight"] /= gains[:, None]
    function = partial(case.sample.run, ops, int8=True, implementation="native")
    got, want = run_counted("int8", function, *inputs), case.oracle(*inputs)
    assert_close(got, want, 2e-2)
    assert not want.any() or relative_error(got, want) > 1e-4


@both
def test_packed_weights_give_the_same(implementation):
    block = nn.with_int8(nn.Mlp.init(jax.random.key(0), 19, [70, 21]))
    x = np.random.default_rng(0).standard_normal((13, 19), "f4")
    packed = nn.pack_int8(block)
    assert packed.layers[0].weight.codes.dtype == "int8"
    run = jax.jit(lambda block: block(x, implementation=implementation))
    assert_close(run(packed), run(block))


def test_packed_blocks(tmp_path):
    key, x = jax.random.key(0), np.random.default_rng(0).standard_normal((5, 6, 8), "f4")
    window = nn.WindowBlock.init(key, 8, heads=2, window=4, shift=2)
    gained = nn.TransformerBlock.init(key, 8, heads=2, layer_scale=-0.5)
    blocks = nn.with_int8([window, gained])
    packed, run = nn.pack_int8(blocks), jax.jit(lambda blocks: [block(x) for block in blocks])
    assert_close(run(packed), run(blocks), 1e-3)  # A code may flip.
    assert packed[0](x[:0]).shape == (0, 6, 8)
    assert_close(nn.with_int8(packed[1], False).mlp, nn.with_int8(gained, False).mlp, 1e-2)
    with pytest.raises(TypeError, match="not packed"):
        jaxops.save(tmp_path / "packed", packed)
    with pytest.raises(ValueError, match="needs `int8=True`"):
        ops.linear(x, *packed[0].up)


def test_mapped_weights_are_one_call():
    x, weights = np.split(np.random.default_rng(0).standard_normal((4, 9, 9), "f4"), [1])
    ensemble = jax.jit(jax.vmap(lambda weight: ops.linear(x[0], weight, int8=True)))
    assert custom_calls(ensemble.lower(weights).compile().as_text(), "linear") == 1
    assert_close(ensemble(weights), np.stack([linear(x[0], weight) for weight in weights]))


def test_derivatives_pass_straight_through_the_roundings():
    x, weight = inputs = dense.linear("", (6,), 5, 7).inputs()
    a, b = rounded(*widen(inputs))
    out, pull_back = jax.vjp(lambda *xs: ops.linear(*xs, int8=True), *inputs)
    assert_close(pull_back(out), (a @ b @ b.T, a.T @ a @ b))
    moved = jax.jvp(lambda x: ops.linear(x, weight, int8=True), [x], [x])[1]
    assert_close(moved, x @ b)
    assert 1e-3 < relative_error(out, x @ weight) < 2e-2


def test_refusals():
    with pytest.raises(TypeError, match="`int8` must be"):
        ops.linear(np.ones(2), np.ones((2, 2)), int8="yes")
    with pytest.raises(ValueError, match="at most 131072 terms; got 131073"):
        ops.linear(np.ones(2**17 + 1), np.ones((2**17 + 1, 1)), int8=True)
