import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxops.models import Sam2
from tests.support import assert_close, run_python


@pytest.fixture
def folder(small_checkpoint, tmp_path):
    return shutil.copytree(small_checkpoint, tmp_path / "model")


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def test_faulty_tensors_are_all_named(folder):
    def spoil(tensors):
        del tensors["mask_decoder.iou_token.weight"]
        tensors["no_memory_embedding"] = np.zeros(3, "f4")
        tensors["mask_decoder.conv_s0.bias"] = np.zeros(4, "i1")
        return tensors | {"vision_encoder.extra": np.zeros(1), "memory_encoder.x": np.zeros(1)}

    edit_tensors(folder, spoil)
    with pytest.raises(ValueError, match="do not fit") as error:
        Sam2.from_pretrained(folder)
    assert str(error.value).split(": ")[1].split("; ") == [
        "mask_decoder.conv_s0.bias is int8, not floating-point",
        "mask_decoder.iou_token.weight is missing",
        "no_memory_embedding has shape (3,), not (1, 1, 32)",
        "vision_encoder.extra is not expected.",
    ]


@pytest.mark.parametrize(("value", "dtype"), [(np.nan, "f4"), (-np.inf, "f2"), (1e300, "f8")])
def test_weights_that_are_not_finite_are_named(folder, value, dtype):
    name = "mask_decoder.conv_s0.bias"
    edit_tensors(folder, lambda tensors: tensors | {name: np.array([0, 0, value, 0], dtype)})
    with pytest.raises(ValueError, match=rf"NaN or infinite.*: {name}\.$"):
        Sam2.from_pretrained(folder)


@pytest.mark.parametrize("left_out", range(2))
def test_a_tied_table_that_is_stored_once(folder, left_out):
    """transformers 4.57 leaves out the first."""
    owners = ("prompt_encoder.shared_embedding", "shared_image_embedding")
    names = [f"{owner}.positional_embedding" for owner in owners]
    edit_tensors(folder, lambda tensors: tensors | dict.fromkeys(names, tensors[names[0]]))
    want = Sam2.from_pretrained(folder)
    edit_tensors(folder, lambda tensors: {k: x for k, x in tensors.items() if k != names[left_out]})
    assert_close(Sam2.from_pretrained(folder), want, 0)


def test_sharded_weights(folder, small_checkpoint, tmp_path):
    def index(file):
        contents = json.dumps({"weight_map": {"any": file}})
        (folder / "model.safetensors.index.json").write_text(contents)

    (folder / "model.safetensors").rename(folder / "part")
    index("part")
    sam = Sam2.from_pretrained(folder)
    assert_close(sam, Sam2.from_pretrained(small_checkpoint), 0)
    sam.save_pretrained(tmp_path / "saved", base=folder)
    assert_close(Sam2.from_pretrained(tmp_path / "saved"), sam, 0)
    index("absent")
    with pytest.raises(FileNotFoundError, match="has no absent"):
        Sam2.from_pretrained(folder)
    index("../saved/model.safetensors")
    with pytest.raises(ValueError, match="names files beside it"):
        Sam2.from_pretrained(folder)


def test_a_foreign_file(folder):
    edit_tensors(folder, lambda _: {"weight": np.zeros(3)})
    with pytest.raises(ValueError, match=r"is missing; and \d+ more"):
        Sam2.from_pretrained(folder)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_cut_off_file(folder, kept):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut off"):
        Sam2.from_pretrained(folder)


def test_bf16_weights_and_a_config_saved_by_notepad(folder, small_checkpoint):
    edit_tensors(folder, lambda tensors: {k: v.astype(jnp.bfloat16) for k, v in tensors.items()})
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    want = Sam2.from_pretrained(small_checkpoint)
    rounded = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), want)
    assert_close(Sam2.from_pretrained(str(folder)), rounded, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "dinov2"}, "not SAM 2 .* 'dinov2'"),
        ({"mask_decoder_config": {"num_hidden_layers": 3}}, "num_hidden_layers to 3; only 2"),
        ({"mask_decoder_config": {"mlp_dim": "wide"}}, "mlp_dim to 'wide'"),
    ],
)
def test_unsupported_configs(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        Sam2.from_pretrained(folder)


def test_missing_files(folder):
    with pytest.raises(ValueError, match="`revision` is for a model on the hub"):
        Sam2.from_pretrained(folder, revision="v2")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        Sam2.from_pretrained(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        Sam2.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        Sam2.from_pretrained(folder / "absent")


def test_offline_and_not_cached(tmp_path):
    command = ["-m", "jaxops", "demo", "--overlay", tmp_path / "out.png"]
    cache = str(tmp_path)
    result = run_python(*command, HF_HUB_OFFLINE="1", HF_HUB_CACHE=cache, XDG_CACHE_HOME=cache)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "facebook/sam2.1-hiera-tiny is not a folder, and could not be fetched" in line
