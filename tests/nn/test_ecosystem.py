"""Blocks among other libraries, and programs in other processes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jaxops
from jaxops import nn, ops
from tests.support import assert_close, output_of

X = np.random.default_rng(0).standard_normal((2, 4, 4, 8), "f4")


@pytest.fixture(scope="module")
def block():
    block = jax.jit(lambda key: nn.WindowBlock.init(key, 8, heads=2, window=2, shift=1))
    return block(jax.random.key(0))


def loss(model):
    return jnp.square(model(X)).mean()


@pytest.fixture(scope="module")
def trained(block):
    """After a step of optax alone."""
    optimizer = optax.sgd(0.1)
    updates, _ = optimizer.update(jax.jit(jax.grad(loss))(block), optimizer.init(block))
    return optax.apply_updates(block, updates)


@pytest.mark.any_jax
def test_optax_changes_every_weight_and_lowers_the_loss(block, trained):
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.any(a != b), block, trained)))
    assert jax.jit(loss)(trained) < jax.jit(loss)(block)


@pytest.mark.oracle
def test_in_an_equinox_module(block, trained):
    import equinox as eqx

    class Model(eqx.Module):
        block: nn.WindowBlock

        def __call__(self, x):
            return self.block(x)

    @eqx.filter_jit
    def step(model):
        return eqx.apply_updates(
            model, jax.tree.map(lambda g: -0.1 * g, eqx.filter_grad(loss)(model))
        )

    assert_close(step(Model(block)).block, trained)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("groups", [6, 2, 1])
def test_attention_stands_in_for_that_of_jax(batch, groups):
    rng = np.random.default_rng(0)
    q, k, v, bias = (
        rng.standard_normal(batch + shape, "f4")
        for shape in ((5, 6, 4), (7, groups, 4), (7, groups, 4), (6, 1, 7))
    )
    mask = (rng.random((*batch, 1, 5, 7)) < 0.7) | (np.arange(7) == 0)

    def run(attention):
        def function(q, k, v, bias):
            return attention(q, k, v, bias=bias, mask=mask, scale=0.3, is_causal=True)

        def both(*arrays):
            out, pull_back = jax.vjp(function, *arrays)
            return out, pull_back(out)

        return jax.jit(both)(q, k, v, bias)

    assert_close(run(ops.attention), run(jax.nn.dot_product_attention))


RUN_EXPORTED = """
import jax, numpy as np, pathlib, sys
folder, native = pathlib.Path({folder!r}), {native}
x = np.load(folder / "x.npy")
if native:
    import jaxops
    block = jaxops.load(folder / "block")
program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
np.save(folder / "out.npy", program.call(block.pack(), block, x) if native else program.call(x))
assert ("jaxops" in sys.modules) == native
"""


@pytest.mark.parametrize("native", [True, False], ids=["native", "portable"])
def test_an_exported_program_runs_in_a_new_process(block, native, tmp_path):
    def function(packed, block, x):
        return packed(x) + jax.grad(lambda x: ops.linear(x, block.up.weight).sum())(x)

    arguments = jax.jit(nn.WindowBlock.pack)(block), block, X
    if native:
        export = jax.export.export(jax.jit(function), disabled_checks=jaxops.export_checks())
        exported = export(*arguments)
        assert "jaxops_window_block" in exported.mlir_module()
    else:
        with jaxops.default_implementation("reference"):
            exported = jax.export.export(jax.jit(lambda x: function(*arguments[:2], x)))(X)
    (tmp_path / "program").write_bytes(exported.serialize())
    jaxops.save(tmp_path / "block", block)
    np.save(tmp_path / "x.npy", X)
    output_of(RUN_EXPORTED.format(folder=str(tmp_path), native=native))
    assert_close(np.load(tmp_path / "out.npy"), jax.jit(function)(*arguments))


def test_the_tools_of_jax_see_inside_the_reference_alone():
    """As docs/training.md says."""
    weight = np.full((8, 8), np.inf, "f4")

    def facts(implementation):
        def run(x):
            return ops.linear(x, weight, activation="silu", implementation=implementation)

        flops = jax.jit(run).lower(X).compile().cost_analysis().get("flops", 0)
        error, _ = checkify.checkify(run, checkify.nan_checks)(X)
        return flops >= 2 * 8 * X.size, error.get() is not None

    assert (facts("native"), facts("reference")) == ((False, False), (True, True))
