import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import models, nn
from tests.ops import oracles
from tests.support import assert_close, custom_calls, relative_error

pytestmark = pytest.mark.any_jax
KEY, RNG = jax.random.key(0), np.random.default_rng(0)
TOKENS, MAPS = RNG.standard_normal((2, 5, 8), "f4"), RNG.standard_normal((2, 6, 4, 8), "f4")
LEVELS = ((2, 2), (1, 1))


def drawn(init, *arguments, **options):
    """With random biases and gains too."""
    shapes, rng = jax.eval_shape(lambda: init(KEY, *arguments, **options)), np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, "f4") / 2, shapes)


def call(block, *arrays, **options):
    return jax.jit(lambda block, *arrays: block(*arrays, **options))(block, *arrays)


def in_numpy(block, x, mask=None):
    """A transformer block on sequences, in float64."""

    def norm(layer, x):
        return oracles.layer_norm(x, layer.scale, layer.bias, layer.eps)

    def attention(x):
        qkv = oracles.linear(x, *block.attention.qkv).reshape(*x.shape[:-1], 3, 2, -1)
        mixed = oracles.attention(*np.moveaxis(qkv, -3, 0), mask=mask)
        return oracles.linear(mixed.reshape(x.shape), *block.attention.output)

    def mlp(x):
        (up, down), activation = block.mlp.layers, oracles._ACTIVATIONS[block.mlp.activation]
        gate, *value = np.split(oracles.linear(x, *up), 1 + block.mlp.gated, -1)
        return oracles.linear(activation(gate) * (value[0] if value else 1), *down)

    x = x.astype("f8")
    for branch, layer, gain in (
        (attention, block.attention_norm, block.attention_gain),
        (mlp, block.mlp_norm, block.mlp_gain),
    ):
        gain = 1 if gain is None else gain
        x = (
            x + gain * branch(norm(layer, x))
            if block.norm_first
            else norm(layer, x + gain * branch(x))
        )
    return x


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": False, "activation": "gelu_tanh", "bias": False},
        {"gated": True, "activation": "silu", "layer_scale": 0.1, "hidden": 6},
    ],
    ids=["plain", "post-norm", "gated"],
)
def test_the_transformer_block(options):
    block, mask = drawn(nn.TransformerBlock.init, 8, heads=2, **options), np.tri(5, dtype=bool)
    assert_close(call(block, TOKENS), in_numpy(block, TOKENS))
    assert_close(call(block, TOKENS, mask=mask), in_numpy(block, TOKENS, mask))


def test_a_block_of_windows_is_one_kernel_and_equals_its_layers():
    block = drawn(nn.TransformerBlock.init, 8, heads=2, window=4, layer_scale=1.0, drop_rate=0.5)
    text = jax.jit(nn.TransformerBlock.__call__).lower(block, MAPS).compile().as_text()
    assert (custom_calls(text, "window_block"), custom_calls(text, "mlp")) == (1, 0)
    assert_close(call(block, MAPS), jax.jit(lambda x: block.feed_forward(block.attend(x)))(MAPS))
    assert_close(
        call(block, MAPS)[:, :4], in_numpy(block, MAPS[:, :4].reshape(2, 16, 8)).reshape(2, 4, 4, 8)
    )


def test_cross_attention():
    block = drawn(nn.MultiHeadAttention.init, 8, heads=2, source_channels=3, inner=4)
    source, valid = RNG.standard_normal((2, 7, 3), "f4"), np.arange(7) < 5
    q, k, v = (
        oracles.linear(x.astype("f8"), *layer).reshape(2, -1, 2, 2)
        for x, layer in ((TOKENS, block.query), (source, block.key), (source, block.value))
    )
    want = oracles.linear(oracles.attention(q, k[:, :5], v[:, :5]).reshape(2, 5, 4), *block.output)
    assert_close(call(block, TOKENS, source, key_valid=valid), want)


