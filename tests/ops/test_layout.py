import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ops


def test_by_hand():
    x = np.arange(1.0, 7).reshape(2, 3, 1)
    windows = ops.window_partition(x, 2)
    assert windows[..., 0].tolist() == [[[1, 2], [4, 5]], [[3, 0], [6, 0]]]
    assert ops.window_unpartition(windows, (2, 3)).tolist() == x.tolist()
    assert ops.max_pool2(windows).ravel().tolist() == [5, 6]
    assert ops.upsample_add(windows[0], np.full((1, 1, 1), 10.0)).ravel().tolist() == [
        11,
        12,
        14,
        15,
    ]


@pytest.mark.kernel
def test_nan_wins_the_pool():
    x = np.where(np.eye(4, 5), np.nan, -np.inf).astype("f4").reshape(2, 2, 5)
    got = ops.max_pool2(x, implementation="native").ravel()
    np.testing.assert_array_equal(got, [np.nan] * 4 + [-np.inf])


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_value_converts_and_rounds_exactly(dtype):
    a = np.arange(2**16, dtype="uint16").view(jnp.dtype(dtype))
    for b in (np.zeros_like(a), np.roll(a, 1), np.random.default_rng(0).permutation(a)):
        with np.errstate(all="ignore"):
            wide = np.array([a, b], "f4")
            want = wide.sum(0).astype(dtype).astype("f4")
            # XLA's threads flush f32 subnormals, which only bf16 can hold.
            sizes = np.abs([*wide, want])
            normal_range = ~((sizes > 0) & (sizes < np.finfo("f4").tiny)).any(0)
            got = np.asarray(ops.add(a, b, implementation="native")).astype("f4")
        np.testing.assert_array_equal(got[normal_range], want[normal_range])


@pytest.mark.kernel
def test_more_than_65535_windows():
    x = np.arange(600 * 600, dtype="f4").reshape(600, 600, 1)
    last = ops.window_partition(x, 2, implementation="native")[-1]
    assert last.tolist() == x[-2:, -2:].tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.add(x, x[0]), r"`b` must have the shape of `a`, \(4, 6, 3\), got \(6, 3\)"),
        (lambda x: ops.window_partition(x, 0), "`window` must be from 1"),
        (lambda x: ops.window_unpartition(x[None, :, :4], (5, 4)), "takes 2 windows .* has 1"),
        (lambda x: ops.max_pool2(x[:3]), r"must be even, got \(3, 6\)"),
        (lambda x: ops.max_pool2(x, channels=(1, 4)), r"within the 3 of `x`, got \(1, 4\)"),
        (lambda x: ops.upsample_add(x, x), r"`coarse` .* \(2, 3\), got \(4, 6\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((4, 6, 3)))
