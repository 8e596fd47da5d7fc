import sys
from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxops
from jaxops.models import Naf, pixal3d_conditioning, project_voxels
from tests.ops import oracles
from tests.support import assert_close, check_sharded_model, custom_calls

RNG = np.random.default_rng(0)
IMAGE, FEATURES = RNG.random((2, 20, 20, 3), "f4"), RNG.standard_normal((2, 5, 4, 7), "f4")
UV = RNG.random((2, 9, 2), "f4")


@pytest.fixture(scope="module")
def naf():
    return jax.jit(partial(Naf.init, channels=16, heads=2, blocks=1, kernel_size=3))(
        jax.random.key(0)
    )


def test_sampling_equals_upsampling_and_a_guide_is_reused(naf):
    guide = naf.encode(IMAGE, (13, 16))
    dense = np.asarray(naf.upsample(guide, FEATURES))
    assert dense.shape == (2, 13, 16, 7)
    want = oracles.bilinear(dense[..., None, :], UV)[..., 0, :]
    assert_close(naf.sample(IMAGE, FEATURES, UV, (13, 16)), want)
    assert_close(naf.upsample(IMAGE, FEATURES, (13, 16), implementation="reference"), dense)
    text = jax.jit(Naf.sample).lower(naf, guide, FEATURES, UV).compile().as_text()
    assert [custom_calls(text, op) for op in ("conv2d", "neighborhood_sample")] == [0, 1]
    half = naf.upsample(guide, FEATURES.astype(jnp.bfloat16))
    assert half.dtype == "bfloat16"
    assert_close(half, dense, 2e-2)


def test_gradients_reach_every_weight(naf):
    gradient = jax.jit(jax.grad(lambda naf: jnp.square(naf.sample(IMAGE, FEATURES, UV, 10)).sum()))(
        naf
    )
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(gradient))


def test_the_worked_projection():
    voxels = np.array([[48, 16, 40]])
    np.testing.assert_allclose(project_voxels(voxels, 64, 1024), [[0.799242, 0.781136]], atol=1e-5)
    # At 90 degrees the focal length is 1/2, and this corner is at (1/4, -1/4, 1/4).
    camera = {"fov": 90, "mesh_scale": 2, "distance": np.array([0.75, 1.25])}
    got = project_voxels(np.array([[[1, 0, 1]]] * 2), 2, 4, **camera)
    np.testing.assert_allclose(got[:, 0], [[0.875, 0.875], [0.75, 0.75]], atol=1e-6)


@pytest.mark.parametrize("fov", [0.857, np.pi, 0, -40, 180, np.nan, np.array([40, 0.7])])
def test_a_field_of_view_that_cannot_be_degrees(fov):
    project = partial(project_voxels, np.zeros((2, 1, 3), int), 64, 1024)
    with pytest.raises(ValueError, match=r"`fov` must be in degrees.*np\.degrees"):
        project(fov=fov)
    assert np.isnan(jax.jit(project)(fov=fov)[-1]).all()


def test_the_conditioning_is_both_samples(naf):
    voxels = RNG.integers(8, size=(2, 30, 3))
    uv = np.asarray(project_voxels(voxels, 8, 20))
    assert ((uv < 0) | (uv > 1)).any()
    coarse = oracles.bilinear(FEATURES[..., None, :], uv)[..., 0, :]
    want = np.concatenate([coarse, naf.sample(IMAGE, FEATURES, uv, (13, 16))], -1)
    assert_close(pixal3d_conditioning(naf, IMAGE, FEATURES, voxels, 8, (13, 16)), want)
    guide = naf.encode(IMAGE, (13, 16))
    assert_close(pixal3d_conditioning(naf, guide, FEATURES, voxels, 8, image_side=20), want)
    with pytest.raises(ValueError, match="pass `image_side`"):
        pixal3d_conditioning(naf, guide, FEATURES, voxels, 8)


def test_a_sharded_batch(naf):
    def run(image, features, voxels):
        guide = naf.encode(image, (4, 4))  # Small enough that the image is resized first.
        conditioning = pixal3d_conditioning(naf, guide, features[:, :3], voxels, 8, image_side=20)
        return naf.upsample(guide, features[:, :3]), conditioning

    check_sharded_model(run, IMAGE, FEATURES, RNG.integers(8, size=(2, 5, 3)))