def test_group_norm_alone_and_before_a_convolution():
    norm, conv = (
        drawn(nn.GroupNorm.init, 8, groups=2),
        drawn(nn.Conv2d.init, 8, 3, 3, padding="SAME"),
    )
    x = MAPS + np.float32(100)
    want = oracles._group_norm(x.astype("f8"), norm.scale, norm.bias, 2, 1e-5)
    assert_close(call(norm, x), want)
    assert_close(call(conv, x, norm=norm), oracles.conv2d(want, conv.kernel, conv.bias, padding=1))


def test_dropout_keeps_the_mean():
    y = np.asarray(nn.dropout(jnp.ones(40_000, "bfloat16"), 0.75, KEY), "f4")
    assert set(y) == {0, 4} and abs(y.mean() - 1) < 0.03


def deformable(kind, **options):
    layer = drawn(kind.init, 8, heads=2, levels=2, points=2, **options)
    sources = [TOKENS] * (1 + (kind is nn.DeformableDecoderLayer))
    return layer, lambda layer, key: layer(*sources, np.full((5, 2, 2), 0.5), LEVELS, key=key)


def transformer(**options):
    block = drawn(nn.TransformerBlock.init, 8, heads=2, **options)
    return block, lambda block, key: block(TOKENS, key=key)


@pytest.mark.parametrize(
    ("make", "rate"),
    [
        (transformer, "dropout"),
        (transformer, "attention_dropout"),
        (transformer, "drop_rate"),
        (lambda **rate: deformable(nn.DeformableEncoderLayer, **rate), "dropout"),
        (lambda **rate: deformable(nn.DeformableDecoderLayer, **rate), "dropout"),
    ],
)
def test_only_a_key_with_a_rate_drops_anything(make, rate):
    (block, run), (plain, _) = make(**{rate: 0.5}), make()

    @jax.jit
    def results():
        keys = None, KEY, jax.random.key(1)
        return run(plain, KEY), *(run(block, key) for key in keys)

    want, without, first, second = results()
    assert_close(without, want, 0)
    assert min(relative_error(first, want), relative_error(first, second)) > 0.01


def test_sine_positions():
    angles = 2 * np.pi * np.array([2 / 3, 1 / 4])  # Of row 1 of 3, and column 0 of 4.
    want = [f(angle * rate) for angle in angles for rate in (1, 0.01) for f in (np.sin, np.cos)]
    np.testing.assert_allclose(nn.sine_positions((3, 4), 8)[1, 0], want, atol=1e-5)
    valid = np.pad(np.ones((1, 3, 4), bool), ((0, 0), (0, 2), (0, 1)))
    options = {"temperature": 20, "centred": True}
    padded = nn.sine_positions((5, 5), 8, valid=valid, **options)
    assert_close(padded[0, :3, :4], nn.sine_positions((3, 4), 8, **options))


def test_flatten_pyramid():
    source, shapes = nn.flatten_pyramid([MAPS, MAPS[:, :3, :2]])
    assert (source.shape, shapes) == ((2, 30, 8), ((6, 4), (3, 2)))
    assert_close(source[:, 27], MAPS[:, 1, 1], 0)
    mask, _ = nn.flatten_pyramid([MAPS[..., 0] > 0, MAPS[:, :3, :2, 0] > 0])
    assert (mask == (source[..., 0] > 0)).all()


@pytest.fixture(scope="module")
def every_model():
    unet = {"channels": (8, 8, 8), "heads": (1, 1, 1), "outer_blocks": False}
    return jax.eval_shape(
        lambda: [
            *(kind.init(KEY) for kind in (models.Sam2, models.Swin, models.Naf)),
            *(kind.init(KEY, registers=4) for kind in (models.Dinov2, models.Dinov3)),
            models.WindowUNet.init(KEY, 4, 4, **unet),
            models.WindowUNet.preset(KEY, "fp8"),
            nn.DeformableDecoderLayer.init(KEY, 8, heads=2, levels=2, points=2, text=True),
        ]
    )


def test_every_weight_has_a_name(every_model):
    for path, leaf in jax.tree.leaves_with_path(every_model):
        name = jax.tree_util.keystr(path)
        assert re.search(r"\.[a-z_]+$", name), name
        if name.endswith((".weight", ".kernel", ".bias", ".scale")):
            assert (leaf.ndim == 1) == name.endswith((".bias", ".scale")), name


