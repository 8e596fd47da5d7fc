import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops import ops
from jaxops.ops._neighborhood import axis_taps
from jaxops.ops._samples.neighborhood import neighborhood
from tests.support import as_case, assert_close, both, in_float64

case = as_case(neighborhood)


def test_the_worked_taps():
    assert axis_taps(25, 10, 9, True)[[0, 12, 13, 24]].tolist() == [
        [0, 1, 1, 2, 3, 4, 5, 5, 6],
        [1, 2, 3, 4, 5, 5, 6, 7, 8],
        [2, 3, 3, 4, 5, 6, 7, 7, 8],
        [3, 4, 5, 5, 6, 7, 8, 9, 9],
    ]


def test_a_tie_falls_as_in_pytorch():
    """Pixel 18 of 37 is centred on the edge of coarse pixel 6 of 12, but short of it in f32."""
    assert axis_taps(37, 12, 1, True)[17:20, 0].tolist() == [5, 5, 6]


@both
@pytest.mark.parametrize(
    ("border", "want"),
    [
        ("shift", [6, 6.531977, 9.835485, 6.350648, 8.780683, 8.447314]),
        ("zero", [14 / 9, 6.531977, 6.105053, 4.882207, 4.779419, 1.651467]),
    ],
)
def test_the_worked_attention(border, want, implementation):
    (y, x), (i, j) = np.indices((8, 8), "f4"), np.indices((4, 4), "f4")
    maps = [
        np.stack(parts, -1)[:, :, None] for parts in ((x / 8, -y / 8), (j, i), (4 * i + j + 1,))
    ]
    options = {"kernel_size": 3, "border": border, "implementation": implementation}
    dense = np.asarray(ops.neighborhood_upsample(*maps, **options))[[0, 3, 7], [0, 4, 7]]
    uv = np.array([[0.5, 0.25], [0.3, 0.8], [-1, 2]], "f4")
    sparse = ops.neighborhood_sample(*maps, uv, **options)
    np.testing.assert_allclose(np.append(dense, sparse), want, atol=1e-5)


def pull_back(function, *inputs):
    out, backward = jax.vjp(function, *inputs)
    return out, backward(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.any_jax
@settings(max_examples=30)
@given(st.sampled_from(range(1, 16, 2)), st.sampled_from(["shift", "zero"]), st.data())
def test_any_geometry(kernel_size, border, data):
    """One axis takes any ratio. Sampling must equal the dense form, and so must its gradients."""
    least = kernel_size if border == "shift" else 1
    h = data.draw(st.integers(least, 20))
    fine, coarse = [data.draw(st.integers(h, 150)), least + 1], [h, least]
    if data.draw(st.booleans()):
        fine, coarse = fine[::-1], coarse[::-1]
    dense = case("any", fine, coarse, (1, 2, 3), kernel_size, border)
    inputs = dense.inputs()
    out, backward = jax.vjp(dense.using("native"), *inputs)
    assert_close(out, dense.oracle(*inputs))
    # The result is linear in `v`, so this holds only if every tap reaches its key's gradient.
    assert_close(np.sum(backward(out)[2] * inputs[2]), np.sum(np.square(out)))

    centres = (np.indices(fine).reshape(2, -1).T[:, ::-1] + 0.5) / fine[::-1]
    sampled = ops.neighborhood_sample(
        *inputs, centres.astype("f4"), kernel_size=kernel_size, border=border
    )
    assert_close(sampled.reshape(out.shape), out, 3e-5)  # A centre's f32 coordinate is rounded.


@both
def test_coordinates_that_are_not_finite(implementation):
    sparse = case("wild", (9, 20), (3, 4), (2, 3, 5), 3, points=5)
    *maps, _ = sparse.inputs()
    wild = np.array([[np.inf, 0.3], [0.6, -1e30], [np.nan, 0.5], [0.2, np.nan], [0.4, 0.6]], "f4")
    tame = np.array([[1, 0.3], [0.6, 0], [0.4, 0.6]], "f4")
    kept = np.array([0, 1, 4])
    out, gradients = pull_back(lambda *xs: sparse.using(implementation)(*xs)[kept], *maps, wild)
    want, wanted = in_float64(lambda *xs: pull_back(sparse.using(None), *xs), *maps, tame)
    assert_close((out, gradients[:3], gradients[3][kept]), (want, wanted[:3], wanted[3]))
    out, (*rest, d_uv) = pull_back(sparse.using(implementation), *maps, wild)
    assert np.isnan(out[2:4]).all()
    assert not d_uv[2:4].any()
    assert all(np.isfinite(x).all() for x in rest)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_colliding_points_are_summed_in_f32_and_in_one_order(dtype):
    q, v = np.zeros((8, 8, 1, 8), dtype), np.ones((4, 4, 1, 8), dtype)
    uv = np.full((4096, 2), 5.5 / 8, "f4")

    def total(v):
        return ops.neighborhood_sample(q, 0 * v, v, uv, kernel_size=1).astype("f4").sum()

    gradient = np.asarray(jax.jit(jax.grad(total))(v)).astype("f4")
    assert (gradient[2, 2] == 4096).all()
    assert gradient.sum() == 8 * 4096


@pytest.mark.kernel
@pytest.mark.parametrize("sign", [1, -1])
def test_large_scores_stay_finite(sign):
    dense = case("large", (5, 6), (3, 3), (1, 32, 4), 3, "zero")
    q, k, v = dense.inputs("float16")
    q, k = np.full_like(q, 200), np.full_like(k, 200 * sign)
    assert_close(dense.using("native")(q, k, v), dense.oracle(q, k, v), 2e-3)


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("index", range(4))
def test_each_gradient_alone(index):
    sparse = case("alone", (9, 20), (3, 4), (2, 3, 5), 3, points=9)
    got = jax.jit(jax.grad(sparse.loss("native"), index))(*sparse.inputs())
    assert_close(got, jax.jit(sparse.gradient("native"))(*sparse.inputs())[index], 0)


@pytest.mark.parametrize(
    ("coarse", "options", "error", "message"),
    [
        ((3, 3), {"kernel_size": 2}, ValueError, "`kernel_size` must be odd, got 2"),
        ((3, 3), {"kernel_size": 17}, ValueError, "`kernel_size` must be from 1 to 15"),
        ((3, 3), {"kernel_size": 3.0}, TypeError, "`kernel_size` must be a static integer"),
        ((5, 3), {"kernel_size": 5}, ValueError, r'is only \(5, 3\). .* or `border="zero"`'),
        ((3, 3), {"kernel_size": 3, "border": "wrap"}, ValueError, "`border` must be"),
        ((3, 7), {"kernel_size": 3}, ValueError, r"that of `q`, \(6, 6\); got \(3, 7\)"),
        ((0, 3), {"kernel_size": 1}, ValueError, r"got \(0, 3\)"),
    ],
)
def test_refusals(coarse, options, error, message):
    k = np.ones((*coarse, 1, 2), "f4")
    with pytest.raises(error, match=message):
        ops.neighborhood_upsample(np.ones((6, 6, 1, 2), "f4"), k, k, **options)
