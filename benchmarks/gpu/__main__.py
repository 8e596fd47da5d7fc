"""Builds, verifies, sanitizes and times jaxops on this machine's GPU.

It needs no network. It uses the installed JAX, nanobind, CMake, Ninja and nvcc, and for the timings
PyTorch and transformers. Each of the three commands starts with the build and ends within its time.
A step can also be run alone, after `build`.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu.runner import ROOT, Step, run_step

# The steps of each command after its build, and their shares of the time that is left.
COMMANDS = {
    "kernels": {"verify": 4, "ops": 9, "deformable": 2, "bandwidth": 1},
    "sanitizers": {"compile": 2, "memcheck": 3, "synccheck": 2, "racecheck": 4},
    "models": {"tracker": 4, "encoder": 4, "unets": 2, "naf": 2, "threads": 3},
}
STEPS = ["build", *(step for steps in COMMANDS.values() for step in steps)]
# XLA's programs beside the kernels need not be fast there, and the sanitizers share them.
UNTUNED = "--xla_gpu_autotune_level=0"


def module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", name, *arguments]


def build(arguments: argparse.Namespace) -> Step:
    """Beside `baseline` it has only this processor's best CPU variant."""
    has_avx512 = "avx512vl" in Path("/proc/cpuinfo").read_text()
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "JAXOPS_GPU": "none" if arguments.rehearse else "cuda",
        "CMAKE_CUDA_FLAGS_RELEASE": "-O3 -DNDEBUG -lineinfo",
        "JAXOPS_AVX2": not has_avx512,
        "JAXOPS_AVX512": has_avx512,
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    folder = str(arguments.folder)
    configure = ["cmake", "-B", folder, "-G", "Ninja", *options]
    return Step([configure, ["cmake", "--build", folder]])


def step_for(name: str, arguments: argparse.Namespace) -> Step:
    rehearse = ["--rehearse"] * arguments.rehearse
    quick = {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {UNTUNED}",
        "JAX_COMPILATION_CACHE_DIR": str(arguments.folder / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if name == "build":
        return build(arguments)
    if name == "verify":
        return Step([module("benchmarks.gpu.verify", *rehearse)], quick)
    if name in COMMANDS["sanitizers"]:
        # Our kernels' names all hold the namespace. XLA probes for errors on purpose.
        tool = ["compute-sanitizer", f"--tool={name}", "--kernel-name=kns=jaxops"]
        tool += ["--error-exitcode=1", "--report-api-errors=no"]
        tool *= name != "compile" and not arguments.rehearse
        # f16 differs from bf16 only in its conversions.
        types = ("bfloat16", "default"), ("float32", "default"), ("float32", "highest")
        work = [module("benchmarks.gpu.exercise", *each, *rehearse) for each in types]
        return Step([tool + each for each in work], quick, at_once=True)
    if name == "threads":
        return Step([module("benchmarks.gpu.threads", *rehearse)], {"JAX_PLATFORMS": "cpu"})
    if name in COMMANDS["kernels"]:
        return Step([module("benchmarks.gpu.ops", name, *rehearse)])
    more = ["--torch-compile"] * arguments.torch_compile
    return Step([module("benchmarks.gpu.models", name, *rehearse, *more)])


def run_command(name: str, arguments: argparse.Namespace, environment: dict) -> dict[str, str]:
    """Gives each step's outcome. What a step leaves of its time goes to the later ones."""
    end, outcomes = time.monotonic() + 60 * arguments.minutes, {}
    shares = {"build": 0, **COMMANDS[name]} if name in COMMANDS else {name: 1}
    while shares:
        step, total = next(iter(shares)), sum(shares.values())
        seconds = (end - time.monotonic()) * (shares.pop(step) / total or 1)
        report = arguments.out / f"{step}.md"
        outcomes[step] = run_step(step_for(step, arguments), environment, seconds, report)
        if outcomes.get("build", "passed") != "passed":
            break
    return outcomes


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    names = f"the commands {', '.join(COMMANDS)}; all of them; or the steps {', '.join(STEPS)}"
    parser.add_argument("names", nargs="*", metavar="NAME", default=["all"], help=names)
    parser.add_argument("--folder", type=Path, default=ROOT / "build/gpu", help="of the build")
    parser.add_argument("--out", type=Path, help="for each step's report; `results` in that folder")
    parser.add_argument("--minutes", type=float, default=8, help="for each NAME; 8 unless given")
    parser.add_argument("--torch-compile", action="store_true", help="also time a compiled encoder")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with less work")
    arguments = parser.parse_args()
    arguments.names = [
        x for name in arguments.names for x in (COMMANDS if name == "all" else [name])
    ]
    if unknown := set(arguments.names) - {*COMMANDS, *STEPS}:
        parser.error(f"there is no command or step {unknown.pop()!r}")
    arguments.folder = arguments.folder.resolve()
    arguments.out = arguments.out or arguments.folder / "results"
    if not arguments.rehearse and arguments.names != ["build"]:
        probe = [sys.executable, "-c", "import jax; exit(jax.default_backend() != 'gpu')"]
        if subprocess.run(
            probe, env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "0"}
        ).returncode:
            parser.error("this JAX finds no GPU; to try the script anyway, pass --rehearse")
    return arguments


def main() -> int:
    arguments = parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    paths = [str(arguments.folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "JAX_PLATFORMS": "cpu" if arguments.rehearse else "cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # PyTorch and other processes need memory too.
    }
    outcomes = {}
    for name in arguments.names:
        outcomes |= run_command(name, arguments, environment)
        if outcomes.get("build", "passed") != "passed":
            break
    print("", *(f"{step}: {outcome}" for step, outcome in outcomes.items()), sep="\n")
    print(f"The reports are in {arguments.out}.")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
