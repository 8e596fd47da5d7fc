import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from PIL import Image

import jaxops
from jaxops.media._pixels import to_pixels
from jaxops.models import Prompt, Sam2, Sam2Masks
from jaxops.models.sam2._pictures import to_masks
from tests.models import scenes
from tests.support import assert_close, custom_calls, relative_error

PIXELS, PROMPTS = scenes.small_inputs()
PICTURE = np.random.default_rng(0).integers(0, 256, (30, 50, 3), "uint8")


def recorded(file, label):
    with np.load(scenes.RECORDED / file) as values:
        return [values[name] for name in sorted(values) if name.startswith(f"{label}/")]


@pytest.fixture(scope="module")
def sam(small_checkpoint):
    return Sam2.from_pretrained(small_checkpoint)


@pytest.fixture(scope="module")
def features(sam):
    return sam.encode(PIXELS)


@pytest.mark.parametrize("implementation", ["native", "reference"])
def test_encode_equals_transformers(sam, implementation):
    assert_close(
        sam.encode(PIXELS, implementation=implementation), recorded("small.npz", "features")
    )
    lowered = jax.jit(lambda m, x: m.encode(x, implementation=implementation)).lower(sam, PIXELS)
    calls = [custom_calls(lowered.compile().as_text(), op) for op in ("window_block", "mlp")]
    assert calls == ([3, 4] if implementation == "native" else [0, 0])


@pytest.mark.parametrize("label", PROMPTS)
def test_decode_equals_transformers(sam, features, label):
    assert_close(sam.decode(features, **PROMPTS[label]), recorded("small.npz", label), 1e-4)


@pytest.mark.any_jax
def test_real_weights_equal_transformers():
    sam = Sam2.from_pretrained(scenes.TINY)
    got = jax.tree.map(scenes.sample, sam.encode(scenes.waves()))
    assert_close(got, recorded("tiny.npz", "features"), 1e-4)
    image, prompts = scenes.photos()["coffee"]
    results = sam.segment_objects(image, [Prompt(**prompt) for prompt in prompts])
    wanted = zip(recorded("tiny.npz", "masks"), recorded("tiny.npz", "scores"), strict=True)
    for result, (masks, scores) in zip(results, wanted, strict=True):
        assert scenes.iou(result.masks, masks) >= 0.99
        np.testing.assert_allclose(result.scores, scores, atol=0.01)

    compiled = jax.jit(Sam2.encode).lower(sam, scenes.waves()).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 250e6


def test_padding_changes_nothing(sam, features):
    points, labels = PROMPTS["points"].values()
    padded = (
        np.concatenate([np.full((2, 3, 5, 2), np.nan, "f4"), points], 2),
        np.concatenate([np.full((2, 3, 5), -1), labels], 2),
    )
    assert_close(sam.decode(features, *padded), sam.decode(features, points, labels))


def test_an_unstable_mask_gives_way_to_the_best_candidate(sam):
    singles = np.array([[1, 1, 1, -1], [1, 1, 0, -1], [-1, -1, -1, -1]], "f4")  # 0 is unsure.
    logits = np.stack([singles, singles + 10, singles + 20, singles + 30], 1).reshape(3, 4, 2, 2)
    scores = np.tile(np.array([0.9, 0.1, 0.5, 0.2], "f4"), (3, 1))
    chosen = jax.vmap(lambda every: sam.mask_decoder.choose(every, False))(
        Sam2Masks(logits, scores, np.ones(3))
    )
    assert chosen.logits[:, 0, 0, 0].tolist() == [1, 21, -1]
    np.testing.assert_allclose(chosen.scores[:, 0], [0.9, 0.5, 0.9])


def loss(sam, pixels, implementation=None):
    features = sam.encode(pixels, implementation=implementation)
    points = jnp.broadcast_to(jnp.array([[20.0, 30.0]]), (*pixels.shape[:-3], 1, 2))
    out = sam.decode(features, points, multimask=True, implementation=implementation)
    return jnp.square(out.logits).mean() + out.scores.mean() + out.object_score.mean()


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.any_jax
def test_gradients_equal_the_reference(sam):
    gradient = jax.jit(jax.grad(loss), static_argnums=2)
    got, want = (gradient(sam, PIXELS[0], choice) for choice in ("native", "reference"))
    assert np.abs(got.image_encoder.stem.background).max() > 0
    assert_close(flat(got), flat(want), 1e-4)


def test_int8_is_one_argument_and_survives_saving(sam, features, small_checkpoint, tmp_path):
    fast = Sam2.from_pretrained(small_checkpoint, int8=True)
    got = fast.encode(PIXELS)
    assert 1e-3 < relative_error(got.coarse, features.coarse) < 5e-2
    jaxops.save(tmp_path / "fast", fast)
    assert_close(jaxops.load(tmp_path / "fast").encode(PIXELS), got, 0)
    fast.save_pretrained(tmp_path / "folder", base=small_checkpoint)
    assert_close(Sam2.from_pretrained(tmp_path / "folder"), sam, 0)


