"""Times the CPU kernels on 1 to 16 cores. XLA makes a thread for each core that a process has."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import jax

from benchmarks.report import describe_machine, print_header, print_row
from jaxops import ops
from jaxops._core.apply import registered_ops, samples_for
from jaxops._core.samples import Tag
from jaxops._core.timing import race

COUNTS = (1, 2, 4, 8, 16)
# One sample of each op. Those that multiply come first.
SAMPLES = list({x.op: x for x in reversed(samples_for(Tag.CPU_TABLE | Tag.GPU_TABLE))}.values())
SAMPLES.sort(key=lambda sample: (not registered_ops()[sample.op].multiplies, sample.op))


def seconds(index: int) -> float:
    sample = SAMPLES[index]
    run = jax.jit(partial(sample.run, ops, implementation="native"))
    return race({0: partial(run, *jax.device_put(sample.inputs()))}, 1, turn=0.2)[0]


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    counts = [count for count in COUNTS if count <= len(cores)]
    describe_machine()
    print_header("Kernel, f32", "ms on 1 core", *(f"Speed-up on {n}" for n in counts[1:]))
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, os.sched_setaffinity, (0, cores[:n])))
            for n in counts
        ]
        for index in range(len(SAMPLES))[-2 if "--rehearse" in sys.argv else 0 :]:
            one, *others = (pool.submit(seconds, index).result() for pool in pools)
            print_row(SAMPLES[index], f"{1e3 * one:.3g}", *(f"{one / t:.1f}" for t in others))


if __name__ == "__main__":
    main()
