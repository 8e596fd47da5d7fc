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
import os, numpy as np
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
    "removed wait": ("gpu/gemm.h", "<kUsedStages - 2>", "<kUsedStages - 1>", LINEAR, "arrived|NaN"),
    "wrong fragment index": (
        "gpu/fragments.h",
        "a.words[1][0], a.words[0][1]",
        "a.words[0][1], a.words[1][0]",
        CHECK,
        "came out wrong in f16, bf16, f32 at default precision, e4m3",
    ),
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


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, tmp_path):
    file, right, wrong, source, report = FAULTS[name]
    path = shutil.copytree(ROOT / "ffi", tmp_path / "ffi") / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    faulty = build.compile_kernels(source, "sm_89", tmp_path)
    result = run(WORK[source], build.build("sm_89", {source: faulty}))
    assert result.returncode != 0
    assert re.search(report, result.stderr), result.stderr
