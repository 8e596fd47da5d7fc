"""Times single ops as the kernel, as the default, and in plain JAX and PyTorch."""

import argparse
import contextlib
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import plain_torch
from benchmarks.gpu import plain_jax, timing
from benchmarks.report import THREADS, print_header, print_row
from benchmarks.table import with_gradients, with_torch_gradients
from jaxops import default_implementation, ops
from jaxops._core.apply import registered_ops, samples_for
from jaxops._core.samples import Random, Sample, Tag

PEERS = ("plain JAX", "cuDNN", "PyTorch")
_BATCH = 16  # Rows that are compiled side by side, and then timed with nothing else running.
_PERIOD = 2**20 + 7  # Drawing more random numbers than this would take longer than the timing.


@dataclass(frozen=True)
class Row:
    sample: Sample
    dtype: str
    gradients: bool

    def __str__(self) -> str:
        return f"{self.sample.op} {self.sample.label}{', gradients' * self.gradients}, {self.dtype}"

    @cached_property
    def arrays(self) -> list[jax.Array]:
        rng = np.random.default_rng(0)

        def draw(x: Random) -> np.ndarray:
            """Whole rows repeat, since each coordinate of a box has its own mean."""
            rows = min(math.prod(x.shape[:-1]), _PERIOD // math.prod(x.shape[-1:]) | 1)
            some = replace(x, shape=(rows, *x.shape[-1:]))
            return np.resize(some.draw(rng, self.dtype), x.shape)

        return jax.device_put([draw(x) for x in self.sample.arrays])

    def function(self, namespace: Any, implementation: Any = None) -> Callable:
        def run(*arrays: jax.Array) -> Any:
            with default_implementation(implementation):
                return self.sample.run(namespace, *arrays)

        return with_gradients(run) if self.gradients else run

    def lower(self, namespace: Any, implementation: Any = None) -> Any:
        program = jax.jit(self.function(namespace, implementation))
        return program.lower(*self.sample.types(self.dtype))

    def lowered(self) -> dict[str, Any]:
        found = {"default": self.lower(ops), "plain JAX": self.lower(plain_jax.namespace("xla"))}
        with contextlib.suppress(NotImplementedError):  # The kernel may refuse a call.
            found["kernel"] = self.lower(ops, "native")
        return found

    def rivals(self) -> tuple[dict[str, timing.Run], str]:
        """Compiled, with no program twice; and what the default is."""
        lowered = self.lowered()
        text = lowered["default"].as_text()
        default = "other kernels" if "custom_call @jaxops_" in text else "XLA"
        if "kernel" in lowered and text == lowered["kernel"].as_text():
            default = "the kernel"
            del lowered["kernel"]
        rivals = {name: partial(x.compile(), *self.arrays) for name, x in lowered.items()}
        if self.sample.op in ("attention", "window_attention") and self.dtype != "float32":
            with contextlib.suppress(RuntimeError, ValueError):  # So may cuDNN.
                fused = self.lower(plain_jax.namespace("cudnn")).compile()
                rivals["cuDNN"] = partial(fused, *self.arrays)
        if plain_torch.takes(self.sample):
            bind = with_torch_gradients if self.gradients else partial
            tensors = map(timing.to_torch, self.arrays)
            rivals["PyTorch"] = bind(partial(self.sample.run, plain_torch), *tensors)
        return rivals, default


def timed(rows: list[Row]) -> Iterator[tuple[Row, str, dict[str, float]]]:
    """Each row that runs, what its default is, and its rivals' seconds."""
    for first in range(0, len(rows), _BATCH):
        batch = [replace(row) for row in rows[first : first + _BATCH]]  # Their arrays go with them.
        with ThreadPoolExecutor(THREADS) as pool:
            futures = [pool.submit(row.rivals) for row in batch]
        for row, future in zip(batch, futures, strict=True):
            if error := future.exception():
                print_row(row, f"failed: {error!r:.300}")
                timing.failures.append(str(row))
                continue
            rivals, default = future.result()
            # A flipped FP8 code changes its whole window, so `verify` compares those.
            limit = math.inf if "fp8" in str(row.sample) else 0.05
            times = timing.on_the_device(timing.agreeing(str(row), rivals, limit))
            if "default" not in times:
                continue
            if default == "the kernel":
                times["kernel"] = times["default"]
            yield row, default, times


def cells(times: dict[str, float], ours: str, others: tuple[str, ...]) -> list[str]:
    """Our time, and each other's over it. A star marks a time that had to be taken on the host."""

    def cell(name: str, figure: str) -> str:
        return figure + "*" * (times[name] < 0)

    ratios = (cell(x, f"{abs(times[x] / times[ours]):.2f}") if x in times else "" for x in others)
    return [cell(ours, f"{abs(times[ours]) * 1e6:.1f}"), *ratios]


def doubtful_first(samples: list[Sample]) -> list[Sample]:
    """The ops whose default can be a kernel lead, and each has one sample before any has two."""

    def rank(sample: Sample) -> tuple:
        op = registered_ops()[sample.op]
        turn = [x.label for x in samples if x.op == sample.op].index(sample.label)
        return not op.gpu_gain, turn, not op.multiplies

    return sorted(samples, key=rank)


def _rehearsed(rows: list[Row]) -> list[Row]:
    """All are lowered and have their arrays drawn, and the small ones are run."""
    for row in rows:
        row.lowered()
        if not row.gradients:
            jax.block_until_ready(replace(row).arrays)
    samples = {row.sample.op: row.sample for row in sorted(rows, key=lambda row: -_size(row))}
    least = min(map(_size, rows))
    return [x for x in rows if x.sample is samples[x.sample.op] and _size(x) <= max(least, 2**22)]


def _size(row: Row) -> float:
    return max(row.sample.macs / 500, *(math.prod(x.shape) for x in row.sample.arrays))


def table(samples: list[Sample], rehearse: bool) -> None:
    rows = [
        Row(sample, dtype, gradients)
        for sample in doubtful_first(samples)
        for dtype in timing.DTYPES
        for gradients in (False, True)
        if not (gradients and sample.op in ("to_fp8", "nms"))
    ]
    print("\nDevice time, with TF32 allowed to all. Each ratio is a time over the default's.\n")
    print_header("Op", "The default", "µs", "Kernel", *PEERS)
    for row, default, times in timed(_rehearsed(rows) if rehearse else rows):
        print_row(row, default, *cells(times, "default", ("kernel", *PEERS)))


def _bytes(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def bandwidth(samples: list[Sample], rehearse: bool) -> None:
    """Each op's first sample is grown until its first array is too large for any cache."""
    size, dtype = 2**23 if rehearse else 2**28, timing.DTYPES[0]
    copy = partial(jax.jit(jnp.copy), jnp.zeros(size // 4, "f4"))
    copy()
    rate = 2 * size / abs(timing.on_the_device({"copy": copy})["copy"])
    print(f"\nOn {size >> 20} MiB, a copy moves {rate / 1e9:.0f} GB/s.\n")
    print_header("Op", "The kernel's share of that", "µs", "Default", *PEERS)
    firsts = list({x.op: x for x in reversed(samples)}.values())[: 1 if rehearse else None]
    rows = [Row(x.grown(-(-size // _bytes(x.types(dtype)[0]))), dtype, False) for x in firsts]
    for row, _, times in (each for each in timed(rows) if "kernel" in each[2]):
        types = row.sample.types(dtype)
        moved = _bytes((types, jax.eval_shape(row.function(ops), *types)))
        share = moved / abs(times["kernel"]) / rate
        print_row(row, f"{share:.0%}", *cells(times, "kernel", ("default", *PEERS)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("ops", "deformable", "bandwidth"))
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    warnings.filterwarnings("error", "jaxops has no native")  # Or the default would be plain JAX.
    timing.start()
    wanted = arguments.step == "deformable"
    samples = [x for x in samples_for(Tag.GPU_TABLE) if ("deformable" in x.op) == wanted]
    if arguments.step == "bandwidth":
        bandwidth([x for x in samples if not registered_ops()[x.op].multiplies], arguments.rehearse)
    else:
        table(samples, arguments.rehearse)
    return int(bool(timing.failures))


if __name__ == "__main__":
    sys.exit(main())
