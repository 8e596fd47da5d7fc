"""Builds, verifies, sanitizes and times jaxops on this machine's GPU.

It needs no network. It uses the installed JAX, nanobind, CMake and Ninja, and for the timings
PyTorch and transformers. Each step takes a few minutes and can be run alone, after `build`.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
STEPS = (
    "build",
    "verify",
    "memcheck",
    "racecheck",
    "synccheck",
    "bandwidth",
    "ops",
    "deformable",
    "encoder",
    "tracker",
    "unets",
    "naf",
)


def commands(step: str, arguments: argparse.Namespace) -> list[list[str]]:
    python, folder = sys.executable, str(arguments.folder)
    if step == "build":
        toolchain = "none" if arguments.rehearse else "auto"
        options = [f"-DPython_EXECUTABLE={python}", f"-DJAXOPS_GPU={toolchain}"]
        configure = ["cmake", "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *options]
        return [configure, ["cmake", "--build", folder]]
    if step == "verify":
        return [[python, "-m", "jaxops", "verify"]]
    if step.endswith("check"):
        # Our kernels' names all hold the namespace. XLA probes for errors on purpose.
        tool = ["compute-sanitizer", f"--tool={step}", "--kernel-name=kns=jaxops"]
        tool += ["--error-exitcode=1", "--report-api-errors=no"]
        if arguments.rehearse:
            print("A rehearsal runs this step's work without", *tool, flush=True)
        return [[*([] if arguments.rehearse else tool), python, "-m", "benchmarks.gpu.exercise"]]
    flags = ["--rehearse"] * arguments.rehearse + ["--torch-compile"] * arguments.torch_compile
    return [[python, "-m", "benchmarks.gpu.measure", step, *flags]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}; or all")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/gpu", help="of the build")
    parser.add_argument("--torch-compile", action="store_true", help="also time a compiled encoder")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with less work")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()!r}")
    arguments.folder = arguments.folder.resolve()
    paths = [str(arguments.folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # PyTorch needs memory too.
        **({"JAX_PLATFORMS": "cpu"} if arguments.rehearse else {}),
    }
    if not arguments.rehearse and arguments.steps != ["build"]:
        probe = [sys.executable, "-c", "import jax; exit(jax.default_backend() != 'gpu')"]
        if subprocess.run(probe, env=environment).returncode:
            parser.error("this JAX finds no GPU; to try the script anyway, pass --rehearse")
    failed = []
    for step in arguments.steps or STEPS:
        print(f"\n## {step}\n", flush=True)
        for command in commands(step, arguments):
            try:
                subprocess.run(command, cwd=ROOT, env=environment, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                print(error, file=sys.stderr)
                failed.append(step)
                break
        if "build" in failed:
            break
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
