from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops import ops
from jaxops.ops._samples import window as samples
from jaxops.ops._window import reference
from tests.conformance import CASES, over
from tests.support import as_case, assert_close, both, custom_calls

block, layer = as_case(samples.block), partial(samples.layer, ops)


def example(kind, window):
    """Tensor k holds (((i^2 + k i + k) mod 29) - 14) / 16 at index i."""
    t = window**2
    shapes = [(8, 8, 32), 32, *[(32, 64)] * 3, (2, t, t), (64, 32), 32, 32]
    shapes += [(32, 128), 128, (128, 32), 32]
    tensors = []
    for k, shape in enumerate(shapes):
        i = np.arange(np.prod(shape)).reshape(shape)
        tensors.append((((i * i + k * i + k) % 29 - 14) / 16).astype("f4"))
    x, g1, wq, wk, wv, table, wo, bo, g2, w1, b1, w2, b2 = tensors
    qkv = np.hstack([wq, wv] if kind == "fp8" else [wq, wk, wv])
    arguments = {"x": x, "kind": kind, "window": window, "heads": 2, "offset": window // 2}
    arguments |= {"norm1": (g1, None), "qkv": (qkv, None), "table": table, "projection": (wo, bo)}
    return arguments | {"norm2": (g2, None), "up": (w1, b1), "down": (w2, b2)}


@both
def test_the_worked_l2_block(implementation):
    y = np.asarray(layer(**example("l2", 8), eps=0.0, implementation=implementation))
    want = [6.05854, -1.43446, 10.32193, -1.02480, -8.57056, 8.89799, 11.96847]
    np.testing.assert_allclose([*y[0, 0, :3], *y[7, 2, :3], abs(y).mean()], want, atol=5e-5)


@both
def test_the_worked_fp8_block(implementation):
    y = np.asarray(layer(**example("fp8", 4), implementation=implementation))
    assert y[0, 0, :6].tolist() == [0.5, 2.5, 6.5, -2.5, -0.3125, 1.25]
    assert y[7, 2, :6].tolist() == [-2, 0.6875, 6.5, 0.6875, -2.5, -1.5]
    assert abs(y).mean() == pytest.approx(3.80272, abs=1e-5)


def test_the_worked_scalar_functions():
    got = reference.l2_exponential(jnp.array([-30.0, 0, 1, 4, 30]))
    np.testing.assert_allclose(
        got, [1.370984e-6, 0.03016917, 0.06030857, 0.4677002, 663.8873], 3e-6
    )
    got = reference.fp8_exponential(jnp.array([-40.0, -4, 0, 1, 4, 40]))
    assert got.tolist() == [2**-14, 0.03076171875, 0.125, 0.1875, 0.515625, 256]
    got = reference.soft_gate(jnp.array([-3, -1, 0.5, 1, 3]))
    np.testing.assert_allclose(got, [0, -0.168945, 0.342896, 0.831055, 3], atol=1e-6)


@both
def test_the_expanded_map_reflects_on_the_coarse_grid(implementation):
    """Each token holds its skip's row and its expanded row, and copies the token 4 rows away."""
    rows, eye = np.arange(8, dtype="f4"), np.eye(3, dtype="f4")
    skip = np.zeros((8, 8, 3), "f4") + rows[:, None, None] * eye[0] + eye[2]
    coarse = np.zeros((4, 4, 1), "f4") + rows[::2, None, None]
    expand = np.tile(eye[1], 4)[None], np.kron([0, 0, 1, 1], eye[1]).astype("f4")
    ones, nothing = (np.ones(3, "f4"), None), (0 * eye, None)
    y = layer(
        skip,
        coarse=coarse,
        **{"kind": "l2", "window": 8, "heads": 1, "norm1": ones, "norm2": ones, "expand": expand},
        **{"qkv": (eye, None), "projection": (eye, None), "up": nothing, "down": nothing},
        table=np.roll(np.eye(64, dtype="f4"), 32, 1)[None],
        offset=(0, 2),
        implementation=implementation,
    )
    copied = np.asarray(y[:, 0]) - np.stack([rows, rows, 1 + 0 * rows], 1)
    skips, expanded = (copied[:, :2] / copied[:, 2:]).round().T.tolist()
    assert skips == [4, 3, 2, 1, 6, 5, 4, 3]
    assert expanded == [4, 5, 2, 3, 4, 5, 2, 3]


@pytest.mark.gpu
@pytest.mark.any_jax
@settings(max_examples=12)
@given(st.sampled_from(["swin", "hiera", "l2"]), st.integers(1, 8), st.data())
def test_any_geometry(kind, window, data):
    h, w, c, d, ox, oy = (data.draw(st.integers(2, 12)) for _ in range(6))
    case = block("any", kind, (h, w, c), window, 2, d, offset=(ox, -oy))
    assert_close(case.using("native")(*case.inputs()), case.oracle(*case.inputs()))


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["native", None])
def test_a_window_too_large_for_a_gpu(implementation):
    case = block("large", "swin", (2, 15, 13, 24), 12, 2, 12, offset=(6, 6))
    assert_close(case.using(implementation)(*case.inputs()), case.oracle(*case.inputs()))


