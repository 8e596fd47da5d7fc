from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from PIL import Image

from jaxops._core.apply import registered_ops
from jaxops._core.library import CPU
from jaxops._core.samples import Sample, Tag, normal
from jaxops._core.selection import resolve
from jaxops.cli import _main, _verify, main
from jaxops.models import Sam2
from tests.support import run_python

PICTURE = np.random.default_rng(0).integers(0, 256, (30, 50, 3), "uint8")


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_main, "_cache_compilations", lambda: None)  # It is global.
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save("in.png", exif=exif)


def run(command, *more):
    try:
        return main([*command.split(), *map(str, more)])
    except SystemExit as exit_:
        return exit_.code


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_segment_works_on_the_upright_picture(small_checkpoint):
    prompt = "--point 45,3 --exclude 2.5,20 --box 0,0,50,25"
    assert (
        run(f"segment in.png {prompt} --mask m.png --overlay o.jpg --model", small_checkpoint) == 0
    )
    sam = Sam2.from_pretrained(small_checkpoint)
    want = sam.segment(PICTURE, [(45, 3), (2.5, 20)], [1, 0], (0, 0, 50, 25)).masks[0]
    assert 0 < want.mean() < 1
    with Image.open("m.png") as mask, Image.open("o.jpg") as drawn:
        np.testing.assert_array_equal(mask, 255 * want)
        assert (mask.mode, drawn.size) == ("L", (50, 30))
    assert set(files()) == {"in.png", "m.png", "o.jpg"}


def test_the_int8_and_size_flags(small_checkpoint, monkeypatch):
    loaded, load = [], Sam2.from_pretrained
    monkeypatch.setattr(
        Sam2, "from_pretrained", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[0]
    )
    line = "segment in.png --point 45,3 --mask m.png --int8 --size 32 --model"
    assert run(line, small_checkpoint) == 0
    assert loaded[0].settings["int8"]
    with Image.open("m.png") as mask:
        want = loaded[0].segment(PICTURE, [(45, 3)], size=32).masks[0]
        np.testing.assert_array_equal(mask, 255 * want)


def test_demo_writes_an_overlay_and_caches_its_compilation(small_checkpoint, tmp_path):
    command = ["-m", "jaxops", "demo", "--model", small_checkpoint, "--overlay", tmp_path / "o.png"]
    pictures = []
    for _ in range(2):
        result = run_python(*command, XDG_CACHE_HOME=str(tmp_path))
        assert (result.returncode, result.stderr) == (0, "")
        pictures.append((tmp_path / "o.png").read_bytes())
    assert pictures[0] == pictures[1]
    assert any((tmp_path / "jaxops").iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("segment in.png --mask m.png", "--point X,Y"),
        ("segment in.png --point 1,1", "--mask OUT.png"),
        ("segment in.png --point 1 --mask m.png", "expected X,Y, got '1'"),
        ("segment in.png --point 3,45 --mask m.png", "50 wide and 30 high"),
        ("segment in.png --point -3,4 --mask m.png", "(-3, 4) is outside"),
        ("segment in.png --box 0,0,1,1 --box 0,0,2,2 --mask m.png", "one --box"),
        ("segment absent.png --point 1,1 --mask m.png", "absent.png"),
        ("segment in.png --point 1,1 --mask m.jpg", "m.jpg must end in one of .png"),
        ("segment in.png --point 1,1 --mask no/m.png", "there is no folder"),
        ("segment in.png --point 1,1 --overlay ./in.png", "would be overwritten"),
        ("segment in.png --point 1,1 --mask m.png --model ./absent", "absent is not a folder"),
    ],
)
def test_errors_are_one_line_and_write_nothing(command, message, capsys):
    before = files()
    assert run(command) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert files() == before


def test_a_failed_write_leaves_the_old_file(small_checkpoint, monkeypatch, capsys):
    def fail(_, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    Path("m.png").write_bytes(b"old")
    before = files()
    monkeypatch.setattr(Image.Image, "save", fail)
    assert run("segment in.png --point 1,1 --mask m.png --model", small_checkpoint) == 1
    assert "No space left" in capsys.readouterr().err
    assert files() == before


def test_info(capsys):
    assert run("info") == 0
    out = capsys.readouterr().out
    rows = {line[:28].strip(): line[28:] for line in out.splitlines()}
    assert rows["CPU variant"].startswith(CPU.variant)
    left_to_xla = [op for op in registered_ops() if not rows[op].startswith("the kernel")]
    assert left_to_xla == [
        *("add", "patch_expand", "patch_merge", "token_embed", "upsample_add"),
        *("window_partition", "window_unpartition"),
    ]
    assert rows["add"] == "plain JAX (always, since XLA can fuse it into its neighbours)"
    assert "but plain JAX for a thin f32 product" in out
    assert "under a gradient, smaller ops (they have backward kernels)" in out


def test_verify(capsys):
    assert run("verify rope max_pool2") == 0
    out = capsys.readouterr().out
    assert [line.split()[1] for line in out.splitlines() if "e-0" in line and "|" in line] == [
        "rope"
    ]
    assert "| max_pool2" in out
    assert out.endswith("All cases passed.\n")


def plant(monkeypatch, function, size, tags=Tag.VERIFY):
    planted = Sample("add", "planted", {"x": normal(size)}, 0, lambda _, x: function(x), tags)
    monkeypatch.setattr(_verify, "samples_for", lambda _: [planted])


@pytest.mark.parametrize("fault", ["result", "gradient", "nan"])
def test_verify_reports_a_wrong_kernel(fault, monkeypatch, capsys):
    def call(x):
        wrong = {"result": x + 1e-3, "gradient": 2 * x - lax.stop_gradient(x), "nan": x * np.nan}
        return wrong[fault] if resolve(None) == "native" else x

    plant(monkeypatch, call, 5)
    assert run("verify") == 1
    out, err = capsys.readouterr()
    assert "FAILED" in out
    assert err == "jaxops: error: 1 of 1 cases failed.\n"


@pytest.mark.parametrize(("wrong", "status"), [(1, 0), (3, 1)])
def test_verify_scores_fp8_by_its_codes(wrong, status, monkeypatch):
    def call(x):
        return jnp.sign(x).at[:wrong].multiply(2 if resolve(None) == "native" else 1)

    plant(monkeypatch, call, 200, Tag.VERIFY | Tag.FP8)
    assert run("verify") == status


def test_verify_refuses_an_unknown_op(capsys):
    assert run("verify sofmax") == 1
    assert f"no op 'sofmax'; there are {', '.join(registered_ops())}." in capsys.readouterr().err
