"""Counts what a program's kernels would ask of an H100. counters.cc has the method."""

import ctypes
from dataclasses import dataclass

import jax

from tests.emulator import device
from tests.gpu.disassembly import short_name


@dataclass(frozen=True)
class Launch:
    """The counts are of the blocks that ran, and a byte that a request's lanes share is one."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    blocks_run: int
    products: int
    shared_requests: int
    conflicts: int
    reads: int
    sectors_read: int
    bytes_read: int
    writes: int
    sectors_written: int
    bytes_written: int

    def in_all(self, count):
        """Scales a count up to all the blocks."""
        return count * self.blocks / self.blocks_run

    @property
    def sectors(self):
        return self.sectors_read + self.sectors_written


def install(module):
    """Gives `count(function, *arrays, sampled)`, which runs that many blocks of each launch."""
    device.install(module)
    take = ctypes.CDLL(module).take_counts
    take.restype = ctypes.c_char_p

    def count(function, *arrays, sampled):
        compiled = jax.jit(function).lower(*arrays).compile()  # This runs the self-test.
        take(sampled)
        jax.block_until_ready(compiled(*arrays))
        lines = (line.split("\t") for line in take(0).decode().splitlines())
        return [Launch(short_name(name), *map(int, numbers)) for name, *numbers in lines]

    return count
