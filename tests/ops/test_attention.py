from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops import ops
from jaxops._core.samples import flags
from jaxops.ops._samples import attention as samples
from tests.support import as_case, assert_close

attention = as_case(samples.attention)
both = pytest.mark.parametrize("implementation", ["native", "reference"])


def column(*values):
    return np.array(values, "f4").reshape(-1, 1, 1)


@both
def test_by_hand(implementation):
    # The scores are log 1 and log 3, so the weights are 1/4 and 3/4; the second query sees nothing.
    mask = np.array([[True], [False]])
    out = ops.attention(
        column(1, 1), np.log(column(1, 3)), column(4, 8), mask=mask, implementation=implementation
    )
    np.testing.assert_allclose(out.ravel(), [7, 0], rtol=1e-6)


@both
@pytest.mark.kernel
def test_large_f16_scores(implementation):
    q = jnp.full((5, 1, 32), 200, "float16")
    v = jnp.arange(5, dtype="float16").reshape(5, 1, 1)
    assert ops.attention(q, q, v, implementation=implementation).ravel().tolist() == [2] * 5
    scaled = ops.attention(q, q, v, scale=jnp.float32(400), implementation=implementation)
    assert (scaled.dtype, scaled.ravel().tolist()) == ("float16", [2] * 5)


@both
@pytest.mark.kernel
def test_what_is_left_out_may_hold_anything(implementation):
    def run(k, v, **options):
        return ops.attention(column(1), k, v, implementation=implementation, **options).item()

    k, keep = column(0, np.nan, 0), np.array([True, False, True])
    assert run(k, column(1, np.nan, 3), key_valid=keep) == 2
    assert run(k, column(1, 9, 3), mask=keep) == 2
    assert run(k, column(1, 9, 3), bias=np.where(keep, 0, -np.inf)) == 2
    assert run(k, column(1, 9, 3), bias=np.full(3, -np.inf)) == 0
    assert np.isnan(run(k, column(1, 9, 3)))


@pytest.mark.gpu
@both
def test_a_finite_bias_never_masks_a_whole_row(implementation):
    def run(*bias):
        q, k, v = column(1), column(0, 0), column(1, 3)
        return ops.attention(q, k, v, bias=np.array(bias), implementation=implementation).item()

    assert run(np.finfo("f4").min) == 2
    assert run(0, np.finfo("f4").max) == 3


def test_matches_jax():
    q, k, v = attention("", (2,), 9, 9, 3, 8, 8).inputs()
    want = jax.nn.dot_product_attention(q, k, v, is_causal=True, scale=0.7)
    assert_close(ops.attention(q, k, v, is_causal=True, scale=0.7), want)
    assert_close(jax.jit(lambda s: ops.attention(q, k, v, is_causal=True, scale=s))(0.7), want)


@pytest.mark.parametrize(
    "options",
    [
        {"query_seq_lengths": np.int32([9, 4]), "key_value_seq_lengths": np.int32([3, 9])},
        {"local_window_size": (3, 1), "is_causal": True},
        {"local_window_size": 2, "return_residual": True},
    ],
    ids=["lengths", "window", "residual"],
)
def test_the_other_arguments_of_jax(options):
    q, k, v = attention("", (2,), 9, 9, 3, 8, 8).inputs()
    bias, mask = np.sin(np.arange(81, dtype="f4")).reshape(1, 1, 9, 9), np.arange(9) != 7

    def run(function):
        def call(q, k, v):
            return function(q, k, v, bias, mask[None, None, None], **options)

        out, pull_back = jax.vjp(call, q, k, v)
        return out, pull_back(out)

    assert_close(*jax.jit(lambda: [run(ops.attention), run(jax.nn.dot_product_attention)])())


def test_the_names_of_jax_and_no_batch():
    q, k, v = attention("", (), 5, 7, 3, 8, 8).inputs()
    given = {"query": q, "key": k, "value": v, "key_value_seq_lengths": np.int32([4])}
    assert_close(
        ops.attention(**given, bias=np.ones((1, 1, 5, 7), "f4")), ops.attention(q, k[:4], v[:4])
    )
    with pytest.raises(TypeError, match="exactly one of `q` and `query`"):
        ops.attention(q, **given)
    with pytest.raises(ValueError, match=r"`query_seq_lengths` must have the batch's shape \(\)"):
        ops.attention(q, k, v, query_seq_lengths=np.int32([1, 2]))


@both
def test_dropout_drops_weights_after_the_softmax(implementation):
    """With values that are one-hot, the result is the weights."""
    q, k, _ = attention("", (2,), 16, 16, 2, 8, 8).inputs()
    v = np.broadcast_to(np.eye(16, dtype="f4")[:, None], (2, 16, 2, 16))
    masks = {"is_causal": True, "key_valid": np.arange(16) != 3, "bias": np.arange(16.0) / 9}
    run = partial(ops.attention, q, k, v, **masks, implementation=implementation)
    key = jax.random.key(0)
    kept = jax.random.bernoulli(key, 0.75, (2, 2, 16, 16)).swapaxes(1, 2)
    assert_close(run(dropout_rate=0.25, dropout_rng=key), kept * run() / 0.75)
    assert_close(run(dropout_rate=0.25, deterministic=True), run(), 0)
    with pytest.raises(ValueError, match="needs a `dropout_rng`"):
        run(dropout_rate=0.25)


