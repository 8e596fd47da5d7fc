"""Times rivals side by side."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from itertools import takewhile

import jax

from jaxops._core.library import CPU

THREADS = len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count()


def describe_machine(*peers: str) -> None:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", *peers))
    print(f"{platform.machine()}, {THREADS} threads, {CPU.variant} kernels; {versions}\n")


def race(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    patience: float = math.inf,
    is_warm: bool = False,
) -> dict[str, float]:
    """Each rival's median time in seconds.

    They take turns, so that a change in the machine's speed meets them all. A turn is as many
    calls as fit 0.1 s, and at least one. No round starts after `patience` seconds.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for run in () if is_warm else rivals.values():
        jax.block_until_ready(run())
    deadline = time.perf_counter() + patience
    for _ in takewhile(lambda _: time.perf_counter() < deadline, range(rounds)):
        for name, run in rivals.items():
            time.sleep(0.05)  # The last rival's threads spin for a while before they sleep.
            end = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < end:
                jax.block_until_ready(run())
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")
