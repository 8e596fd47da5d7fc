"""Prints the benchmarks' tables."""

import os
import platform
from importlib import metadata

from jaxops._core.library import CPU

THREADS = len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count()


def describe_machine(*peers: str) -> None:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", *peers))
    print(f"{platform.machine()}, {THREADS} threads, {CPU.variant} kernels; {versions}\n")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")
