"""Usage: python -m tests.gpu.machine_code ARCHITECTURES MODULE...

Disassembles built GPU modules. Fails unless every kernel was built for each of the architectures
(joined by commas), holds the instructions that it was written for, and keeps out of local memory.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tests.gpu.disassembly import Kernel, cuda_kernels, hip_kernels

# The instruction that each chip must multiply each type of factor with.
NVIDIA = {
    "F16": r"HMMA\.16816\.F32 ",
    "BF16": r"HMMA\.16816\.F32\.BF16",
    "WideE4M3": r"HMMA\.16816\.F32 ",
    "TF32": r"HMMA\.1688\.F32\.TF32",
    "float": "FFMA",
}
MFMA = {
    "F16": "v_mfma_f32_16x16x16_?f16",
    "BF16": "v_mfma_f32_16x16x16_?bf16",
    "float": "v_mfma_f32_16x16x4_?f32",
}
WMMA = {"F16": "v_wmma_f32_16x16x16_f16", "BF16": "v_wmma_f32_16x16x16_bf16", "float": "_fma"}
PRODUCTS = {
    "sm_80": NVIDIA,
    "sm_90": NVIDIA,
    "gfx90a": MFMA,
    "gfx942": MFMA,
    "gfx1100": WMMA,
    "gfx1201": WMMA | {"E4M3": "v_wmma_f32_16x16x16_fp8_fp8"},
}
MULTIPLIERS = ("Gemm", "AttentionKernel", "MlpKernel", "FusedSampleKernel", "CheckKernel")
MULTIPLIERS += ("NeighborhoodKernel", "AttentionGradientKernel")
UNSTAGED = ("WindowKernel",)  # It multiplies weights from where they lie.
# Masks, flags and FP8.
BYTES = ("Attention", "CheckKernel", "WindowKernel", "ToFp8Body")
# These have no use for 16-byte accesses, or only for loads, or only for stores.
NARROW = ("CheckKernel", "KeyKernel", "DigitKernel", "ScanKernel", "StartKernel", "JoinKernel")
LOADING = ("PointKernel", "RunKernel", "SlopeKernel", "SuppressKernel")
STORING = ("BiasBody",)


def faults(kernel: Kernel, name: str) -> Iterator[str]:
    family, element = re.findall(r"(\w+)<?(\w*)", name)[0]
    is_nvidia = kernel.architecture.startswith("sm_")
    needed = []
    if family in MULTIPLIERS + UNSTAGED and element in PRODUCTS[kernel.architecture]:
        needed.append(PRODUCTS[kernel.architecture][element])
    if family not in NARROW:
        if not any(each in name for each in STORING):
            needed.append(r"LDG(STS)?\.E\S*\.128" if is_nvidia else "load_(dwordx4|b128)")
        if family not in LOADING:
            needed.append(r"STG\.E\S*\.128" if is_nvidia else "store_(dwordx4|b128)")
        needed += ["LDGSTS"] * (is_nvidia and family in MULTIPLIERS)
    yield from (f"has no {each}" for each in needed if not re.search(each, kernel.code))
    if element == "float" and "HMMA" in kernel.code:
        yield "is not true f32"
    if not any(each in name for each in BYTES) and re.search(r"\bLD[GS]?\.\S*U8", kernel.code):
        yield "loads single bytes"
    if family == "PointKernel" and "cmpswap" in kernel.code:
        yield "adds with a compare-and-swap loop"
    if kernel.local_bytes:
        yield f"spills {kernel.local_bytes} bytes"


def main(architectures: list[str], modules: list[Path]) -> int:
    registers: dict[str, dict[str, int]] = {}
    failures = []
    for module in modules:
        for kernel in (hip_kernels if "_jaxops_hip" in module.name else cuda_kernels)(module):
            name = kernel.name
            registers.setdefault(name, {})[kernel.architecture] = kernel.registers
            failures += [f"{kernel.architecture}: {name} {each}" for each in faults(kernel, name)]
    print(f"{'Registers':44}", *(f"{each:>8}" for each in architectures))
    for name, counts in sorted(registers.items()):
        print(f"{name:44}", *(f"{counts.get(each, ''):8}" for each in architectures))
        vendor = "sm_" if re.search("TF32|WideE4M3", name) else "gfx" if "E4M3" in name else ""
        expected = [each for each in architectures if each.startswith(vendor)]
        failures += [f"{each}: {name} is missing" for each in expected if each not in counts]
    failures += ["no kernel was found"] * (not registers)
    print(*failures, sep="\n", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1].split(","), [Path(path) for path in sys.argv[2:]]))