@over(case for case in CASES if str(case).startswith(("window_block-swin", "window_block-hiera")))
def test_the_block_as_smaller_ops(case, monkeypatch):
    monkeypatch.setattr("jaxops.ops._window.block._MOST_CPU_WEIGHTS", 0)
    compiled = jax.jit(case.using(None)).lower(*case.inputs()).compile()
    calls = [custom_calls(compiled.as_text(), op) for op in ("window_block", "attention", "mlp")]
    assert calls == [0, 1, 1]
    assert_close(compiled(*case.inputs()), case.oracle(*case.inputs()))


def test_more_than_65535_windows():
    case = block("many", "hiera", (514, 514, 3), 2, 1, 3)
    x, *weights = case.inputs()
    got = case.using("native")(x, *weights)
    assert_close(got[-4:, -4:], case.oracle(x[-4:, -4:], *weights))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "window", "parts"), [("l2", 8, 3), ("fp8", 4, 2)])
def test_the_wide_schedule_gives_the_same_bits(kind, window, parts):
    """One map is few enough windows for it. More maps than any GPU has processors are not."""
    case = block("wide", kind, (2, 2, 64), window, 4, 32, parts, merge=40)
    x, *weights = case.inputs("float16")
    count = 5 if jax.default_backend() == "cpu" else 1000  # The emulator has 4 processors.
    many = case.using("native")(np.broadcast_to(x, (count, *x.shape)), *weights)
    assert (np.asarray(many) == np.asarray(case.using("native")(x, *weights))).all()


@pytest.mark.kernel
def test_a_token_of_zeros_stays_finite_and_any_offset_is_safe():
    case = block(
        "zeros", "l2", (2, 5, 3, 4), 4, 1, 4, offset=np.array([[-(2**31), 2**31 - 1]], "i4")
    )
    x, *weights = case.inputs()
    x[0] = 0
    assert_close(case.using("native")(x, *weights), case.oracle(x, *weights))


def test_offsets_are_run_time_values():
    case = block("moving", "l2", (9, 9, 4), 4, 1, 4)
    arguments = case.arguments(case.inputs())
    compiled = jax.jit(lambda x, y: layer(**arguments, offset=(x, y))).lower(0, 0).compile()
    for offset in [(0, 0), (1, 3), (6, -1)]:
        assert_close(compiled(*offset), layer(**arguments, offset=offset))


def zeros(*shape):
    return np.zeros(shape, "f4"), None


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kind": "vit"}, ValueError, "`kind` must be one of"),
        ({"window": 65}, ValueError, "`window` must be from 1 to 64"),
        ({"heads": 4, "table": None}, ValueError, "`heads` must divide the 6 inputs"),
        ({"qkv": zeros(6, 12)}, ValueError, "`qkv` has 12 outputs, but must have 3 or 1 times"),
        ({"qkv": zeros(6, 6), "table": None}, ValueError, "static attention needs a `table`"),
        ({"shortcut": zeros(6, 6)}, ValueError, 'kind "l2" takes no `shortcut`'),
        ({"merge": zeros(20, 6)}, ValueError, "`merge` must have 24 inputs, not 20"),
        ({"merge": zeros(24, 6)}, ValueError, r"must be even, got \(5, 4\)"),
        ({"expand": zeros(3, 24)}, ValueError, "`coarse` goes with weights that have `expand`"),
        ({"up": np.zeros((6, 12), "f4")}, TypeError, "`up`"),
        ({"offset": np.zeros(2, "f4")}, TypeError, "`offset` must be integers"),
        ({"offset": 0.5}, TypeError, "`offset`"),
        ({"x": np.zeros((5, 4, 6), jnp.float8_e4m3fn)}, TypeError, 'FP8 only for kind "fp8"'),
        ({"dtype": jnp.float8_e4m3fn}, ValueError, "`dtype` must be one of"),
    ],
)
def test_refusals(changes, error, message):
    case = block("wrong", "l2", (5, 4, 6), 4, 2, 3)
    with pytest.raises(error, match=message):
        layer(**case.arguments(case.inputs()) | changes)


@pytest.mark.parametrize(("c", "dtype", "calls"), [(4, "f4", 0), (257, "f4", 0), (257, "f2", 1)])
def test_the_default_leaves_an_f32_merge_to_xla(c, dtype, calls):
    lowered = jax.jit(ops.patch_merge).lower(np.ones((2, 2, c), dtype), np.ones((4 * c, c), dtype))
    assert custom_calls(lowered.compile().as_text(), "patch_merge") == calls
