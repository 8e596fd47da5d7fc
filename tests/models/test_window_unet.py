from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.models import WindowUNet
from tests.support import assert_close, check_sharded_model

KEY = jax.random.key(0)
FP8 = jnp.float8_e4m3fn
RUN = jax.jit(WindowUNet.__call__, static_argnames="implementation")
kinds = pytest.mark.parametrize("kind", ["l2", "fp8"])


def draw(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


@cache
def small(kind, **options):
    sizes = {"channels": (8, 12), "heads": (1, 2), "kind": kind}
    return jax.jit(partial(WindowUNet.init, inputs=3, outputs=2, **sizes, **options))(KEY)


def window_options(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jaxops_window_block":
            yield dict(equation.params["call"].options)
        elif "jaxpr" in equation.params:
            yield from window_options(equation.params["jaxpr"])


def layer_table(name, frame):
    """Each layer's channels, heads, parts of qkv, and offset in tokens, in running order."""
    net = jax.eval_shape(partial(WindowUNet.preset, name=name), KEY)
    x = jax.ShapeDtypeStruct((64, 96, net.inputs), "f2")
    trace = jax.jit(lambda net, x: net(x, frame=frame)).trace(net, x)
    assert trace.out_info.shape == (64, 96, net.outputs)
    rows = []
    for o in window_options(trace.jaxpr):
        cell = 2 if o["low"] or o["merged"] else 1
        rows.append((o["channels"], o["heads"], o["parts"], *(cell * i for i in o["shift"])))
    return rows


def test_the_l2_preset():
    down = [
        (32, 2, 1, 4, 4),
        (64, 2, 1, 4, 4),
        (64, 2, 3, 4, 4),
        (96, 4, 3, 0, 4),
        (128, 4, 3, 6, 0),
    ]
    up = [*down[:1:-1], (64, 2, 3, 4, 4), down[0]]
    assert layer_table("l2", 1) == layer_table("l2", 9) == [*down, (160, 8, 3, 5, 6), *up]


@pytest.mark.parametrize(("name", "skipped"), [("fp8", 0), ("fp8-m", 1)])
def test_the_fp8_presets(name, skipped):
    levels = [(32, 2, 2), (64, 2, 2), (96, 4, 2)][skipped:]
    even = [(*level, 2, 2) for level in levels] + [(128, 4, 2, i, i) for i in (2, 0) * 3]
    even += [(*level, 0, 0) for level in levels[::-1]]
    assert layer_table(name, 0) == even
    assert layer_table(name, 1) == [(*row[:3], row[3] ^ 2, row[4]) for row in even]


@pytest.mark.parametrize("size", [(1, 1), (13, 22)])
def test_any_size_and_a_traced_frame(size):
    net, x = small("l2"), draw(2, *size, 3)
    got = RUN(net, x, frame=jnp.array([3, 12]))
    assert got.shape == (2, *size, 2)
    want = jax.jit(lambda: [net(x[i], frame=3 + i, implementation="reference") for i in (0, 1)])()
    assert_close(got, np.stack(want))


@kinds
@pytest.mark.any_jax
def test_a_gradient_step_lowers_the_loss(kind):
    net, x = small(kind, drop_rate=0.1), draw(8, 6, 6, 3)
    step = jax.jit(jax.value_and_grad(lambda net: jnp.square(net(x, key=KEY) - x[..., :2]).mean()))
    before, gradients = step(net)
    assert all(np.isfinite(g).all() and g.any() for g in jax.tree.leaves(gradients))
    assert step(jax.tree.map(lambda w, g: w - 0.01 * g, net, gradients))[0] < 0.9 * before


@pytest.mark.parametrize("outer_blocks", [True, False])
def test_export_to_fp8_changes_no_result(outer_blocks):
    net, x = small("fp8", outer_blocks=outer_blocks), draw(9, 12, 3).astype(FP8)
    exported = jax.jit(WindowUNet.to_fp8)(net)
    assert {x.dtype.name for x in jax.tree.leaves(exported)} == {"float8_e4m3fn", "float16"}
    got = RUN(jax.jit(WindowUNet.pack)(exported), x)
    assert got.dtype == "float16"
    assert_close(got, RUN(net, x.astype("f4")), 0)


def test_a_sharded_batch():
    check_sharded_model(partial(small("l2", drop_rate=0.1), key=KEY), draw(2, 5, 7, 3))


def test_refusals():
    with pytest.raises(ValueError, match=r"`x` must be \[\*b, h, w, 3\], got \(4, 4, 5\)"):
        small("l2")(draw(4, 4, 5))
    with pytest.raises(ValueError, match='only kind "fp8" has FP8 weights'):
        small("l2").to_fp8()
    with pytest.raises(ValueError, match="got 2 and 1"):
        WindowUNet.init(KEY, 3, 3, channels=(8, 8), heads=(1,))
    with pytest.raises(ValueError, match="`name` must be one of"):
        WindowUNet.preset(KEY, "l3")
