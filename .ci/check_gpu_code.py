"""Usage: check_gpu_code.py ARCHITECTURES MODULE...

Disassembles built GPU modules. Fails unless every kernel was built for each of the architectures
(joined by commas), holds the instructions that it was written for, and keeps out of local memory.
"""

import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# The instruction that each chip must multiply each type of factor with.
NVIDIA = {
    "F16": r"HMMA\.16816\.F32 ",
    "BF16": r"HMMA\.16816\.F32\.BF16",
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
    "sm_89": NVIDIA | {"E4M3": r"QMMA\.16832\.F32\.E4M3"},
    "sm_90": NVIDIA,  # Its assembler turns e4m3's `mma.sync` into conversions and f16's.
    "gfx90a": MFMA,
    "gfx942": MFMA,
    "gfx1100": WMMA,
    "gfx1201": WMMA | {"E4M3": "v_wmma_f32_16x16x16_fp8_fp8"},
}
MULTIPLIERS = ("Gemm", "AttentionKernel", "MlpKernel", "FusedSampleKernel", "CheckKernel")
MULTIPLIERS += ("NeighborhoodKernel", "AttentionGradientKernel", "WindowGradientKernel")
UNSTAGED = ("WindowKernel",)  # It multiplies weights from where they lie.
# Masks, flags and FP8.
BYTES = ("Attention", "CheckKernel", "WindowKernel", "WindowGradientKernel", "ToFp8Body")
# These have no use for 16-byte accesses, or only for loads.
NARROW = ("CheckKernel", "SortKernel", "CornerSortKernel", "JoinKernel")
LOADING = ("PointKernel", "RunKernel")


@dataclass
class Kernel:
    architecture: str
    symbol: str
    code: str
    registers: int
    local_bytes: int


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def cuda_kernels(module: Path) -> Iterator[Kernel]:
    for part in output("cuobjdump", "-res-usage", "-sass", module).split("Fatbin elf code")[1:]:
        architecture = re.findall(r"arch = (\w+)", part)[0]
        usage = {m[0]: m[1:] for m in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", part)}
        for text in part.split("Function : ")[1:]:
            symbol = text.split(maxsplit=1)[0]
            yield Kernel(architecture, symbol, text, *map(int, usage[symbol]))


def hip_code_objects(module: Path) -> Iterator[tuple[str, bytes]]:
    """Reads Clang's offload bundles: a count, and an offset, a size and a name for each entry."""
    data = module.read_bytes()
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", data):
        at = bundle.end() + 8
        for _ in range(struct.unpack_from("<Q", data, bundle.end())[0]):
            offset, size, length = struct.unpack_from("<3Q", data, at)
            name, at = data[at + 24 : at + 24 + length].decode(), at + 24 + length
            if size:
                start = bundle.start() + offset
                yield name.rsplit("-", 1)[1], data[start : start + size]


def hip_kernels(module: Path) -> Iterator[Kernel]:
    for architecture, binary in hip_code_objects(module):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(binary)
            notes = output("llvm-readelf-19", "--notes", file.name)
            parts = re.split(r"\n\w+ <(_Z\w+)>:\n", output("llvm-objdump-19", "-d", file.name))
        code = dict(zip(parts[1::2], parts[2::2], strict=True))
        usage = (
            r"(?s)\.private_segment_fixed_size: +(\d+).*?\.symbol: +(\w+).*?\.vgpr_count: +(\d+)"
        )
        for local, symbol, registers in re.findall(usage, notes):
            yield Kernel(architecture, symbol, code[symbol], int(registers), int(local))


def short_name(symbol: str) -> str:
    name = re.sub(r"jaxops::gpu::|\(anonymous namespace\)::| ", "", output("c++filt", symbol))
    return re.findall(r"entry<(.*)>\(", name)[0]


def faults(kernel: Kernel, name: str) -> Iterator[str]:
    family, element = re.findall(r"(\w+)<?(\w*)", name)[0]
    is_nvidia = kernel.architecture.startswith("sm_")
    needed = []
    if family in MULTIPLIERS + UNSTAGED and element in PRODUCTS[kernel.architecture]:
        needed.append(PRODUCTS[kernel.architecture][element])
    if family not in NARROW:
        needed.append(r"LDG(STS)?\.E\S*\.128" if is_nvidia else "load_(dwordx4|b128)")
        if family not in LOADING:
            needed.append(r"STG\.E\S*\.128" if is_nvidia else "store_(dwordx4|b128)")
        needed += ["LDGSTS"] * (is_nvidia and family in MULTIPLIERS)
    yield from (f"has no {each}" for each in needed if not re.search(each, kernel.code))
    if element == "float" and "HMMA" in kernel.code:
        yield "is not true f32"
    if not any(each in name for each in BYTES) and re.search(r"\bLD[GS]?\.\S*U8", kernel.code):
        yield "loads single bytes"
    if kernel.local_bytes:
        yield f"spills {kernel.local_bytes} bytes"


def main(architectures: list[str], modules: list[Path]) -> int:
    registers: dict[str, dict[str, int]] = {}
    failures = []
    for module in modules:
        for kernel in (hip_kernels if "_jaxops_hip" in module.name else cuda_kernels)(module):
            name = short_name(kernel.symbol)
            registers.setdefault(name, {})[kernel.architecture] = kernel.registers
            failures += [f"{kernel.architecture}: {name} {each}" for each in faults(kernel, name)]
    print(f"{'Registers':44}", *(f"{each:>8}" for each in architectures))
    for name, counts in sorted(registers.items()):
        print(f"{name:44}", *(f"{counts.get(each, ''):8}" for each in architectures))
        expected = [each for each in architectures if "TF32" not in name or "sm_" in each]
        failures += [f"{each}: {name} is missing" for each in expected if each not in counts]
    failures += ["no kernel was found"] * (not registers)
    print(*failures, sep="\n", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1].split(","), [Path(path) for path in sys.argv[2:]]))