def test_a_model_prints_as_a_short_tree_of_shapes(every_model):
    assert max(len(repr(model)) for model in every_model) < 4000
    assert "fixed f32[2,128]" in repr(every_model[0])
    assert "12 x TransformerBlock(" in repr(every_model[3])
    layer = nn.Linear(jnp.ones((3, 4), "bfloat16"), int8=True)
    assert repr(layer) == "Linear(weight=bf16[3,4], int8=True)"


def test_settings_make_a_model_of_the_same_form(every_model):
    for model in every_model[:5]:
        assert jax.eval_shape(
            lambda m=model: jax.tree.flatten(m.init(KEY, **m.settings))[0]
        ) == jax.tree.leaves(model)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Linear.init(KEY, 0, 2), ValueError, "Linear: `inputs` must be from 1"),
        (lambda: nn.Conv2d.init(KEY, 4, 6, 3, groups=4), ValueError, "divide the 6 channels"),
        (lambda: nn.GroupNorm.init(KEY, 8, groups=2)(TOKENS[0]), ValueError, r"\[\*b, h, w, 8\]"),
        (lambda: nn.Mlp.init(KEY, 4, 4, dropout=1), ValueError, "`dropout` must be below 1"),
        (lambda: nn.Mlp.init(KEY, 4, 4, activation="tanh"), ValueError, "`activation` must be"),
        (lambda: nn.TransformerBlock.init(KEY, 8, heads=3), ValueError, "`heads` must divide"),
        (lambda: nn.SelfAttention.init(KEY, 8, heads=2, pool_to=4), ValueError, "needs a `window`"),
        (
            lambda: nn.TransformerBlock.init(KEY, 8, heads=2, window=2)(MAPS, is_causal=True),
            ValueError,
            "takes no masks",
        ),
        (
            lambda: replace(nn.SelfAttention.init(KEY, 8, heads=2), window=2)(TOKENS[0]),
            ValueError,
            r"must be \[\*b, h, w, c\]",
        ),
        (lambda: nn.MultiHeadAttention.init(KEY, 8, heads=2)(TOKENS, key=TOKENS), TypeError, "`k`"),
        (
            lambda: nn.Linear.init(KEY, 8, 8)(MAPS, norm=nn.GroupNorm.init(KEY, 8, groups=2)),
            TypeError,
            "must be a LayerNorm",
        ),
        (lambda: nn.sine_positions(2, 6), ValueError, "multiple of 4"),
        (lambda: nn.flatten_pyramid([MAPS, MAPS[:1]]), ValueError, "only in height and width"),
        (lambda: models.Swin.init(KEY, width=3), TypeError, "no setting `width`. It has channels"),
        (lambda: models.Sam2.init(KEY, depths=[1, 2]), ValueError, "`depths` must be 4 numbers"),
        (lambda: models.Dinov2.init(KEY, depth=1.5), ValueError, "`depth` must be a value like 12"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(make)


def test_a_dinat_layer_pads_a_small_map(tmp_path):
    block = nn.TransformerBlock.init(jax.random.key(0), 6, heads=2, kernel_size=(3, 3), dilation=2)
    block = jax.tree.map(
        lambda x: x + 0.1 * np.cos(np.arange(x.size, dtype="f4")).reshape(x.shape), block
    )
    x = np.random.default_rng(0).standard_normal((2, 4, 9, 6), "f4")
    wide, near = jax.tree.map(lambda x: np.asarray(x, "f8"), (block, block.attention))
    normed = oracles.layer_norm(x, wide.attention_norm.scale, wide.attention_norm.bias)
    qkv = oracles.linear(np.pad(normed, [(0, 0), (0, 2), (0, 0), (0, 0)]), *near.qkv)
    heads = np.moveaxis(qkv.reshape(2, 6, 9, 3, 2, 3), 3, 0)
    mixed = oracles.neighborhood_attention(*heads, (3, 3), bias=near.table, dilation=2)
    want = x + oracles.linear(mixed[:, :4].reshape(x.shape), *near.output)
    jaxops.save(tmp_path / "block", block)
    assert_close(jax.jit(lambda block: block.attend(x))(jaxops.load(tmp_path / "block")), want)
