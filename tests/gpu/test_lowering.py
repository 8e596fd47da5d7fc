"""What is lowered for a GPU. A mock stands in for the native module, so nothing runs.

It takes the calls that the CPU's module does. test_device.py has those that a real one refuses.
"""

import re
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxops import ops
from jaxops._core import library
from jaxops._core.device import Device
from jaxops._core.library import CPU
from jaxops._core.samples import BATCH
from tests.conformance import WITH_KERNEL, over
from tests.support import export_with_symbolic_batch, pull_back


@pytest.fixture
def install(monkeypatch):
    def install(fault="", platform="cuda", **changes):
        checked = []
        module = SimpleNamespace(
            interface_version=library.VERSION,
            ffi_version=CPU.module.ffi_version,
            architectures="80, 90",
            handlers=lambda: dict.fromkeys(CPU.kernels),
            workspace=CPU.module.workspace,
            check_device=lambda ordinal: checked.append(ordinal) or fault,
        )
        monkeypatch.setitem(sys.modules, "mock_gpu", changes.get("module", module))
        monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
        # The CPU's devices stand for the GPUs that are to be tested.
        mock = library.GpuLibrary("CUDA", "mock_gpu", changes.get("devices", "cpu"), "CUDA")
        monkeypatch.setitem(library.LIBRARIES, platform, mock)
        jax.clear_caches()
        library.warn_once.cache_clear()
        return checked

    return install


def lowered(function, *shapes, dtype="float32", platform="cuda", **options):
    """The first array has `dtype`, and the others are f32."""
    arrays = [jax.ShapeDtypeStruct(s, "f4" if i else dtype) for i, s in enumerate(shapes)]
    traced = jax.jit(lambda *xs: function(*xs, **options)).trace(*arrays)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("implementation", [None, "native"])
@over(WITH_KERNEL)
def test_a_symbolic_batch(install, case, implementation):
    def run(*xs):
        out = case.using(implementation)(*xs)
        return out, pull_back(case, implementation)(out, *xs)

    install()
    inputs = case.inputs("bfloat16")
    has_batch = [len(x) == BATCH for x in inputs]
    exported = export_with_symbolic_batch(run, inputs, has_batch, platforms=["cuda"])
    assert str(exported.out_avals[0].shape[0]) == "batch"
    assert implementation is None or "jaxops_" in exported.mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
@pytest.mark.parametrize(
    ("op", "shapes", "options", "is_native"),
    [
        ("linear", [(9, 256), (256, 256)], {}, True),
        ("linear", [(9, 256), (256, 257)], {}, False),
        ("conv2d", [(9, 9, 8), (3, 3, 1, 8)], {"groups": 8}, True),
        ("conv2d", [(9, 9, 8), (3, 3, 8, 8)], {}, False),
        ("patch_embed", [(9, 9, 3), (7, 7, 3, 8)], {}, False),
        ("attention", [(99, 1, 256)] * 3, {}, True),
        ("attention", [(8, 1, 16), (1024, 1, 16), (1024, 1, 16)], {}, False),
        ("softmax", [(9, 9)], {}, True),
        ("add", [(9, 9)] * 2, {}, False),
    ],
)
def test_the_default(install, platform, op, shapes, options, is_native):
    install(platform=platform)
    text = lowered(getattr(ops, op), *shapes, platform=platform, **options)
    assert (f"@jaxops_{op}(" in text) == is_native


@pytest.mark.parametrize(
    ("chip", "dtype", "is_kernel"),
    [
        ("sm_75", "float16", False),
        ("sm_80", "float32", True),
        ("sm_120", "bfloat16", True),
        ("gfx908", "float16", False),
        ("gfx90a", "float32", True),
        ("gfx1100", "float16", True),
        ("gfx1100", "float32", False),
    ],
)
def test_products_need_the_chips_matrix_instructions(install, monkeypatch, chip, dtype, is_kernel):
    install()
    monkeypatch.setattr(Device, "of", lambda platform: Device(platform, "a card", chip))
    assert ("@jaxops_linear(" in lowered(ops.linear, (9, 8), (8, 8), dtype=dtype)) == is_kernel
    assert "@jaxops_softmax(" in lowered(ops.softmax, (9, 8), dtype=dtype)


@pytest.mark.parametrize(
    ("platform", "capability", "chip"),
    [("cuda", "8.9", "sm_89"), ("cuda", "12.0", "sm_120"), ("rocm", "gfx1201", "gfx1201")],
)
def test_a_chip_is_known_by_its_compute_capability(platform, capability, chip):
    card = SimpleNamespace(device_kind="a card", compute_capability=capability)
    assert Device._describe(platform, card) == Device(platform, "a card", chip)
    assert Device._describe(platform, None).architecture in ("sm_90", "gfx942")


def test_what_is_left_to_xla_multiplies_in_half_precision(install):
    install()
    text = lowered(ops.linear, (9, 512), (512, 512), dtype="bfloat16")
    assert re.search(r"dot_general.*\(tensor<9x512xbf16>, tensor<512x512xbf16>\)", text)
    text = lowered(ops.conv2d, (9, 9, 8), (3, 3, 8, 8), dtype="float16")
    assert re.search(r"convolution.*\(tensor<1x9x9x8xf16>, tensor<3x3x8x8xf16>\)", text)


def at(precision):
    def linear(x, weight):
        with jax.default_matmul_precision(precision):  # It has ended by the time of lowering.
            return ops.linear(x, weight)

    return linear


def test_f32_follows_the_matmul_precision_where_the_op_was_called(install):
    install()
    for precision in (None, "default", "high", "tensorfloat32", "BF16_BF16_F32"):
        assert "allow_tf32 = 1" in lowered(at(precision), (9, 8), (8, 8))
    for precision in ("highest", "float32", "F32_F32_F32", "TF32_TF32_F32_X3"):
        assert "allow_tf32 = 0" in lowered(at(precision), (9, 8), (8, 8))
    for precision in ("default", "highest"):
        assert f"precision = [{precision.upper()}," in lowered(at(precision), (9, 512), (512, 512))


def test_one_device_of_each_kind_is_tested_once(install):
    checked = install()
    assert checked == []
    for width in (3, 4):
        assert "@jaxops_softmax" in lowered(ops.softmax, (width,))
    assert checked == [jax.devices("cpu")[0].local_hardware_id]


def test_lowering_for_another_machine_needs_no_device(install):
    checked = install(devices="cuda")
    assert "@jaxops_softmax" in lowered(ops.softmax, (3,))
    assert checked == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fault": "no kernel image"}, r"built for 80, 90 failed .* on cpu \(no kernel image\)"),
        ({"module": None}, "did not load"),
    ],
)
def test_unusable_kernels_warn_once_and_native_raises(install, changes, cause):
    install(**changes)
    message = f"no native CUDA kernels: .*{cause}.*pip install .*JAXOPS_GPU=cuda"
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert all("custom_call" not in lowered(ops.softmax, (width,)) for width in (3, 4))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=message):
        lowered(ops.softmax, (3,), implementation="native")
