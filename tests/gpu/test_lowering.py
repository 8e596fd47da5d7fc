"""What is lowered for a GPU. A mock stands in for the native module, so nothing runs.

It takes the calls that the CPU's module does. test_device.py has those that a real one refuses.
"""

import re
import sys
from functools import partial
from itertools import filterfalse
from types import SimpleNamespace

import jax
import pytest

from jaxops import ops
from jaxops._core import library
from jaxops._core.apply import registered_ops, samples_for
from jaxops._core.device import Device
from jaxops._core.library import CPU
from jaxops._core.samples import BATCH, Tag
from jaxops.ops import _conv
from tests.conformance import WITH_KERNEL, over
from tests.support import export_with_symbolic_batch, pull_back


@pytest.fixture(autouse=True)
def _default_precision():
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture
def install(monkeypatch, request):
    def install(fault="", platform="cuda", **changes):
        checked = []
        module = SimpleNamespace(
            interface_version=library.VERSION,
            ffi_version=CPU.module.ffi_version,
            architectures="80, 90",
            is_nvidia=platform == "cuda",
            handlers=lambda: dict.fromkeys(CPU.kernels - {"window_block_backward"}),
            workspace=CPU.module.workspace,
            self_test=lambda: None,
        )
        monkeypatch.setattr(library, "_self_test", lambda device: checked.append(device) or fault)
        monkeypatch.setitem(sys.modules, "mock_gpu", changes.get("module", module))
        request.addfinalizer(jax.clear_caches)
        monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
        # The CPU's devices stand for the GPUs that are to be tested.
        mock = library.GpuLibrary("CUDA", "mock_gpu", changes.get("devices", "cpu"), "CUDA")
        monkeypatch.setitem(library.LIBRARIES, platform, mock)
        jax.clear_caches()
        library.warn_once.cache_clear()
        return checked

    return install


@pytest.fixture
def an_h100(install, monkeypatch):
    """A gradient's choices are made while it is traced, for the default device."""
    install()
    monkeypatch.setattr(Device, "default", lambda: Device("cuda", "a card", "sm_90"))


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


def kernels_in(text):
    return set(re.findall(r"custom_call @jaxops_(\w+)", text))


def lowered_sample(sample, gradients, dtype="bfloat16", platform="cuda"):
    function = partial(sample.run, ops)
    program = jax.jit(with_gradients(function) if gradients else function)
    return program.trace(*sample.types(dtype)).lower(lowering_platforms=(platform,)).as_text()