def test_scores_are_not_stored():
    q = jax.ShapeDtypeStruct((4096, 4, 96), "f4")
    compiled = jax.jit(ops.attention).lower(q, q, q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024


def test_nor_are_they_for_the_gradient():
    q = jax.ShapeDtypeStruct((4096, 4, 96), "f4")
    gradient = jax.grad(lambda *xs: ops.attention(*xs).sum(), (0, 1, 2))
    compiled = jax.jit(gradient).lower(q, q, q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 4 * q.size


@pytest.mark.kernel
def test_what_is_left_out_has_no_gradient():
    def total(q, k, v, bias):
        keep, rows = np.array([True, False, True]), np.array([[True], [False]])
        return ops.attention(q, k, v, bias=bias, key_valid=keep, mask=rows).sum()

    arrays = column(1, 1), column(0, np.nan, 0), column(1, np.nan, 3), np.zeros((2, 3), "f4")
    with jaxops.default_implementation("native"):
        got = jax.grad(total, (0, 1, 2, 3))(*arrays)
    want = [0, 0], [-0.5, 0, 0.5], [0.5, 0, 0.5], [-0.5, 0, 0.5, 0, 0, 0]
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours.ravel(), theirs, atol=1e-6)


@pytest.mark.gpu
@both
def test_a_window_far_larger_than_the_map_costs_nothing(implementation):
    qkv = np.zeros((2, 2, 3, 1, 1), "f4")
    qkv[:, :, 2] = 1
    out = ops.window_attention(qkv, 2**20, implementation=implementation)
    np.testing.assert_allclose(out, 4 / 2**40, rtol=1e-5)


@pytest.mark.gpu
@given(st.integers(1, 140), st.integers(1, 400), st.integers(1, 40), st.booleans(), st.booleans())
def test_any_shape(q, k, d, is_causal, sparse):
    valid = flags(k, rate=0.5) if sparse else None
    case = attention("any", (), q, k, 1, d, 41 - d, is_causal=is_causal, key_valid=valid)
    assert_close(case.using("native")(*case.inputs()), case.oracle(*case.inputs()))


def test_refusals():
    q = np.ones((3, 2, 4), "f4")
    with pytest.raises(TypeError, match="`mask` must be bool; got float32"):
        ops.attention(q, q, q, mask=np.ones((3, 3), "f4"))
    with pytest.raises(TypeError, match=r"one dtype, but `q` is f32\[3,2,4\], `k` is f16"):
        ops.attention(q, q.astype("f2"), q)
    with pytest.raises(ValueError, match="axis `k` is 3 in `k` but 5 in `bias`"):
        ops.attention(q, q, q, bias=np.ones((3, 5)))
    with pytest.raises(ValueError, match="axis -3 of `qkv` must be 3 but is 2"):
        ops.window_attention(np.ones((4, 4, 2, 1, 8)), 2)
    with pytest.raises(ValueError, match=r"`window` must be even, got \(3, 3\)"):
        ops.window_attention(np.ones((4, 4, 3, 1, 8)), 3, pool_queries=True)


def _memory(**changes):
    """Two tokens in a row, of which the second is turned by a quarter, and then one more."""
    arguments = {
        "q": np.float32([[1, 0, 0, 0]]),
        "source": np.ones((3, 1), "f4"),
        "v": np.eye(3, dtype="f4"),
        "weight": np.float32([[0, -1, 0, 0]]),
        "bias": np.float32([2, 0, 0, 0]),
        "row_angles": np.ones((1, 1), "f4"),
        "column_angles": np.float32([[np.pi], [np.pi / 2]]),
    }
    return arguments | {"maps": 1, "scale": 1.0} | changes


@both
def test_memory_attention_by_hand(implementation):
    weights = np.exp([-2, 1, 2])
    got = ops.memory_attention(**_memory(), implementation=implementation)
    np.testing.assert_allclose(got[0], weights / weights.sum(), rtol=1e-5)


@both
def test_memory_that_is_left_out_may_hold_anything(implementation):
    junk = np.float32([[1], [np.nan], [1]])
    given = _memory(source=junk, v=np.eye(3, dtype="f4") * junk, key_valid=junk[:, 0] == 1)

    def attend(weight):
        return ops.memory_attention(**given | {"weight": weight}, implementation=implementation)

    weights = np.exp([-2, -np.inf, 2])
    np.testing.assert_allclose(attend(given["weight"])[0], weights / weights.sum(), rtol=1e-5)
    assert np.isfinite(jax.grad(lambda weight: attend(weight)[0, 0])(given["weight"])).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"maps": 2}, "2 `maps` of 1 by 2 are 4 tokens, but `source` has 3"),
        ({"row_angles": np.ones((0, 1), "f4")}, "must not be empty"),
        (dict.fromkeys(("row_angles", "column_angles"), np.ones((1, 2))), "each of the 2 angles"),
    ],
)
def test_memory_attention_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        ops.memory_attention(**_memory(**changes))
