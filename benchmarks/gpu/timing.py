"""Times rivals on a device, and checks that they agree."""

import itertools
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import torch

from jaxops._core.accuracy import relative_error
from jaxops._core.timing import race
from jaxops.cli._info import print_setup

Name = TypeVar("Name", bound=Hashable)
Run = Callable[[], Any]

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"
QUEUED = 10 if ON_GPU else 1  # Calls per wait, so that the device never idles between them.
ROUNDS = 5 if ON_GPU else 1
DTYPES = ("bfloat16", "float32") if ON_GPU else ("float32",)  # bf16 peers crawl on a CPU.
_GAP = 0.002  # Seconds around each rival's turn, since the host's and the device's clocks differ.

failures: list[str] = []  # The rows in which ours did not run, or a rival's result differed.


def start() -> None:
    print_setup()
    print(f"{'torch':28}{torch.__version__}")
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)


def to_torch(x: jax.Array) -> torch.Tensor:
    return torch.tensor(np.asarray(x).astype("f4")).to(DEVICE, getattr(torch, x.dtype.name))


def _excerpt(result: Any) -> np.ndarray:
    """Some of the last array of a result."""
    x = jax.tree.leaves(result)[-1]
    x = x.reshape(-1)[::101].float().cpu() if isinstance(x, torch.Tensor) else np.ravel(x)[::101]
    return np.asarray(x).astype("f4")


def agreeing(label: str, rivals: Mapping[str, Run], limit: float = 0.05) -> dict[str, Run]:
    """Those that run, and give what the first of them does. The others say why not."""
    able, want = {}, None
    for name, run in rivals.items():
        try:
            got = _excerpt(run())
        except (RuntimeError, NotImplementedError, ValueError) as reason:
            print(f"| {label} | {name} did not run: {str(reason).splitlines()[0]} |")
            if name.startswith(("default", "kernel", "jaxops")):
                failures.append(label)
            continue
        want = got if want is None else want
        if (error := relative_error(got, want)) < limit:
            able[name] = run
        else:
            print(f"| {label} | {name} differs from {next(iter(able), name)} by {error:.2g} |")
            failures.append(label)
    return able


def _queued(run: Run) -> Any:
    for _ in range(QUEUED):
        result = run()
    if ON_GPU and isinstance(jax.tree.leaves(result)[0], torch.Tensor):
        torch.cuda.synchronize()
    return jax.block_until_ready(result)


def on_the_host(rivals: Mapping[Name, Run]) -> dict[Name, float]:
    """Seconds per call, with dispatch and the gaps between kernels."""
    times = race({name: partial(_queued, run) for name, run in rivals.items()}, ROUNDS)
    return {name: seconds / QUEUED for name, seconds in times.items()}


def on_the_device(rivals: Mapping[Name, Run]) -> dict[Name, float]:
    """Seconds per call in which a kernel or a copy ran, by the profiler. All must have run before.

    A rival in whose turn the profiler saw no such work has the host's time, negated.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for i, run in enumerate(rivals.values()):
                with jax.profiler.TraceAnnotation(f"rival {i}"):
                    time.sleep(_GAP)
                    _queued(run)
                    time.sleep(_GAP)
        (path,) = Path(folder).rglob("*.xplane.pb")
        events = list(_events(jax.profiler.ProfileData.from_file(str(path))))
    turns = {name: span for name, span, _ in events if name.startswith("rival ")}
    work = sorted(span for _, span, is_work in events if is_work)
    times = {}
    for i, name in enumerate(rivals):
        first, last = turns[f"rival {i}"]
        busy = _covered([span for span in work if first <= span[0] <= last])
        times[name] = (busy or -(last - first - 2e9 * _GAP)) * 1e-9 / QUEUED
    return times


def _events(profile: Any) -> Iterator[tuple[str, tuple[float, float], bool]]:
    """Each one's name, its span in nanoseconds, and whether it is the device's work."""
    for plane in profile.planes:
        for event in itertools.chain.from_iterable(line.events for line in plane.lines):
            is_work = plane.name.startswith("/device:") if ON_GPU else "hlo_op" in dict(event.stats)
            yield event.name, (event.start_ns, event.end_ns), is_work


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of sorted spans."""
    total, reached = 0.0, 0.0
    for first, last in spans:
        total += max(last - max(first, reached), 0)
        reached = max(reached, last)
    return total
