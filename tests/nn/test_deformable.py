import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import nn, ops
from jaxops.models import deformable_layers
from tests.support import TOLERANCE, assert_close, custom_calls

LEVELS, KEY = ((4, 6), (2, 3)), jax.random.key(0)
SIZES = {"heads": 4, "levels": 2, "points": (2, 1)}
rng = np.random.default_rng(0)
QUERY, SOURCE = rng.standard_normal((2, 5, 8), "f4"), rng.standard_normal((2, 30, 8), "f4")
BOXES = rng.uniform(0.2, 0.8, (2, 5, 1, 4)).astype("f4")


def shaken(block):
    """A new block samples where there are kinks, and ignores its queries."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: x + 0.2 * rng.standard_normal(x.shape, "f4"), block)


def test_the_standard_initialisation():
    block = nn.DeformableAttention.init(KEY, 8, **SIZES)
    locations, weights = block.sampled_points(QUERY[0], np.zeros((5, 1, 2), "f4"), LEVELS)
    steps = np.array([[1 / 6, 1 / 4], [2 / 6, 2 / 4], [1 / 3, 1 / 2]])
    directions = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    np.testing.assert_allclose(locations[0], directions[:, None] * steps, atol=1e-6)
    np.testing.assert_allclose(weights, 1 / 3, rtol=1e-6)
    assert 0.5 < np.abs(block.value.weight).max() <= (6 / 16) ** 0.5


def test_a_call_is_the_value_projection_and_one_fused_op():
    block = shaken(nn.DeformableAttention.init(KEY, 8, **SIZES, offset_scale=0.8))
    call = jax.jit(lambda block: block(QUERY, SOURCE, BOXES, LEVELS, implementation="native"))
    text = call.lower(block).compile().as_text()
    assert custom_calls(text, "linear") == custom_calls(text, "fused_deformable_attention") == 1
    assert text.count("custom_call_target") == 2
    value = block.value(SOURCE).reshape(2, 30, 4, 2)
    points = block.sampled_points(QUERY, BOXES, LEVELS)
    samples = ops.deformable_attention(value, LEVELS, *points, points_per_level=(2, 1))
    assert_close(call(block), block.output(samples.reshape(2, 5, 8)))


def test_padding_may_hold_anything():
    block, keep = shaken(nn.DeformableAttention.init(KEY, 8, **SIZES)), np.arange(30) % 3 > 0
    spoiled = np.where(keep[:, None], SOURCE, np.nan)
    got = block(QUERY, spoiled, BOXES, LEVELS, source_mask=keep)
    np.testing.assert_array_equal(got, block(QUERY, SOURCE, BOXES, LEVELS, source_mask=keep))
    assert not np.allclose(got, block(QUERY, SOURCE, BOXES, LEVELS))


def test_layers_train_under_vmap():
    def init(key):
        encoder = nn.DeformableEncoderLayer.init(key, 8, **SIZES)
        return encoder, nn.DeformableDecoderLayer.init(key, 8, hidden=12, **SIZES)

    def loss(layers, implementation, dtype="float32"):
        query, source = QUERY.astype(dtype), SOURCE.astype(dtype)
        options = {"level_shapes": LEVELS, "implementation": implementation}
        source = layers[0](source, nn.encoder_reference_points(LEVELS), position=SOURCE, **options)
        out = layers[1](query, source, BOXES, position=QUERY[0], **options)
        assert out.dtype == dtype
        return (out * QUERY).sum()

    members = shaken(jax.vmap(init)(jax.random.split(KEY, 3)))
    gradient = jax.jit(jax.vmap(jax.value_and_grad(loss), (0, None)), static_argnums=1)
    (losses, got), (_, want) = gradient(members, "native"), gradient(members, "reference")
    assert_close(*(np.concatenate([x.ravel() for x in jax.tree.leaves(g)]) for g in (got, want)))
    halved = jax.jit(jax.vmap(lambda layers: loss(layers, None, jnp.bfloat16)))(members)
    assert_close(halved, losses, TOLERANCE["bfloat16"])


def test_reference_points_by_hand():
    keep = np.r_[np.outer([1, 1, 1, 0], [1] * 3 + [0] * 3).ravel(), [1, 1, 0, 0, 0, 0]] > 0
    ratios = nn.valid_ratios(keep, LEVELS)
    np.testing.assert_allclose(ratios, [[1 / 2, 3 / 4], [2 / 3, 1 / 2]])
    points = nn.encoder_reference_points(LEVELS, ratios)
    # Row 1, column 2 of the first level lies at (5/6, 1/2) of the picture.
    np.testing.assert_allclose(points[8], [[5 / 12, 3 / 8], [5 / 9, 1 / 4]], rtol=1e-6)
    np.testing.assert_allclose(nn.encoder_reference_points(LEVELS)[-1], [[5 / 6, 3 / 4]] * 2)
    boxes = nn.decoder_reference_points(np.array([[0.6, 0.4, 0.3, 0.2]]), ratios)
    np.testing.assert_allclose(boxes, [[[0.3, 0.3, 0.15, 0.15], [0.4, 0.2, 0.2, 0.1]]], rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"source": SOURCE[..., :4]}, ValueError, r"`source` must be \[\*b, s, 8\]"),
        ({"source_mask": np.ones(30)}, TypeError, "`source_mask` must be bool"),
        ({"source_mask": np.ones(29, bool)}, ValueError, r"must be \[\*b, 30\], got \(29,\)"),
        ({"source_mask": np.ones((3, 30), bool)}, ValueError, r"but \(3,\) in `source_mask`"),
        ({"reference_points": BOXES[..., :3]}, ValueError, r"2 or 4 coordinates, got \(1, 3\)"),
        ({"level_shapes": ((5, 6),)}, ValueError, "must have 1 values, one a level, got 2"),
    ],
)
def test_refusals(changes, error, message):
    arguments = {"source": SOURCE, "reference_points": BOXES, "level_shapes": LEVELS}
    with pytest.raises(error, match=message):
        nn.DeformableAttention.init(KEY, 8, **SIZES)(QUERY, **arguments | changes)


@pytest.mark.parametrize("shape", [(5, 3, 2), (5, 2, 3), (1, 5, 2), (5, 2)])
def test_sampled_points_refuses_wrong_references(shape):
    block = nn.DeformableAttention.init(KEY, 8, **SIZES | {"points": np.array([2, 1])})
    with pytest.raises(ValueError, match="`reference_points`"):
        block.sampled_points(QUERY[0], np.ones(shape), LEVELS)


def test_refusals_of_layers_and_their_loader():
    with pytest.raises(ValueError, match="`heads` must divide the 10 channels, got 4"):
        nn.DeformableEncoderLayer.init(KEY, 10, **SIZES)
    layer = nn.DeformableDecoderLayer.init(KEY, 8, **SIZES)
    with pytest.raises(ValueError, match="takes no `text`"):
        layer(QUERY, SOURCE, BOXES, LEVELS, text=QUERY)
    with pytest.raises(ValueError, match="needs `text`"):
        dataclasses.replace(layer, text_attention=layer.self_attention)(
            QUERY, SOURCE, BOXES, LEVELS
        )
    with pytest.raises(ValueError, match=r"`model_type` must be one of .* got 'detr'"):
        deformable_layers({}, {"model_type": "detr"})
    config = {"model_type": "mask2former", "encoder_layers": 1, "feature_size": 8}
    with pytest.raises(ValueError, match="lacks `num_attention_heads`"):
        deformable_layers({}, config)
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.value_proj\.weight is missing"):
        deformable_layers({}, config | {"num_attention_heads": 2, "encoder_feedforward_dim": 4})
