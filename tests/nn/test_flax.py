from functools import partial

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import nn, ops
from tests.support import assert_close, custom_calls, output_of, relative_error

pytestmark = pytest.mark.oracle
linen, nnx, serialization, orbax = map(
    pytest.importorskip, ("flax.linen", "flax.nnx", "flax.serialization", "orbax.checkpoint")
)
Block, attention_fn = jaxops.flax.Block, jaxops.flax.attention_fn
KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((2, 4, 4, 8), "f4")
TOKENS, VALID = X.reshape(2, 16, 8), np.arange(16) < np.array([[16], [11]])


def is_matrix(tree):
    return jax.tree.map_with_path(lambda path, _: "weight" in jax.tree_util.keystr(path), tree)


@pytest.fixture(scope="module")
def block():
    return jax.jit(lambda: nn.WindowBlock.init(KEY, 8, heads=2, window=2, shift=1))()


def loss(model):
    return jnp.square(model(X)).mean()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.01, eps=1e-3, weight_decay=0.5, mask=is_matrix),
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9)),
    ],
    ids=["adamw", "clipped-sgd"],
)
def test_nnx_trains_a_block_as_optax_alone_does(block, optimizer):
    @jax.jit
    def alone(block, state):
        updates, state = optimizer.update(jax.grad(loss)(block), state, block)
        return optax.apply_updates(block, updates), state

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss)(model))

    model, want = Block(block), (block, optimizer.init(block))
    wrapped = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    for _ in range(2):
        step(model, wrapped)
        want = alone(*want)
    assert_close(model.unwrap(), want[0])
    assert relative_error(model.qkv.weight[...], block.qkv.weight) > 1e-3


def test_filters_freeze_the_rest(block):
    model, chosen = Block(block), nnx.All(nnx.Param, nnx.PathContains("up"))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=chosen)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(loss, argnums=nnx.DiffState(0, chosen))(m)))(
        model, optimizer
    )
    same = jax.tree.map(np.array_equal, model.unwrap(), block)
    changed = [jax.tree_util.keystr(path) for path, x in jax.tree.leaves_with_path(same) if not x]
    assert changed == [".up.weight", ".up.bias"]


def test_a_whole_model_keeps_its_paths_and_its_tables(sam):
    model = Block(sam)
    paths = {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    own = (
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(sam)
    )
    assert paths == set(own)
    assert jax.tree.structure(nnx.merge(*nnx.split(model)).unwrap()) == jax.tree.structure(sam)


def test_dropout_follows_train_and_eval():
    block = jax.jit(lambda: nn.TransformerBlock.init(KEY, 8, heads=2, dropout=0.5))()
    model, run = Block(block, rngs=nnx.Rngs(0)), nnx.jit(lambda model: model(TOKENS))
    assert relative_error(run(model), run(model)) > 0.01
    assert_close(run(nnx.view(model, deterministic=True)), block(TOKENS))
    model.eval()
    assert_close(run(model), block(TOKENS))
    assert_close(model.mlp(TOKENS, norm=model.mlp_norm), block.mlp(TOKENS, norm=block.mlp_norm))


def test_orbax_and_jaxops_save_restore_a_block(block, tmp_path):
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(Block(block)))
        checkpointer.wait_until_finished()
        graph, shapes = nnx.split(
            nnx.eval_shape(lambda: Block(jax.tree.map(jnp.zeros_like, block)))
        )
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", shapes))
    assert_close(restored.unwrap(), block, 0)
    jaxops.save(tmp_path / "file", nnx.state(restored))
    assert_close(nnx.merge(graph, jaxops.load(tmp_path / "file", like=shapes)).unwrap(), block, 0)


def test_flax_serialises_variables_that_hold_a_block(block):
    data, blank = serialization.to_bytes({"params": block}), jax.tree.map(np.zeros_like, block)
    assert_close(serialization.from_bytes({"params": blank}, data)["params"], block, 0)


@pytest.mark.parametrize("broadcast", [True, False])
def test_linen_with_its_masks_and_dropout(broadcast):
    mask = linen.combine_masks(
        linen.make_attention_mask(VALID, VALID), linen.make_causal_mask(VALID)
    )
    module = partial(
        linen.MultiHeadDotProductAttention, 2, dropout_rate=0.3, broadcast_dropout=broadcast
    )
    weights = jax.jit(partial(module().init, deterministic=True))(KEY, TOKENS)

    def run(module):
        def apply(weights):
            return module.apply(
                weights, TOKENS, mask=mask, deterministic=False, rngs={"dropout": KEY}
            )

        out, pull_back = jax.vjp(apply, weights)
        return out, jax.flatten_util.ravel_pytree(pull_back(out))[0]

    ours = jax.jit(partial(run, module(attention_fn=attention_fn))).lower().compile()
    assert custom_calls(ours.as_text(), "attention_backward") == 1
    assert_close(ours(), jax.jit(partial(run, module()))())


def test_the_bare_op_does_not_swallow_linens_dropout():
    def run(**options):
        module = linen.MultiHeadDotProductAttention(
            2, dropout_rate=0.3, deterministic=False, **options
        )
        return jax.jit(module.init_with_output)({"params": KEY, "dropout": KEY}, TOKENS)[0]

    assert_close(run(attention_fn=ops.attention), run())


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
@pytest.mark.parametrize(
    ("made", "called"),
    [
        ({"dropout_rate": 0.3, "deterministic": False}, {"is_causal": True}),
        ({"dtype": jnp.bfloat16, "precision": jax.lax.Precision.HIGHEST, "num_kv_heads": 1}, {}),
        ({}, {"sow_weights": True}),
    ],
    ids=["dropout", "bf16", "sown"],
)
def test_nnx_attention(made, called):
    @partial(jax.jit, static_argnums=0)
    def run(function):
        module = nnx.MultiHeadAttention(
            2, 8, decode=False, attention_fn=function, rngs=nnx.Rngs(0), **made
        )
        out = module(TOKENS, mask=nnx.make_attention_mask(VALID, VALID), **called)
        return out, nnx.state(module, nnx.Intermediate)

    got, want = run(attention_fn), run(nnx.dot_product_attention)
    assert got[0].dtype == want[0].dtype
    assert_close(got, want, 2e-2 if "dtype" in made else 1e-5)


def test_flax_is_imported_only_on_demand():
    output_of("import sys, jaxops; assert 'flax' not in sys.modules; jaxops.flax.Block")
