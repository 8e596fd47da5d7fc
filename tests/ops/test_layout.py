import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ops
from tests.ops import oracles
from tests.support import Case, normal


def case(op, label, **arguments):
    return Case(label, getattr(ops, op), getattr(oracles, op), **arguments)


CASES = [
    case("add", "odd", a=normal(8, 3, 7), b=normal(8, 3, 7)),
    case("add", "long", a=normal(70001), b=normal(70001)),
    case("add", "scalar", a=normal(), b=normal()),
    case("add", "empty", a=normal(0, 3), b=normal(0, 3)),
    case("window_partition", "padded", x=normal(8, 4, 5, 3), window=3),
    case("window_partition", "hiera", x=normal(32, 30, 96), window=7),
    case("window_partition", "oversized", x=normal(1, 1, 1), window=4),
    case("window_partition", "empty", x=normal(2, 0, 5, 3), window=3),
    case("window_unpartition", "padded", windows=normal(8, 4, 3, 3, 2), size=(4, 5)),
    case("window_unpartition", "hiera", windows=normal(25, 7, 7, 96), size=(32, 30)),
    case("window_unpartition", "empty", windows=normal(0, 3, 3, 2), size=(0, 5)),
    case("max_pool2", "packed", x=normal(8, 4, 6, 9), channels=(2, 5)),
    case("max_pool2", "wide", x=normal(3, 20, 34, 96)),
    case("max_pool2", "one", x=normal(2, 2, 1)),
    case("max_pool2", "empty", x=normal(0, 2, 2, 3)),
    case("upsample_add", "odd", lateral=normal(8, 2, 6, 3), coarse=normal(8, 1, 3, 3)),
    case("upsample_add", "wide", lateral=normal(10, 12, 1100), coarse=normal(5, 6, 1100)),
    case("upsample_add", "empty", lateral=normal(0, 4, 3), coarse=normal(0, 2, 3)),
]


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