def test_a_file_is_the_official_layout_with_metadata(naf, tmp_path):
    naf.save(tmp_path / "saved")
    loaded = Naf.from_pretrained(tmp_path / "saved")
    assert jax.tree.structure(loaded) == jax.tree.structure(naf)
    assert_close(loaded, naf, 0)

    tensors = load_file(tmp_path / "saved")
    kernel = tensors["image_encoder.sem_encoder.1.conv2.weight"]
    assert_close(kernel.transpose(2, 3, 1, 0), naf.branches[1][2].convolution.kernel, 0)
    save_file(
        tensors, tmp_path / "one", {"jaxops_format": "1", "kernel_size": "5", "border": "zero"}
    )
    loaded = Naf.from_pretrained(tmp_path / "one")
    assert (loaded.kernel_size, loaded.border, loaded.heads) == (5, "zero", 2)

    bundle = {f"naf.{name}": x for name, x in tensors.items()} | {"dino.x": np.zeros(3)}
    save_file(bundle, tmp_path / "bundle")
    loaded = Naf.from_pretrained(tmp_path / "bundle")
    assert (loaded.kernel_size, loaded.border) == (9, "shift")
    assert_close(loaded, naf, 0)


def test_an_official_file_takes_options_which_a_saved_one_keeps(naf, tmp_path):
    naf.save(tmp_path / "official")
    save_file(load_file(tmp_path / "official"), tmp_path / "official")
    loaded = Naf.from_pretrained(tmp_path / "official", kernel_size=3, heads=1)
    assert not np.allclose(loaded.upsample(IMAGE, FEATURES, 10), naf.upsample(IMAGE, FEATURES, 10))
    loaded.save(tmp_path / "saved")
    jaxops.save(tmp_path / "tree", loaded)
    for again in (Naf.from_pretrained(tmp_path / "saved"), jaxops.load(tmp_path / "tree")):
        assert (again.kernel_size, again.heads) == (3, 1)
    for options, message in [({"heads": 3}, "heads"), ({"kernel_size": 4}, "must be odd")]:
        with pytest.raises(ValueError, match=message):
            Naf.from_pretrained(tmp_path / "official", **options)


@pytest.mark.parametrize(("version", "is_read"), [("2.6.0", 0), ("2.9.1+cpu", 0), ("2.10.0", 1)])
def test_a_pickle_needs_a_torch_that_reads_it_safely(tmp_path, monkeypatch, version, is_read):
    torch = Mock(__version__=version, load=Mock(return_value={}))
    monkeypatch.setitem(sys.modules, "torch", torch)
    (tmp_path / "a.pth").write_bytes(b"PK\x03\x04")
    message = "is not NAF" if is_read else r"Upgrade to torch 2\.10"
    with pytest.raises((ImportError, ValueError), match=message):
        Naf.from_pretrained(tmp_path / "a.pth")
    assert torch.load.call_count == is_read


def test_faulty_files(naf, tmp_path):
    naf.save(path := tmp_path / "naf")
    tensors, whole = load_file(path), path.read_bytes()
    fewer = {
        name: x for name, x in tensors.items() if not name.endswith("sem_encoder.1.norm1.bias")
    }
    for contents, metadata, message in [
        (fewer, None, r"sem_encoder\.1\.norm1\.bias is missing"),
        ({"weight": np.zeros(3)}, None, "is not NAF"),
        (tensors, {"jaxops_format": "3"}, "format version '3'"),
        (tensors, {"jaxops_format": "2", "kernel_size": "3", "border": "zero"}, "no `heads`"),
        (tensors | {"image_encoder.rope.periods": np.float32([1, np.nan])}, None, "NaN.*periods"),
        (tensors, {"jaxops_format": "1", "kernel_size": "4", "border": "zero"}, "must be odd"),
    ]:
        save_file(contents, path, metadata)
        with pytest.raises(ValueError, match=message):
            Naf.from_pretrained(path)
    for damaged in (whole[:-1], b"", b"<html>"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is cut off, damaged"):
            Naf.from_pretrained(path)
    with pytest.raises(FileNotFoundError, match="is not a file"):
        Naf.from_pretrained(tmp_path)


def test_refusals(naf):
    with pytest.raises(TypeError, match=r"`image` must be .* got uint8"):
        naf.encode(IMAGE.astype("u1"))
    with pytest.raises(ValueError, match=r"encoded for `size` \(13, 16\), not \(8, 8\)"):
        naf.upsample(naf.encode(IMAGE, (13, 16)), FEATURES, 8)
    with pytest.raises(ValueError, match=r"from \(3, 3\) to \(13, 16\); got \(2, 2, 4, 7\)"):
        naf.upsample(IMAGE, FEATURES[:, :2], (13, 16))
    with pytest.raises(ValueError, match="a multiple of 16 and of 12, got 32"):
        Naf.init(jax.random.key(0), channels=32, heads=3)
