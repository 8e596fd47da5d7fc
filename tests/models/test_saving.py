import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxops
from jaxops import nn
from jaxops.models import Dinov2, Naf, Sam2, Swin, WindowUNet
from jaxops.models._saving import KINDS
from jaxops.models._swin import SwinMerge
from jaxops.nn._layers import Conv2d, LayerNorm, Linear
from tests.models.scenes import RECORDED
from tests.models.test_dinov2 import write_backbone

KEY = jax.random.key(0)


def drawn(make):
    """Random weights in the tree that `make` gives, with nothing compiled."""
    rng = np.random.RandomState(0)  # Its stream never changes.
    return jax.tree.map(
        lambda x: rng.standard_normal(x.shape).astype(x.dtype), jax.eval_shape(make)
    )


def block(**options):
    return nn.WindowBlock.init(KEY, 4, heads=2, window=2, **options)


def swin():
    norm, embedding = LayerNorm.init(4, 1e-5), Conv2d(jnp.ones((2, 2, 3, 4)), jnp.ones(4), 2, 0)
    merge = SwinMerge(LayerNorm.init(16, 1e-5), jnp.ones((16, 4)))
    stages = (block(shift=1),), (block(drop_rate=0.1),)
    return Swin(embedding, norm, stages, (merge,), norm, Linear.init(KEY, 4, 2), ("cat", '猫"'))


def small_models():
    sizes = {"heads": 2, "levels": 2, "points": 2, "hidden": 4}
    return {
        "fp8": WindowUNet.init(KEY, 3, 3, channels=(8, 8), heads=(1, 1), kind="fp8").to_fp8(),
        "swin": swin(),
        "naf": Naf.init(KEY, channels=16, heads=1, blocks=0, kernel_size=3, border="zero"),
        "layers": [
            nn.DeformableEncoderLayer.init(KEY, 4, **sizes),
            nn.DeformableDecoderLayer.init(KEY, 4, **sizes),
        ],
        "ensemble": jax.vmap(lambda _: block(kind="hiera", dtype="bfloat16"))(jnp.arange(2)),
    }


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_model_comes_back_bit_for_bit(path, tmp_path, video_checkpoint):
    write_backbone(tmp_path / "dino")
    loaded = Sam2.from_pretrained(video_checkpoint), Dinov2.from_pretrained(tmp_path / "dino")
    models = drawn(small_models), *loaded
    assert "float8_e4m3fn" in {x.dtype.name for x in jax.tree.leaves(models)}
    jaxops.save(path, models)
    assert_same(jaxops.load(path), models)
    with safe_open(path, "numpy") as file:
        assert [name for name in KINDS if f'"{name}"' not in file.metadata()["model"]] == []


def test_plain_values_and_awkward_keys(path):
    tree = {
        "a.b": np.arange(3, dtype="i4"),
        "a": {"b": np.float32(2), "tensor": "text", "": ()},
        "__metadata__": [np.ones((2, 3), bool).T, np.zeros((0, 2), "f2"), None, True, 7, np.inf],
        "wide": np.array([2**40 + 1]),
    }
    jaxops.save(str(path), tree)
    assert_same(jaxops.load(str(path)), tree)


def test_a_file_of_format_1_opens():
    models = jaxops.load(RECORDED / "models_v1.safetensors")
    assert_same(models, drawn(small_models))


def test_the_stored_names_are_those_of_format_1():
    """A later field has a default, which a file without it gets."""
    recorded = json.loads((RECORDED / "fields_v1.json").read_text())
    assert recorded.keys() == KINDS.keys()
    for name, stored in recorded.items():
        fields = dataclasses.fields(KINDS[name])
        assert [field.name for field in fields[: len(stored)]] == stored
        assert all(field.default is not dataclasses.MISSING for field in fields[len(stored) :])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: drawn(lambda: [block().pack()]), "`model.0` is a PackedWindowBlock"),
        (lambda: {"key": KEY}, "`model.key` has dtype key"),
        (lambda: {1: np.ones(1)}, "string keys"),
        (lambda: (len,), "is a builtin_function"),
    ],
)
def test_what_cannot_be_stored_leaves_the_file_alone(path, make, message):
    path.write_bytes(b"earlier")
    with pytest.raises(TypeError, match=message):
        jaxops.save(path, make())
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(
    ("version", "model", "message"),
    [
        ("2", '{"tensor": "x"}', "format version '2'"),
        (None, '{"tensor": "x"}', "not written by `jaxops.save`"),
        ("1", None, "from_pretrained"),
        ("1", '{"tensor": "y"}', "it has no 'y'"),
        ("1", "null", "x is not expected"),
        ("1", '{"Popen": {}}', "holds a Popen"),
        ("1", '{"Linear": {"weight": {"tensor": "x"}}}', "bias"),
        ("1", "[1]", "damaged"),
        pytest.param("1", "[" * 10**5, "damaged", id="deep"),
    ],
)
def test_a_faulty_file_is_named(path, version, model, message):
    metadata = {key: x for key, x in {"jaxops_format": version, "model": model}.items() if x}
    save_file({"x": np.ones(1, "f4")}, path, metadata)
    with pytest.raises(ValueError, match=message) as error:
        jaxops.load(path)
    assert str(path) in str(error.value)


def test_a_cut_off_file(path):
    jaxops.save(path, np.ones(9, "f4"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut off"):
        jaxops.load(path)


def test_sam2_saves_in_the_layout_of_transformers(video_checkpoint, tmp_path):
    sam = Sam2.from_pretrained(video_checkpoint)
    doubled = jax.tree.map(lambda x: 2 * np.asarray(x), sam)
    doubled.save_pretrained(tmp_path / "new/tuned", base=video_checkpoint)
    assert_same(Sam2.from_pretrained(tmp_path / "new/tuned"), doubled)
    before, after = (
        load_file(folder / "model.safetensors")
        for folder in (video_checkpoint, tmp_path / "new/tuned")
    )
    assert before.keys() == after.keys()
    unused = [name for name in before if not np.array_equal(after[name], 2 * before[name])]
    assert unused == ["no_memory_positional_encoding"]
    assert_same(after[unused[0]], before[unused[0]])


def test_sam2_refuses_another_base(video_checkpoint, small_checkpoint, tmp_path):
    with pytest.raises(ValueError, match="other layers or sizes"):
        Sam2.from_pretrained(small_checkpoint).save_pretrained(tmp_path, base=video_checkpoint)
    assert not list(tmp_path.iterdir())