def with_gradients(function):
    def run(*arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, pull_back(out)

    return run


TIMED = {str(sample): sample for sample in samples_for(Tag.GPU_TABLE)}
ATTENTION = {"attention", "attention_backward"}
DEFORMABLE = {"deformable_attention", "deformable_attention_backward"}
NONE = set()


@pytest.mark.parametrize(
    ("name", "dtype", "alone", "with_gradients"),
    [
        ("attention-4096x4096, 4 heads of 96", "bfloat16", {"attention"}, ATTENTION),
        ("attention-4096x4096, 4 heads of 96", "float32", {"attention"}, NONE),
        ("attention-SAM 2's memory", "bfloat16", {"attention"}, NONE),
        ("attention-SAM 2's memory", "float32", NONE, NONE),
        ("window_attention-64x64, 14", "bfloat16", {"window_attention"}, ATTENTION),
        ("linear-65536x96x384, norm, GELU", "bfloat16", {"linear"}, NONE),
        ("linear-65536x96x288, norm", "bfloat16", NONE, NONE),
        ("linear-16384x192x192", "bfloat16", NONE, NONE),
        ("mlp-65536x96", "bfloat16", {"mlp"}, NONE),
        ("mlp-65536x96", "float32", NONE, NONE),
        ("mlp-16384x192", "bfloat16", NONE, NONE),
        ("window_block-swin, 56x56x96", "bfloat16", {"window_block"}, ATTENTION),
        ("window_block-swin, 56x56x96", "float32", {"attention"}, ATTENTION),
        ("window_block-swin, 112x112x64", "float32", {"window_block"}, ATTENTION),
        ("window_block-l2, 128x128x64", "float16", {"window_block"}, NONE),
        ("deformable_attention-4 x 300 queries", "float32", {"deformable_attention"}, DEFORMABLE),
        (
            "fused_deformable_attention-4 x 300 queries",
            "bfloat16",
            {"fused_deformable_attention"},
            DEFORMABLE,
        ),
        ("conv2d-3x3, 128x128x128", "bfloat16", NONE, NONE),
        ("conv2d-7x7, 64x64x256, depthwise", "bfloat16", NONE, {"conv2d", "conv2d_backward"}),
        ("layer_norm-65536x96", "bfloat16", NONE, NONE),
        ("softmax-4096x256", "bfloat16", NONE, NONE),
        ("patch_merge-256x256x32 to 64", "bfloat16", NONE, NONE),
    ],
)
@pytest.mark.usefixtures("an_h100")
def test_the_default(name, dtype, alone, with_gradients):
    assert kernels_in(lowered_sample(TIMED[name], False, dtype)) == alone
    assert kernels_in(lowered_sample(TIMED[name], True, dtype)) == with_gradients


def test_one_accelerator_takes_the_vendors_gradient_of_a_grouped_convolution(an_h100, monkeypatch):
    monkeypatch.setattr(_conv, "_is_one_accelerator", lambda: True)
    text = lowered_sample(TIMED["conv2d-7x7, 64x64x256, depthwise"], True)
    assert (kernels_in(text), text.count("stablehlo.convolution")) == (NONE, 3)


def test_attention_weighs_the_scores_against_the_operands(install):
    install()
    keys = [(4096, 1, 64)] * 2
    assert kernels_in(lowered(ops.attention, (8, 1, 64), *keys)) == NONE
    assert kernels_in(lowered(ops.attention, (64, 1, 64), *keys)) == {"attention"}
    # A wide head is left to XLA only while its scores are sure to fit.
    assert kernels_in(lowered(ops.attention, *[(2**14, 1, 256)] * 3)) == NONE
    assert kernels_in(lowered(ops.attention, *[(2**15, 1, 256)] * 3)) == {"attention"}


def is_in_8_bits(sample):
    return "fp8" in str(sample) or sample.arguments.get("int8")


@pytest.mark.any_jax
@pytest.mark.parametrize("chip", [None, "sm_90", "sm_75"])  # On the last, XLA has every product.
@pytest.mark.parametrize("op", registered_ops())
def test_no_product_of_a_bf16_op_or_gradient_is_f32(install, monkeypatch, op, chip):
    install()
    if chip:  # Or the program is lowered with no GPU at hand.
        monkeypatch.setattr(Device, "default", lambda: Device("cuda", "a card", chip))
    tags = Tag.TRANSFORMS | Tag.VERIFY | (Tag.GPU_TABLE if chip == "sm_90" else Tag(0))
    for sample in filterfalse(is_in_8_bits, registered_ops()[op].samples_for(tags)):
        text = lowered_sample(sample, gradients=True)
        operands = re.findall(r"stablehlo\.(?:dot_general|convolution).* : \((.*)\) ->", text)
        assert not [each for each in operands if "f32" in each], sample
        assert operands or kernels_in(text) or not registered_ops()[op].multiplies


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
    for op in ("mlp", "neighborhood_upsample", "fused_deformable_attention", "window_block"):
        text = lowered_sample(registered_ops()[op].samples_for(Tag.VERIFY)[0], False, dtype)
        assert (op in kernels_in(text)) == (
            is_kernel and (op, dtype) != ("window_block", "float32")
        )
    sample = TIMED["deformable_attention-4 x 300 queries"]
    assert kernels_in(lowered_sample(sample, False, dtype)) == {"deformable_attention"}


@pytest.mark.parametrize(("platform", "is_kernel"), [("cuda", False), ("rocm", True)])
def test_true_f32_has_matrix_instructions_only_on_amds_chips(install, platform, is_kernel):
    install(platform=platform)
    with jax.default_matmul_precision("highest"):
        text = lowered(ops.attention, *[(99, 1, 32)] * 3, platform=platform)
    assert ("attention" in kernels_in(text)) == is_kernel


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


def at(precision, implementation="native"):
    def linear(x, weight):
        with jax.default_matmul_precision(precision):  # It has ended by the time of lowering.
            return ops.linear(x, weight, implementation=implementation)

    return linear


def test_f32_follows_the_matmul_precision_where_the_op_was_called(install):
    install()
    for precision in (None, "default", "high", "tensorfloat32", "BF16_BF16_F32"):
        assert "allow_tf32 = 1" in lowered(at(precision), (9, 8), (8, 8))
    for precision in ("highest", "float32", "F32_F32_F32", "TF32_TF32_F32_X3"):
        assert "allow_tf32 = 0" in lowered(at(precision), (9, 8), (8, 8))
    for precision in ("default", "highest"):
        assert f"precision = [{precision.upper()}," in lowered(
            at(precision, None), (9, 512), (512, 512)
        )


def test_one_device_of_each_kind_is_tested_once(install):
    checked = install()
    assert checked == []
    for width in (3, 4):
        assert "@jaxops_softmax" in lowered(ops.softmax, (width,), implementation="native")
    assert checked == [jax.devices("cpu")[0]]


def test_lowering_for_another_machine_needs_no_device(install):
    checked = install(devices="cuda")
    assert "@jaxops_softmax" in lowered(ops.softmax, (3,), implementation="native")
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
    message = f"no native CUDA kernels: .*{cause}.*pip install .*JAXOPS_GPU=cuda.*Toolkit 12"
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert all("custom_call" not in lowered(ops.softmax, (width,)) for width in (3, 4))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=message):
        lowered(ops.softmax, (3,), implementation="native")


def test_among_several_processes_a_failed_self_test_raises(install, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    install(fault="no kernel image")
    with pytest.raises(RuntimeError, match=r"no kernel image.*differ from its peers"):
        lowered(ops.softmax, (3,))
