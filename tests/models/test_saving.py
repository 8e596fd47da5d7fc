import collections
import itertools
import json
import re
import tarfile

import jax
import numpy as np
import optax
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxops
from jaxops import models, nn
from jaxops._saving import kinds
from jaxops.models import Sam2
from tests.models import detectors, record_format1
from tests.models.scenes import RECORDED
from tests.support import assert_close

KEY = jax.random.key(0)
VIT = {"channels": 8, "depth": 2, "heads": 2, "patch_size": 2, "registers": 2, "gated": True}
SWIN = {"channels": 4, "depths": (2, 1), "heads": (1, 2), "window": 2, "mlp_ratio": 2.3}


def drawn(make):
    """Random weights in the tree that `make` gives, with nothing compiled."""
    rng = np.random.RandomState(0)  # Its stream never changes.
    return jax.tree.map(
        lambda x: rng.standard_normal(x.shape).astype(x.dtype), jax.eval_shape(make)
    )


def block(**options):
    return nn.WindowBlock.init(KEY, 4, heads=2, window=2, **options)


def later_kinds():
    """What format 1 did not have."""
    dinov2 = models.Dinov2.init(KEY, image_size=4, antialias=True, dropout=0.1, **VIT)
    return {
        "dinov2": jax.tree.map(lambda x: x.astype("bfloat16"), dinov2),
        "dinov3s": jax.vmap(lambda key: models.Dinov3.init(key, **VIT))(jax.random.split(KEY)),
        "backbone": models.Swin.init(KEY, backbone_stages=[1], int8=True, **SWIN),
        "conv": nn.Conv2d.init(KEY, 2, 2, 3, padding=[[1, 2], [0, 1]], dilation=(2, 1)),
        "norm": nn.GroupNorm.init(KEY, 4, groups=2, bias=False),
    }


@pytest.fixture(scope="module")
def format1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format1")
    with tarfile.open(RECORDED / "format1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with np.load(folder / "facts.npz") as facts:
        return jaxops.load(folder / "models.safetensors"), dict(facts)


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def description(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["model"]


def test_every_kind_comes_back_bit_for_bit_under_public_names(path, format1):
    every = format1[0] | drawn(later_kinds) | {"image_encoder": format1[0]["sam2"].image_encoder}
    every["near"] = drawn(lambda: nn.NeighborhoodAttention.init(KEY, 4, heads=2, kernel_size=(3,)))
    every["detectors"] = [detectors.small(kind) for kind in (models.GroundingDino, models.RfDetr)]
    assert "float8_e4m3fn" in {np.asarray(x).dtype.name for x in jax.tree.leaves(every)}
    jaxops.save(path, every)
    assert_same(jaxops.load(path), every)
    names = set(re.findall(r'"(?:block|model)": \["([\w.]+)"', description(path)))
    assert names == {*kinds.BLOCKS, *kinds.MODELS}
    assert {name.split(".")[0] for name in names} <= {*nn.__all__, *models.__all__}
    assert '"pytree"' not in description(path)


def test_format_2_is_as_it_was_recorded(path, format1):
    """A change here breaks users' files. Each model's tensors are also pinned by its checkpoint."""
    every = {name: format1[0][name] for name in ("sam2", "naf")} | drawn(later_kinds)
    jaxops.save(path, every)
    assert json.loads(description(path)) == json.loads((RECORDED / "format2.json").read_text())


def test_format_1_keeps_every_weight_in_its_order(format1):
    """Only the fixed tables have left the leaves, and DINOv2's two of positions are now one."""
    loaded, facts = format1
    assert loaded["step"] == 1500 and loaded["swin"].labels == ("cat", '猫"')
    gone = dict.fromkeys(("sam2", "int8", "dinov2"), 2) | {
        "sam2.0": 5,
        "parts": 1,
        "naf": 1,
        "nafs": 1,
    }
    for name in set(loaded) - {"step"}:
        now, then = record_format1.fingerprints(loaded[name]), facts[f"leaves/{name}"].tolist()
        kept = [x for x in now if x in then]
        assert len(now) - len(kept) == (name == "dinov2"), name
        remaining = iter(then)
        assert all(x in remaining for x in kept) and len(then) - len(kept) == gone.get(name, 0), (
            name
        )


def test_format_1_from_before_int8(path):
    with tarfile.open(RECORDED / "format1.tar.xz") as archive:
        data = archive.extractfile("models.safetensors").read()
    # Spaces keep the header's length.
    field = rb", \"int8\": false"
    assert field in data
    path.write_bytes(data.replace(field, b" " * len(field)))
    assert jaxops.load(path)["sam2"].settings["int8"] is False


def test_moments_in_format_1_still_match_their_model(path):
    def naf(name):
        return {"Naf": {"branches": {"tuple": []}, "periods": {"tensor": f"model.{name}.periods"}}}

    model = json.dumps({"dict": {"mu": naf("mu"), "naf": naf("naf")}})
    tensors = {"model.mu.periods": np.zeros(2, "f4"), "model.naf.periods": np.float32([1, 10])}
    save_file(tensors, path, {"jaxops_format": "1", "model": model})
    loaded = jaxops.load(path)
    assert jax.tree.structure(loaded["mu"]) == jax.tree.structure(loaded["naf"])
    assert loaded["naf"].periods.array.tolist() == [1, 10]


@pytest.mark.any_jax
@pytest.mark.parametrize("name", record_format1.CALLS)
def test_format_1_gives_the_results_that_it_gave(format1, name):
    loaded, facts = format1
    want = [facts[key] for key in sorted(facts) if key.startswith(f"results/{name}/")]
    got = jax.tree.leaves(jax.jit(record_format1.CALLS[name])(loaded[name]))
    assert_close(got, want, 2e-2 if name == "int8" else 1e-4)  # A code may flip.


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(0.1, 9)),
        optax.MultiSteps(optax.adafactor(0.1, min_dim_size_to_factor=2), 2),
        optax.masked(optax.adam(0.1), lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
    ],
    ids=["adamw", "adafactor", "masked"],
)
def test_an_optax_state_is_restored_against_a_template(path, optimizer):
    net = {0: drawn(lambda: models.Swin.init(KEY, **SWIN)), 1: drawn(block)}
    template, state = jax.eval_shape(optimizer.init, net), drawn(lambda: optimizer.init(net))
    jaxops.save(path, {"net": net, "state": state})
    assert "optax" not in description(path)
    assert_same(jaxops.load(path, like={"state": template}), {"net": net, "state": state})
    bare = jaxops.load(path)
    assert_same(bare["net"], net)
    assert isinstance(bare["state"], dict)


