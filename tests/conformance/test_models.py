"""What every block and model must do, as every op does."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import models, nn
from tests.conformance import programs
from tests.conformance.test_sharding import make_mesh
from tests.models import detectors
from tests.support import assert_close, export_with_symbolic_batch

KEY, LEVELS = jax.random.key(0), ((4, 6), (2, 3))
DEFORMABLE = {"heads": 2, "levels": 2, "points": 2}


@dataclasses.dataclass
class Subject:
    """`call` takes the weights and then a batch of each of `shapes`. `make` may be a fixture."""

    make: Callable | str
    shapes: list
    call: Callable = lambda model, *arrays: model(*arrays)


def window(channels=8, **options):
    return lambda: nn.WindowBlock.init(KEY, channels, heads=2, window=4, **options)


def dropping(block, x):
    return block(x, key=KEY)


def deformable(kind, *shapes, position=False):
    def call(block, *arrays):
        *maps, references = arrays
        more = {"position": block.mlp_norm.bias[None].astype(maps[0].dtype)} if position else {}
        return block(*maps, jax.nn.sigmoid(references.astype("f4")), LEVELS, **more)

    return Subject(lambda: kind.init(KEY, 8, **DEFORMABLE), shapes, call)


def unet(kind):
    return lambda: models.WindowUNet.init(KEY, 4, 4, channels=(8, 8), heads=(1, 1), kind=kind)


def conditioning(naf, image, features, voxels):
    guide = naf.encode(image, 8)
    voxels = (voxels > 0).astype("i4")
    coarse = models.pixal3d_conditioning(naf, guide, features, voxels, 2, image_side=36)
    return naf.upsample(guide, features), coarse


def segmenting(sam, pixels, points, mask):
    features = sam.encode(pixels)
    return sam.decode(features, points, multimask=True), sam.decode(features, mask=mask)


def tracking(sam, fine, medium, coarse, click):
    def follow(features, click):
        state, _ = sam.track(sam.track_state(32), features, 0, click)
        return sam.track(state, features, 1)[1]

    return jax.vmap(follow)(models.Sam2Features(fine, medium, coarse), click)


def kit():
    rates = {"dropout": 0.2, "attention_dropout": 0.2, "drop_rate": 0.2}
    return {
        "conv": nn.Conv2d.init(KEY, 4, 8, 3, padding="SAME", dilation=2),
        "norm": nn.GroupNorm.init(KEY, 8, groups=2),
        "block": nn.TransformerBlock.init(KEY, 8, heads=2, gated=True, layer_scale=0.5, **rates),
        "near": nn.TransformerBlock.init(KEY, 8, heads=2, kernel_size=(2, 2), dilation=2),
        "across": nn.MultiHeadAttention.init(KEY, 8, heads=2, bias=False),
    }


def with_kit(kit, x, source):
    tokens, _ = nn.flatten_pyramid([kit["near"](kit["norm"](kit["conv"](x)))])
    tokens = kit["block"](tokens, is_causal=True, key=KEY)
    return kit["across"](tokens, source, residual=tokens)


def grounding(detector, pixels, noise):
    ids = jnp.where(noise > 0.5, 1012, 200)
    out = detector(pixels, ids, pixel_mask=jnp.ones_like(pixels[..., 0], bool))
    return out.logits, out.boxes


def detecting(detector, pixels):
    out = detector(pixels, training=True)
    return out.logits, out.boxes, out.proposal_boxes


VIT = {"channels": 8, "depth": 1, "heads": 2, "patch_size": 2}
SWIN = {
    "channels": 4,
    "depths": (2, 1),
    "heads": (2, 2),
    "window": 2,
    "patch_size": 2,
    "classes": 2,
}
SUBJECTS = {
    "kit": Subject(kit, [(3, 4, 4), (5, 8)], with_kit),
    "swin-block": Subject(window(shift=1, drop_rate=0.5), [(5, 6, 8)], dropping),
    "packed-block": Subject(lambda: window(kind="l2", merge_to=4)().pack(), [(6, 6, 8)]),
    "pooling-block": Subject(
        window(kind="hiera", pool_to=12, drop_rate=0.5), [(6, 6, 8)], dropping
    ),
    "deformable": deformable(nn.DeformableAttention, (5, 8), (30, 8), (5, 2, 4)),
    "encoder-layer": deformable(nn.DeformableEncoderLayer, (30, 8), (30, 1, 2), position=True),
    "decoder-layer": deformable(
        nn.DeformableDecoderLayer, (5, 8), (30, 8), (5, 1, 2), position=True
    ),
    "l2-net": Subject(unet("l2"), [(7, 6, 4)]),
    "fp8-net": Subject(unet("fp8"), [(7, 6, 4)]),
    "swin": Subject(lambda: models.Swin.init(KEY, **SWIN), [(9, 10, 3)]),
    "dinov2": Subject(lambda: models.Dinov2.init(KEY, image_size=6, **VIT), [(6, 8, 3)]),
    "dinov3": Subject(lambda: models.Dinov3.init(KEY, registers=2, **VIT), [(6, 8, 3)]),
    "naf": Subject(
        lambda: models.Naf.init(KEY, channels=16, heads=2, blocks=1, kernel_size=3),
        [(36, 36, 3), (3, 4, 6), (5, 3)],
        conditioning,
    ),
    "grounding-dino": Subject(
        lambda: models.GroundingDino.init(KEY, **detectors.GROUNDING),
        [(24, 28, 3), (5,)],
        grounding,
    ),
    "rf-detr": Subject(lambda: models.RfDetr.init(KEY, **detectors.RF), [(8, 12, 3)], detecting),
    "sam2": Subject("sam", [(64, 32, 3), (6, 1, 2), (16, 8)], segmenting),
    "sam2-video": Subject("sam", [(8, 8, 16), (4, 4, 32), (2, 2, 128), (1, 2)], tracking),
}


@pytest.fixture(scope="module", params=SUBJECTS)
def subject(request):
    """The call, the weights, a batch of 6, and its result."""
    subject, rng = SUBJECTS[request.param], np.random.default_rng(0)
    if isinstance(subject.make, str):
        model = request.getfixturevalue(subject.make)
    else:
        shapes = jax.eval_shape(subject.make)
        model = jax.tree.map(lambda x: 0.1 + rng.standard_normal(x.shape, "f4") / 4, shapes)
    arrays = [rng.standard_normal((6, *shape), "f4") for shape in subject.shapes]
    return subject.call, model, arrays, jax.jit(subject.call)(model, *arrays)


def gradient_of(call, count):
    def loss(*arguments):
        return sum(jnp.sin(x.astype("f4")).sum() for x in jax.tree.leaves(call(*arguments)))

    return jax.grad(loss, range(count))


def test_every_block_and_model_is_a_subject():
    callable_names = {
        name
        for module in (nn, models)
        for name in module.__all__
        if isinstance(kind := getattr(module, name), type)
        and {"__call__", "encode"} & set(dir(kind))
    }
    made = {"Sam2"}

    def note(node):
        made.add(type(node).__name__)

    for subject in SUBJECTS.values():
        if callable(subject.make):
            jax.tree.leaves(jax.eval_shape(subject.make), is_leaf=note)
    assert callable_names <= made


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_dropout_keeps_a_batch_sharded(mode):
    block, x = jax.jit(kit)()["block"], np.random.default_rng(0).standard_normal((4, 5, 8), "f4")
    want = jax.jit(dropping)(block, x)
    with jax.set_mesh(make_mesh(mode, (2,))):
        arguments = jax.device_put(block, jax.P()), jax.device_put(x, jax.P("d"))
        compiled = jax.jit(dropping).lower(*arguments).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*arguments), want)


def test_a_symbolic_batch(subject):
    call, model, arrays, want = subject
    exported = export_with_symbolic_batch(call, [model, *arrays], [False] + [True] * len(arrays))
    for size in (6, 1):
        got = exported.call(model, *(x[:size] for x in arrays))
        assert_close(got, jax.tree.map(lambda x, size=size: np.asarray(x)[:size], want), 1e-4)


def test_half_precision_gradients_under_strict_promotion(subject):
    call, model, arrays, _ = subject
    halves = [x.astype(jnp.bfloat16) for x in arrays]
    with programs.strict_promotion():
        lowered = jax.jit(gradient_of(call, 1 + len(arrays))).lower(model, *halves)
    assert not programs.narrow_sums(lowered)


def shard_every_weight(model, mesh):
    """Along its first even axis, as FSDP does."""

    def place(x):
        axes = [axis for axis, size in enumerate(x.shape) if size % 2 == 0][:1]
        spec = jax.P(*("d" if axis in axes else None for axis in range(x.ndim)))
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    return jax.tree.map(place, model)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_sharded_weights(subject, mode):
    call, model, arrays, want = subject
    mesh = make_mesh(mode, (2,))
    sharded = shard_every_weight(model, mesh)
    with jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, jax.P("d"))
        assert_close(jax.jit(call)(sharded, *arrays), want, 1e-4)
        if mode == "explicit":  # Types then hold shardings, so a gradient could fail to trace.
            (gradient,) = jax.eval_shape(gradient_of(call, 1), sharded, *arrays)
            for got, weight in zip(*map(jax.tree.leaves, (gradient, sharded)), strict=True):
                assert got.sharding.spec == weight.sharding.spec


def test_a_gradient_traces_under_shard_map(subject):
    """Types there say which arrays differ between the devices, and must agree."""
    call, model, arrays, _ = subject
    with jax.set_mesh(make_mesh("explicit", (2,))):
        specs = (jax.P(), *[jax.P("d")] * len(arrays))
        manual = jax.shard_map(call, in_specs=specs, out_specs=jax.P("d"))
        (got,) = jax.eval_shape(gradient_of(manual, 1), model, *jax.device_put(arrays, jax.P("d")))
    assert [x.shape for x in jax.tree.leaves(got)] == [x.shape for x in jax.tree.leaves(model)]


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_sharded_weights_in_an_eager_call_with_no_mesh_set(implementation):
    block, x = jax.jit(window(shift=1))(), np.ones((2, 5, 6, 8), "f4").cumsum(-1)
    with jaxops.default_implementation(implementation):
        assert_close(shard_every_weight(block, make_mesh("explicit", (2,)))(x), block(x))
