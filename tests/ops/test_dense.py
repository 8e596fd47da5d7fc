from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops import ops
from jaxops.ops._samples import dense as samples
from tests.conformance import NAMED
from tests.ops import oracles
from tests.support import as_case, assert_close, custom_calls, in_float64

linear = as_case(samples.linear)
native = partial(ops.linear, implementation="native")


def test_linear_by_hand():
    x, weight = np.array([1.0, 3.0]), np.array([[1.0, -2.0], [3.0, -4.0]])
    # The norm gives (-1, 1), its scale and bias (-2, 2), and the product (4, -4).
    norm = np.array([2.0, 1.0]), np.array([0.0, 1.0])
    y = native(x, weight, np.ones(2), norm=norm, eps=0, activation="relu", residual=x)
    assert y.tolist() == [6, 3]


@pytest.mark.kernel
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_activation_is_accurate_everywhere(activation):
    x = np.concatenate([np.linspace(-20, 20, 40001), [-1e30, 1e30, 1e-20]]).astype("f4")[:, None]
    one = np.ones((1, 1), "f4")
    want = oracles.linear(x.astype("f8"), one, activation=activation)
    np.testing.assert_allclose(native(x, one, activation=activation), want, rtol=1e-6, atol=3e-7)


@pytest.mark.kernel
def test_the_slope_of_tanh_gelu_is_accurate_everywhere():
    x = np.concatenate([np.linspace(-20, 20, 401), [-1e30, 1e30]]).astype("f4")[:, None]
    got = jax.grad(lambda x: native(x, np.ones((1, 1), "f4"), activation="gelu_tanh").sum())(x)
    want = in_float64(jax.grad(lambda x: jax.nn.gelu(x).sum()), x[:-2])
    np.testing.assert_allclose(got, [*want, [0], [1]], atol=1e-6)


@pytest.mark.kernel
@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "relu", "silu"])
def test_nan_spoils_only_its_row(activation):
    x = np.array([[1, 2], [np.nan, 1], [3, 4]], "f4")
    y = native(x, np.ones((2, 3), "f4"), activation=activation)
    assert np.isnan(y).sum(1).tolist() == [0, 3, 0]


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_summed_in_f32(dtype):
    x, weight = jnp.ones((4096, 1), dtype), jnp.ones((1, 1), dtype)
    assert native(x.T, x).item() == 4096
    assert jax.grad(lambda w: native(x, w).astype("f4").sum())(weight).item() == 4096


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("argument", range(6))
def test_each_gradient_alone_uses_the_backward_kernel(argument):
    case = NAMED["linear-fused"]
    gradient = jax.jit(jax.grad(case.loss("native"), argument))
    want = in_float64(jax.grad(case.loss("reference"), argument), *case.inputs())
    assert_close(gradient(*case.inputs()), want)
    text = gradient.lower(*case.inputs()).compile().as_text()
    assert custom_calls(text, "linear_backward") == 1
    assert " dot(" not in text


def test_per_example_gradients_are_one_call():
    x, weight = NAMED["linear-bare"].inputs()
    each = jax.jit(jax.vmap(jax.grad(lambda w, row: native(row, w).sum()), (None, 0)))
    assert_close(each(weight, x), np.broadcast_to(x[:, :, None], (65, 32, 48)))
    assert custom_calls(each.lower(weight, x).compile().as_text(), "linear_backward") == 1


@pytest.mark.parametrize(
    ("m", "k", "n", "calls"),
    [(1024, 8, 512, 0), (1024, 8, 513, 1), (1, 512, 512, 0), (8, 256, 256, 0), (8, 512, 512, 1)],
)
def test_the_default_leaves_thin_products_to_xla(m, k, n, calls):
    lowered = jax.jit(ops.linear).lower(np.ones((m, k), "f4"), np.ones((k, n), "f4"))
    assert custom_calls(lowered.compile().as_text(), "linear") == calls


def test_a_shared_weight_has_one_gradient_beside_mapped_ones():
    def loss(weight, scales, x):
        return jax.vmap(lambda x, s: native(x, weight, norm=(s, s)))(x, scales).sum()

    shapes = [jax.ShapeDtypeStruct(s, "f4") for s in [(256, 256), (512, 256), (512, 4, 256)]]
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 512 * 4 * 256 * 4


@pytest.mark.kernel
def test_the_bias_gradient_of_a_long_mean():
    x, weight = np.ones((10_000, 8), "f4"), np.ones((8, 10), "f4")
    got = jax.grad(lambda bias: native(x, weight, bias).mean())(np.zeros(10, "f4"))
    assert_close(got, np.full(10, 0.1), 2e-6)


def test_linear_transpose():
    x, weight = NAMED["linear-bare"].inputs()
    (got,) = jax.linear_transpose(lambda x: native(x, weight), x)(x @ weight)
    assert_close(got, x @ weight @ weight.T)


def test_mlp_stores_no_hidden_layer():
    x, w1, w2 = (jax.ShapeDtypeStruct(s, "f4") for s in [(4096, 64), (64, 1024), (1024, 64)])
    compiled = jax.jit(ops.mlp).lower(x, w1, None, w2, None).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024


@pytest.mark.gpu
@given(
    st.integers(1, 40),
    st.integers(1, 420),
    st.integers(1, 150),
    st.sets(st.sampled_from(samples.FUSED)),
)
def test_any_shape(rows, k, n, fused):
    case = linear("any", (rows,), k, n, *sorted(fused))
    assert_close(case.using("native")(*case.inputs()), case.oracle(*case.inputs()))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "`activation` must be one of .* got 'tanh'"),
        ({"eps": -1.0}, ValueError, "`eps` must be finite and at least 0, got -1.0"),
        ({"eps": "small"}, TypeError, "`eps` must be a static number"),
        ({"norm": np.ones(2)}, TypeError, "`norm` must be a pair"),
        ({"norm": (None, np.ones(2))}, TypeError, "its scale is None"),
        ({"bias": [1.0, 2.0]}, TypeError, "`bias` must be an array, got list"),
        ({"bias": np.ones((3, 2))}, ValueError, "`bias` must have 1 axes but has 2"),
        ({"residual": np.ones((2, 2))}, ValueError, r"\(3,\) in `x` but \(2,\) in `residual`"),
        ({"implementation": "fast"}, ValueError, "`implementation` must be .* got 'fast'"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        ops.linear(np.ones((3, 2)), np.ones((2, 2)), **options)
