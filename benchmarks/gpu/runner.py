"""Runs a step's processes within a deadline, and writes down what they print as they go."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Step:
    """Its commands run in turn until one fails, or else all `at_once`."""

    commands: list[list[str]]
    environment: Mapping[str, str] = field(default_factory=dict)
    at_once: bool = False


def run_step(step: Step, environment: Mapping[str, str], seconds: float, report: Path) -> str:
    """Gives "passed", or what went wrong. The report is shown too."""
    start, outcome = time.monotonic(), "passed"
    report.write_text(f"\n## {report.stem}\n\n")
    with report.open("a") as file, report.open(errors="replace") as written:

        def wait(process: subprocess.Popen) -> None:
            while process.poll() is None:
                print(written.read(), end="", flush=True)
                if time.monotonic() > start + seconds:
                    raise TimeoutError("stopped at its deadline")
                time.sleep(0.1)

        options = {"cwd": ROOT, "env": {**environment, **step.environment}, "stdout": file}
        try:
            for commands in [step.commands] if step.at_once else [[x] for x in step.commands]:
                with contextlib.ExitStack() as stack:
                    processes = [stack.enter_context(_started(x, options)) for x in commands]
                    for process in processes:
                        wait(process)
                if status := next((x.returncode for x in processes if x.returncode), 0):
                    outcome = f"failed with status {status}"
                    break
        except OSError as error:
            outcome = str(error)
        print(f"\nAfter {time.monotonic() - start:.0f} s: {outcome}.", file=file, flush=True)
        sys.stdout.write(written.read())
    return outcome


@contextlib.contextmanager
def _started(command: list[str], options: dict) -> Iterator[subprocess.Popen]:
    """Afterwards, nothing that the command has started is left to disturb the next step."""
    process = subprocess.Popen(command, stderr=subprocess.STDOUT, process_group=0, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