def test_vmap_over_models(sam):
    other = jax.tree.map(lambda x: x * 0.9, sam)
    both = jax.tree.map(lambda a, b: jnp.stack([a, b]), sam, other)
    got = jax.jit(jax.vmap(loss, (0, None)))(both, PIXELS[0])
    assert_close(got, jnp.stack([jax.jit(loss)(model, PIXELS[0]) for model in (sam, other)]), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_of_images(sam, kind):
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices()[:2])
    inputs = jax.device_put((PIXELS, PROMPTS["box"]["box"]), NamedSharding(mesh, P("d")))
    placed = jax.device_put(sam, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        run = jax.jit(lambda m, x, box: m.decode(m.encode(x), box=box))
        compiled = run.lower(placed, *inputs).compile()
        assert_close(compiled(placed, *inputs), recorded("small.npz", "box"), 1e-4)
    assert "all-gather" not in compiled.as_text()


def test_bands_change_neither_features_nor_gradients(sam):
    pixels = np.concatenate([PIXELS, PIXELS[::-1]], 1)

    def run(band):
        def total(pixels):
            features = sam.image_encoder(pixels)
            return sum(jnp.square(x).mean() for x in jax.tree.leaves(features)), features

        with mock.patch("jaxops.models.sam2._encoder._BAND", band):
            return jax.jit(jax.grad(total, has_aux=True))(pixels)

    assert_close(run(16), run(32), 1e-4)  # Two bands, and none.


def test_half_precision_activations(sam):
    features = sam.encode(PIXELS.astype("float16"))
    out = sam.decode(features, **PROMPTS["candidates"])
    assert {x.dtype.name for x in jax.tree.leaves((features, out))} == {"float16"}
    assert_close(out, recorded("small.npz", "candidates"), 2e-2)


def test_empty_batches(sam):
    out = sam.decode(sam.encode(PIXELS[:0]), np.zeros((0, 1, 2)))
    assert out.logits.shape == (0, 1, 16, 16)


def test_segment_scales_prompts_and_sorts_masks(sam):
    encoded = sam.encode_image(PICTURE)
    result = sam.segment(encoded, [(25, 15), (0, 0)], [1, 0], (0, 15, 50, 30), multimask=True)
    want = sam.decode(
        encoded.features, [(32, 32), (0, 0)], [1, 0], box=(0, 32, 64, 64), multimask=True
    )
    order = np.argsort(-want.scores)
    assert_close((result.scores, result.logits), (want.scores[order], want.logits[order]))
    assert (result.masks.shape, result.masks.dtype) == ((3, 30, 50), bool)
    assert (sam.segment(PICTURE, [(9, 9)]).masks == sam.segment(encoded, [(9, 9)]).masks).all()


def test_segmenting_at_another_size(sam):
    encoded = sam.encode_image(PICTURE, size=32)
    assert_close(encoded.features, sam.encode(to_pixels(PICTURE, 32)), 0)
    want = sam.decode(encoded.features, [(16, 16)])
    for picture, options in ((PICTURE, {"size": 32}), (encoded, {})):
        result = sam.segment(picture, [(25, 15)], **options)
        assert result.masks.shape == (1, 30, 50)
        assert_close(result.logits, want.logits)
    assert sam.segment(encoded, mask=result.logits[0]).logits.shape == (1, 8, 8)
    with pytest.raises(ValueError, match="encoded at `size` 32, not 64"):
        sam.segment(encoded, [(25, 15)], size=64)
    with pytest.raises(ValueError, match="multiple of 32, got 100"):
        sam.segment_all(PICTURE, size=100)


def test_the_backbones_stages_make_the_features(sam):
    stages, encoder = sam.encode_stages(PIXELS), sam.image_encoder
    assert [x.shape[1:] for x in stages] == [(16, 16, 10), (8, 8, 20), (4, 4, 40), (2, 2, 80)]
    assert_close(encoder.reductions[1](encoder.laterals[1](stages[1])), sam.encode(PIXELS).medium)


def test_adamw_leaves_the_fourier_tables_alone(sam):
    optimizer = optax.adamw(0.1, weight_decay=1)

    @jax.jit
    def step(decoder):
        zeros, state = jax.tree.map(jnp.zeros_like, decoder), optimizer.init(decoder)
        return optax.apply_updates(decoder, optimizer.update(zeros, state, decoder)[0])

    tuned = dataclasses.replace(sam, mask_decoder=step(sam.mask_decoder))
    before, after = sam.state_dict(), tuned.state_dict()
    table, token = "shared_image_embedding.positional_embedding", "mask_decoder.iou_token.weight"
    assert_close(after[table], before[table], 0)
    assert_close(after[token], 0.9 * before[token])


def test_mask_prompts(sam):
    encoded = sam.encode_image(PICTURE)
    full = sam.segment(encoded, mask=np.ones((30, 50), bool))
    assert_close(full.logits, sam.decode(encoded.features, mask=np.full((16, 16), 10.0)).logits)
    again = sam.segment(encoded, mask=full.logits[0])
    assert_close(again.logits, sam.decode(encoded.features, mask=full.logits[0]).logits)


def test_earlier_logits_are_clamped_as_in_the_original(sam):
    encoded, logits = sam.encode_image(PICTURE), np.linspace(-61, 61, 256).reshape(16, 16)
    clamped, raw = (sam.decode(encoded.features, mask=x) for x in (logits.clip(-32, 32), logits))
    assert_close(sam.segment(encoded, mask=logits).logits, clamped.logits)
    assert not np.allclose(clamped.logits, raw.logits, atol=1e-4)


def test_a_detectors_boxes_are_clipped(sam):
    loose = [(-0.4, 3, 20, 9), (8, -5, 50.01, 31), (-np.inf, 0, 1e9, 30)]
    tight = [(0, 3, 20, 9), (8, 0, 50, 30), (0, 0, 50, 30)]
    got, want = (
        [each.logits for each in sam.segment_objects(PICTURE, [Prompt(box=box) for box in boxes])]
        for boxes in (loose, tight)
    )
    assert_close(got, want, 0)


def test_pillows_image_is_as_upright_as_its_file(sam, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        got, want = (sam.segment(x, [(45, 3)]).masks for x in (image, PICTURE))
    np.testing.assert_array_equal(got, want)


def test_further_clicks_and_pictures_compile_nothing(sam, caplog):
    sam.segment(PICTURE, [(1, 1)])
    with jax.log_compiles():
        encoded = sam.encode_image(PICTURE[:20])
        for count in range(1, 23):
            box = (0, 0, 9, 9) if count % 2 else None
            sam.segment(encoded, [(count, 5)] * count, box=box, multimask=count % 3 == 0)
        assert not caplog.records
        sam.segment(encoded, [(1, 1)] * 25)
        assert caplog.records


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (16, 16), (300, 5000)])
def test_masks_are_resized_bilinearly(size):
    logits = np.random.default_rng(0).standard_normal((2, 16, 16), "f4")
    want = np.asarray(jax.image.resize(logits, (2, *size), "linear", antialias=False))
    sure = np.abs(want) > 1e-4
    np.testing.assert_array_equal(to_masks(logits, size)[sure], want[sure] > 0)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "needs points, a box or a mask"),
        ({"points": [(50, 3)]}, r"\(50, 3\) is outside .* 50 wide and 30 high"),
        ({"points": [(np.nan, 3)]}, "outside"),
        ({"points": [(1, 2), (3, 4)], "labels": [1]}, "2 points but 1 labels"),
        ({"points": [(1, 2)], "labels": [2]}, "`labels` must be 1"),
        ({"points": (1, 2)}, r"`points` must be a list of \(x, y\), got shape \(2,\)"),
        ({"points": [(1, 2), (3,)]}, "`points` must be"),
        ({"box": (9, 0, 3, 5)}, "x0 < x1"),
        ({"box": (0, 0, np.nan, 5)}, "x0 < x1"),
        ({"box": (0, 30, 3, 31)}, "50 wide and 30 high"),
        ({"box": (-9, 0, -1, 5)}, "is outside the picture"),
        ({"mask": np.ones((3, 3), bool)}, r"\(30, 50\) .* got bool of shape \(3, 3\)"),
    ],
)
def test_bad_prompts(sam, prompt, message):
    with pytest.raises(ValueError, match=message):
        sam.segment(PICTURE, **prompt)


def test_bad_inputs(sam, features):
    with pytest.raises(TypeError, match=r"uint8 .* got float32"):
        sam.segment(PICTURE.astype("f4"), [(1, 1)])
    with pytest.raises(ValueError, match=r"got shape \(30, 50\)"):
        sam.segment(PICTURE[..., 0], [(1, 1)])
    with pytest.raises(ValueError, match="200 megapixels"):
        sam.segment(np.broadcast_to(np.uint8(0), (20_000, 10_001, 3)), [(1, 1)])
    with pytest.raises(ValueError, match=r"got \(3, 64, 64\)"):
        sam.encode(np.zeros((3, 64, 64), "f4"))
    with pytest.raises(ValueError, match=r"`labels` must have shape \(2, 4\).* has \(2, 3\)"):
        sam.decode(features, np.zeros((2, 4, 2)), np.ones((2, 3), int))
    with pytest.raises(dataclasses.FrozenInstanceError):
        sam.image_size = 32
