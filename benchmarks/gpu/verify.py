"""Runs `jaxops verify` with a process for each op, since most of its time goes to compiling."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

from benchmarks.report import THREADS
from jaxops._core.apply import registered_ops
from jaxops._core.samples import Tag


def verify(op: str) -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", "jaxops", "verify", op]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main() -> int:
    ops = registered_ops()
    names = sorted(ops, key=lambda name: -len(ops[name].samples_for(Tag.VERIFY)))
    names = names[-2:] if "--rehearse" in sys.argv else names
    shown, failures = {"All cases passed."}, 0
    with ThreadPoolExecutor(THREADS) as pool:
        for future in as_completed(pool.submit(verify, name) for name in names):
            lines = future.result().stdout.splitlines()
            print(*(line for line in lines if line not in shown), sep="\n")  # The set-up only once.
            shown.update(lines)
            failures += future.result().returncode != 0
    print(f"\n{len(names) - failures} of {len(names)} ops passed.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
