"""Plants faults in copies of the real kernels, and expects the emulator to catch each."""

import re
import shutil

import pytest

from tests.emulator import build
from tests.support import ROOT, run_python

pytestmark = pytest.mark.emulator

ORDER = "depends on the order of the threads"
NORM, ROPE, CHECK = "ffi/ops/norm/gpu.cu", "ffi/ops/rope/gpu.cu", "ffi/gpu/check.cu"
LINEAR = "ffi/ops/dense/gpu.cu"
# What each compiled source is then asked to do.
WORK = {
    NORM: "ops.softmax(normal(3, 5000), implementation='native')",
    ROPE: "ops.rope(normal(900, 1024), normal(1, 1024), normal(1, 1024), implementation='native')",
    LINEAR: "ops.linear(normal(128, 96), normal(96, 128), implementation='native')",
    CHECK: "ops.softmax(normal(3), implementation='native')",  # The first use of the device.
}
PROGRAM = """
import os, jax, numpy as np
from tests.emulator import device
device.install(os.environ["JAXOPS_EMULATED"])
from jaxops import ops
normal = lambda *shape: np.random.default_rng(0).standard_normal(shape, "f4")
result = {}
assert np.isfinite(result).all(), "the result holds NaN"
"""
LAUNCH = "ceil_div(total, Kernel::kThreads), Kernel::kThreads"
# The file, its right and wrong text, the source to compile, and what is reported.
FAULTS = {
    "removed barrier": ("gpu/rows.h", "= x;\n    sync_block();", "= x;", NORM, ORDER),
    "removed barrier before reuse": ("gpu/rows.h", "))];\n    sync_block();", "))];", NORM, ORDER),
    "removed wait": (
        "gpu/gemm.h",
        "<kStages - 2>",
        "<kStages - 1>",
        LINEAR,
        "arrived|NaN|not rounded",
    ),
    "wrong fragment index": (
        "gpu/fragments.h",
        "a.words[1][0], a.words[0][1]",
        "a.words[0][1], a.words[1][0]",
        CHECK,
        "came out wrong in f16, bf16, f32 at default precision, e4m3",
    ),
    "wrong line of a patch": (
        "gpu/patch.h",
        "eights * Layout::index(8)",
        "eights",
        CHECK,
        "came out wrong in f16, bf16, f32 at default precision, e4m3",
    ),
    "copy that reads nothing": (
        "gpu/tile.h",
        "i * kStep < width - first",
        "i * kStep < -width",
        CHECK,
        "came out wrong in f16, bf16, f32 at default precision, f32",
    ),
    "factor not rounded": ("gpu/gemm.h", "round_own(right(ready));", "", LINEAR, "not rounded"),
    "read out of bounds": (
        "ops/rope/gpu.cu",
        "period.split(row) * op.width",
        "(period.split(row) + 1) * op.width",
        ROPE,
        r"heap-buffer-overflow(.|\n)*READ of size",
    ),
    "shared memory overrun": (
        "gpu/rows.h",
        "partials[warp()]",
        "partials[warp() + 1]",
        NORM,
        r"heap-buffer-overflow(.|\n)*WRITE of size 4",
    ),
    "barrier in a branch": (
        "gpu/rows.h",
        "= x;\n    sync_block();",
        "= x;\n    if (warp() > 0) sync_block();",
        NORM,
        "wait at different barriers",
    ),
    "misaligned copy": (
        "gpu/tile.h",
        "copy_async(to + ",
        "copy_async(to + 1 + ",
        LINEAR,
        "misaligned",
    ),
    "grid too large": (
        "gpu/launch.h",
        "min(kMostBlocks, blocks - first)",
        "blocks",
        ROPE,
        "grid is",
    ),
    "block too large": (
        "gpu/elementwise.h",
        LAUNCH,
        f"{LAUNCH} * 2",
        ROPE,
        "block is empty or too",
    ),
    "too much shared memory": ("gpu/elementwise.h", LAUNCH, f"{LAUNCH}, 65537", ROPE, "too much"),
}


def run(work, module):
    return run_python("-c", PROGRAM.format(work), **build.environment(module))


def test_the_work_passes_without_a_fault():
    result = run(f"[np.sum(x) for x in ({', '.join(WORK.values())})]", build.build("sm_89"))
    assert result.returncode == 0, result.stderr


def planted(folder, file, right, wrong, source, chip="sm_89"):
    path = shutil.copytree(ROOT / "ffi", folder / "ffi") / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    return build.build(chip, {source: build.compile_kernels(source, chip, folder)})


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, tmp_path):
    *change, source, report = FAULTS[name]
    result = run(WORK[source], planted(tmp_path, *change, source))
    assert result.returncode != 0
    assert re.search(report, result.stderr), result.stderr


def test_an_exported_program_meets_the_self_test(tmp_path):
    """Nothing of jaxops is lowered where it is loaded."""
    path, x = tmp_path / "program", "normal(3)"
    export = (
        "jax.export.export(jax.jit(lambda x: ops.softmax(x, implementation='native')), "
        "disabled_checks=[jax.export.DisabledSafetyCheck.custom_call('jaxops_softmax')])"
    )
    saved = run(f"open('{path}', 'wb').write({export}({x}).serialize())", build.build("sm_89"))
    assert saved.returncode == 0, saved.stderr
    faulty = planted(tmp_path, *FAULTS["wrong fragment index"][:4])
    result = run(
        f"jax.export.deserialize(bytearray(open('{path}', 'rb').read())).call({x})", faulty
    )
    assert "jaxops softmax: a known matrix product came out wrong" in result.stderr


COUNT = """
import numpy as np, sys
from tests.emulator import counting
count = counting.install(sys.argv[1])
from jaxops import ops
x = np.ones((256, 1, 64), "f2")
(x,) = count(lambda x: ops.attention(x, x, x, implementation="native"), x, sampled=2)
print(x.products, x.bytes_read, x.sectors_read, x.bytes_written, x.conflicts)
"""


def test_the_counters_agree_with_arithmetic_and_see_a_missing_padding(tmp_path):
    def counts(module):
        result = run_python("-c", COUNT, str(module), JAX_PLATFORMS="cpu")
        assert result.returncode == 0, result.stderr
        return list(map(int, result.stdout.split()))

    # Each of two blocks reads half the queries, and all the keys and values.
    size, products = 256 * 64 * 2, 2 * 256 * 256 * 64 // (16 * 8 * 16)
    *traffic, conflicts = counts(build.build(build.COUNTING))
    assert traffic == [products, 5 * size, 5 * size // 32, size]
    padding = "kColumns + (kReadsFourRows ? 2 : 1) * kPerChunk<T>"
    source = "ffi/ops/attention/gpu.cu"
    *_, unpadded = counts(planted(tmp_path, "gpu/tile.h", padding, "kColumns", source, "sm_90"))
    # Then the four blocks of an `ldmatrix` take eight turns each. There are 40 for 128 products.
    assert unpadded - conflicts == products // 128 * 40 * 4 * 7
