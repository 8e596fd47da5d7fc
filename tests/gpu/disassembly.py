"""Reads the machine code of built GPU modules, with cuobjdump, or with LLVM's tools for HIP."""

import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path


@dataclass
class Kernel:
    architecture: str
    symbol: str
    code: str
    registers: int
    local_bytes: int

    @cached_property
    def name(self) -> str:
        return re.findall(r"entry<(.*)>\(", short_name(output("c++filt", self.symbol)))[0]

    # The rest reads NVIDIA's code. It gives pairs: all instructions, and the matrix ones of them.

    @cached_property
    def _instructions(self) -> list[str]:
        return re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?);", self.code)

    @cached_property
    def _branches(self) -> list[tuple[int, int]]:
        """Each one's number and that of its target. An instruction has 16 bytes."""
        found = (re.search(r"\bBRA\b.*0x(\w+)", each) for each in self._instructions)
        return [(i, int(match[1], 16) // 16) for i, match in enumerate(found) if match]

    def _count(self, first: int, end: int) -> tuple[int, int]:
        return end - first, sum("HMMA." in each for each in self._instructions[first:end])

    def product_blocks(self) -> list[tuple[int, int]]:
        """The stretches with no branch into or out of them that hold matrix instructions."""
        edges = {edge for source, target in self._branches for edge in (source + 1, target)}
        counts = (self._count(*pair) for pair in pairwise(sorted({0, *edges})))
        return [count for count in counts if count[1]]

    def product_loops(self) -> list[tuple[int, int]]:
        """The loops that hold matrix instructions, from the shortest. All branches count."""
        counts = (self._count(to, source + 1) for source, to in self._branches if to <= source)
        return sorted(count for count in counts if count[1])

    def innermost_product_loops(self) -> list[tuple[int, int]]:
        loops = [(to, source + 1) for source, to in self._branches if to <= source]
        loops = [loop for loop in loops if self._count(*loop)[1]]
        inner = (a for a in loops if not any(a != b and a[0] <= b[0] < b[1] <= a[1] for b in loops))
        return [self._count(*loop) for loop in inner]


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def cuda_kernels(module: Path, *options: str) -> Iterator[Kernel]:
    for part in output("cuobjdump", "-res-usage", "-sass", *options, module).split(
        "Fatbin elf code"
    )[1:]:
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


def short_name(demangled: str) -> str:
    return re.sub(r"jaxops::gpu::|\(anonymous namespace\)::| ", "", demangled)