def test_a_template_that_does_not_fit(path):
    net = drawn(block)
    jaxops.save(path, {"state": optax.adam(0.1).init(net)})
    wider = drawn(lambda: block(mlp_ratio=2))
    for like, message in (
        ({"state": optax.sgd(0.1, 0.9).init(net)}, r"`model.state.0` has \['count', 'mu', 'nu'\]"),
        (
            {"state": optax.adam(0.1).init(wider)},
            r"`model.state.0.mu.up.weight` has shape \(4, 16\)",
        ),
        ({"other": 1}, "has no `model.other`"),
    ):
        with pytest.raises(ValueError, match=f"does not fit `like`: it.* {message}"):
            jaxops.load(path, like=like)


def test_a_model_that_its_settings_no_longer_make(path, sam):
    odd = nn.with_int8(sam)  # In its decoder too.
    with pytest.warns(UserWarning, match="pass a model of this form as `like`"):
        jaxops.save(path, odd)
    with_other_tables = jax.eval_shape(lambda: nn.with_int8(Sam2.init(KEY, **sam.settings)))
    assert_same(jaxops.load(path, like=with_other_tables), odd)


def test_random_keys_and_keys_of_both_types(path):
    pair = collections.namedtuple("Pair", "a b")(1, 2)
    jaxops.save(path, {"1": jax.random.key(3, impl="rbg"), 1: "one", 0: pair})
    loaded = jaxops.load(path, like={0: pair})
    assert (list(loaded), loaded[1], loaded[0].b) == (["1", 1, 0], "one", 2)
    assert loaded["1"] == jax.random.key(3, impl="rbg")
    jaxops.save(path, ordered := collections.OrderedDict({1: "a", "1": "b"}))
    assert jaxops.load(path, like=ordered) == ordered


def test_plain_values_and_awkward_keys(path):
    tree = {
        "a.b": np.arange(3, dtype="i4"),
        "a": {"b": np.float32(2), "tensor": "text", "": ()},
        "__metadata__": [np.ones((2, 3), bool).T, np.zeros((0, 2), "f2"), None, True, 7, np.inf],
        "wide": np.array([2**40 + 1]),
    }
    jaxops.save(str(path), tree)
    assert_same(jaxops.load(str(path)), tree)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: drawn(lambda: [block().pack()]), "`model.0` is a PackedWindowBlock"),
        (lambda: {"z": np.ones(1, "c8")}, "`model.z` has dtype complex64"),
        (lambda: {1.5: np.ones(1)}, "strings or integers"),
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
        ("3", '{"tensor": "x"}', "format version '3'"),
        ("2", '{"block": ["os.system", {}]}', "holds a os.system"),
        ("2", '{"model": ["Naf", {"blocks": 0}, "x"]}', "it has no 'x.image_encoder"),
        ("2", '{"model": ["Swin", {"later": 0}, "x"]}', "later release: Swin has no setting"),
        (None, '{"tensor": "x"}', "not written by `jaxops.save`"),
        ("1", None, "from_pretrained"),
        ("1", '{"tensor": "y"}', "it has no 'y'"),
        ("1", "null", "x is not expected"),
        ("1", '{"Popen": {}}', "holds a Popen"),
        ("1", '{"Linear": {"bias": {"tensor": "x"}}}', "weight"),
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
    assert len(unused) == 3 and all("positional_e" in name for name in unused)  # Two are fixed.
    assert_close([after[name] for name in unused], [before[name] for name in unused], 0)


def test_sam2_refuses_another_base(video_checkpoint, small_checkpoint, tmp_path):
    for own, base in itertools.permutations((small_checkpoint, video_checkpoint)):
        with pytest.raises(ValueError, match="other layers or sizes"):
            Sam2.from_pretrained(own).save_pretrained(tmp_path, base=base)
    assert not list(tmp_path.iterdir())
