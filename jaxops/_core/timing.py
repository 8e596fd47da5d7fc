"""Times rivals side by side."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import jax

Name = TypeVar("Name", bound=Hashable)


def race(
    rivals: Mapping[Name, Callable[[], object]],
    rounds: int,
    patience: float = math.inf,
    is_warm: bool = False,
    turn: float = 0.1,
    pause: float = 0.05,
) -> dict[Name, float]:
    """Each rival's median time in seconds.

    They take turns, so that a change in the machine's speed meets them all.

    Args:
      patience: No round but the first starts after this many seconds.
      turn: A turn is as many calls as fit this many seconds, and at least one.
      pause: Before each turn, since another library's threads spin for a while before they sleep.
    """
    samples: dict[Name, list[float]] = {name: [] for name in rivals}
    for run in () if is_warm else rivals.values():
        jax.block_until_ready(run())
    deadline = time.perf_counter() + patience
    for _ in range(rounds):
        for name, run in rivals.items():
            time.sleep(pause)
            end = time.perf_counter() + turn
            while True:
                start = time.perf_counter()
                jax.block_until_ready(run())
                samples[name].append((now := time.perf_counter()) - start)
                if now >= end:
                    break
        if time.perf_counter() > deadline:
            break
    return {name: statistics.median(times) for name, times in samples.items()}
