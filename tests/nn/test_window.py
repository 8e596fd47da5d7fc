from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.nn import WindowBlock, with_int8
from tests.ops import window_oracles as oracles
from tests.support import assert_close, custom_calls, in_float64, relative_error, widen

KEY = jax.random.key(0)
RUN = jax.jit(WindowBlock.__call__)


def draw(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


@pytest.mark.parametrize("kind", ["swin", "hiera", "l2", "fp8"])
def test_a_block_is_one_call_and_trains(kind):
    block, x = WindowBlock.init(KEY, 6, heads=2, window=4, kind=kind, shift=2), draw(2, 5, 6, 6)
    compiled = RUN.lower(block, x).compile()
    assert custom_calls(compiled.as_text(), "window_block") == 1
    assert_close(block.pack()(x), compiled(block, x), 0)
    assert_close(RUN(block, x, offset=jnp.array([2, 2])), compiled(block, x), 0)
    gradients = jax.jit(jax.grad(lambda block: jnp.square(block(x)).sum()))(block)
    assert all(np.isfinite(g).all() and g.any() for g in jax.tree.leaves(gradients))


def test_swin_gathers_its_table_by_relative_position():
    block, x = WindowBlock.init(KEY, 6, heads=2, window=7, shift=3), draw(9, 10, 6)
    block = replace(block, table=draw(169, 2))
    y, i = np.divmod(np.arange(49), 7)
    table = block.table[(y[:, None] - y + 6) * 13 + i[:, None] - i + 6].transpose(2, 0, 1)
    names = ("norm1", "qkv", "projection", "norm2", "up", "down")
    pairs = {name: widen(getattr(block, name)) for name in names}
    want = oracles.window_block(x, (3, 3), kind="swin", window=7, heads=2, table=table, **pairs)
    assert_close(block(x), want)


def test_nothing_attends_across_swins_wrap():
    block, x = WindowBlock.init(KEY, 6, heads=2, window=7, shift=3), draw(9, 10, 6)
    changed = x.copy()
    changed[0, 0, 0] += 1
    moved = np.asarray(block(changed) != block(x)).any(-1)
    assert moved[:3, :3].all()
    assert moved.sum() == 9


def test_stochastic_depth_drops_each_branch_of_each_item():
    block = WindowBlock.init(KEY, 6, heads=2, window=2, drop_rate=0.25)
    x = np.broadcast_to(draw(2, 2, 6), (2000, 2, 2, 6))
    y = np.asarray(block(x, key=KEY))
    _, counts = np.unique(y, axis=0, return_counts=True)
    np.testing.assert_allclose(np.sort(counts) / 2000, np.array([1, 3, 3, 9]) / 16, atol=0.03)
    assert (y == x).all((1, 2, 3)).sum() == counts.min()
    assert_close(block(x), replace(block, drop_rate=0.0)(x, key=KEY), 0)

    quiet = replace(block, down=jax.tree.map(jnp.zeros_like, block.down))
    assert_close((quiet(x, key=KEY) - x).mean(0), (quiet(x) - x)[0], 0.05)  # It is unbiased.


def test_pairs_become_named_layers():
    block = jax.jit(lambda: WindowBlock.init(jax.random.key(0), 8, heads=2, window=2))()
    weight, bias = block.down
    changed = replace(block, down=(2 * weight, bias), norm1=(block.norm1[0], None))
    assert_close((changed.down.weight, changed.down[1]), (2 * weight, bias), 0)
    assert changed.norm1.bias is None and len(changed.down) == 2


def test_int8_is_near_the_fused_kernel():
    block = jax.jit(
        lambda: WindowBlock.init(jax.random.key(0), 32, heads=2, window=4, drop_rate=0.5)
    )()
    x = np.random.default_rng(0).standard_normal((3, 6, 7, 32), "f4")
    options = {"offset": np.int32([[0, 1], [2, 3], [1, 1]]), "key": jax.random.key(1)}
    error = relative_error(with_int8(block)(x, **options) - x, block(x, **options) - x)
    assert 1e-3 < error < 3e-2


def test_float64_runs_on_the_reference():
    block, x = WindowBlock.init(KEY, 6, heads=2, window=3, kind="l2"), draw(4, 5, 6)
    got = in_float64(block, x)
    assert got.dtype == "float64"
    assert_close(block(x), got)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"heads": 4}, ValueError, "`heads` must divide the 6 channels"),
        ({"shift": 4}, ValueError, "`shift` must be below 4"),
        ({"shift": 2, "kind": "l2", "merge_to": 8}, ValueError, "below 2, since .* 2x2 cells"),
        ({"merge_to": 8}, ValueError, 'kind "swin" takes no `merge`'),
        ({"static_attention": True}, ValueError, 'is for kind "l2"'),
        ({"drop_rate": 1.0}, ValueError, "`drop_rate` must be below 1"),
        ({"dtype": jnp.float8_e4m3fn}, TypeError, "cannot have `dtype` float8"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        WindowBlock.init(KEY, 6, **{"heads": 2, "window": 4} | options)
