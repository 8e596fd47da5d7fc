"""What `jaxops.tune` gains on the rows of single ops: `python -m benchmarks.tuning [WORD ...]`."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import jax

import jaxops
from benchmarks import ops
from benchmarks.report import describe_machine, print_header, print_row
from benchmarks.table import Job
from jaxops._core.timing import race


def _times(job: Job) -> dict[str, float]:
    """Ways that lower to the same program are timed as one, so noise cannot tell them apart."""
    ways: dict[str, AbstractContextManager] = {
        "kernel": jaxops.default_implementation("native"),
        "plain": jaxops.default_implementation("reference"),
        "rule": nullcontext(),
        "tuned": jaxops.tune(job.function, *job.arguments),
    }
    programs: dict[str, Callable] = {}
    texts = {}
    for name, context in ways.items():
        with context:
            lowered = jax.jit(job.function).lower(*job.arguments)
        texts[name] = lowered.as_text()
        if texts[name] not in programs:
            programs[texts[name]] = partial(lowered.compile(), *job.arguments)
    seconds = race(programs, 7, patience=6)
    return {name: seconds[text] for name, text in texts.items()}


if __name__ == "__main__":
    describe_machine()
    print_header("Work", "Kernel, ms", "Plain JAX, ms", "Default over the best", "Tuned over it")
    for label, make in ops.WORK.items():
        if any(word in label for word in sys.argv[1:] or [""]):
            kernel, plain, *chosen = _times(make(1)).values()
            ratios = (f"{seconds / min(kernel, plain):.2f}" for seconds in chosen)
            print_row(label, f"{1e3 * kernel:.3g}", f"{1e3 * plain:.3g}", *ratios)
