"""Decides which GPU modules to build, and with which nvcc. Both pip and CMake ask it.

Run as a script, it takes CMake's settings as NAME=VALUE, and prints the plan as CMake's commands.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

PYPI_TOOLKIT = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"  # PyPI has no whole nvcc 12.
CHOICES = ("auto", "none", "cuda", "hip", "cuda;hip", "hip;cuda")
OLDEST_CHIP, OLDEST_NVCC = 75, 12
DRIVER_FOR_13 = 580
WITHOUT_NVIDIA_GPU = "80-real;90"  # A plain number also embeds PTX, for chips that are newer.
WITHOUT_AMD_GPU = "gfx90a;gfx942;gfx1100"


@dataclass(frozen=True)
class Cuda:
    """`nvcc` is `None` where it is to come from PyPI. A `problem` means that there is no build."""

    nvcc: str | None
    chips: tuple[int, ...]
    is_required: bool
    problem: str = ""


def _output(*command: str) -> str:
    """Nothing, if the program is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def _choice(settings: Mapping[str, str]) -> list[str]:
    choice = settings.get("JAXOPS_GPU") or os.environ.get("JAXOPS_GPU") or "auto"
    if choice not in CHOICES:
        sys.exit(f"JAXOPS_GPU must be auto, none, cuda, hip or cuda;hip, not `{choice}`.")
    return choice.split(";")


def _asked_architectures(settings: Mapping[str, str]) -> str:
    return settings.get("CMAKE_CUDA_ARCHITECTURES") or os.environ.get("CUDAARCHS", "")


def _major_version(nvcc: str) -> int:
    return int([*re.findall(r"release (\d+)", _output(nvcc, "--version")), 0][0])


def cuda(settings: Mapping[str, str]) -> Cuda | None:
    """`None` if nothing asks for the CUDA module, and there is no NVIDIA GPU in sight."""
    choice, is_asked = _choice(settings), bool(_asked_architectures(settings))
    if choice != ["auto"] and "cuda" not in choice:
        return None
    query = "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"
    gpus = re.findall(r"(\d+)\.(\d), (\d+)\.", _output("nvidia-smi", *query))
    is_required = is_asked or "cuda" in choice
    if not (gpus or is_required):
        return None
    chips = tuple(sorted({int(major + minor) for major, minor, _ in gpus}))
    if chips and not is_asked and chips[-1] < OLDEST_CHIP:
        problem = f"they need sm_{OLDEST_CHIP} or later, and this machine's GPUs are older"
        return Cuda(None, chips, is_required, problem)

    if named := settings.get("CMAKE_CUDA_COMPILER") or os.environ.get("CUDACXX"):
        return Cuda(named, chips, is_required)
    # Architectures that are asked for may be another machine's, and so may its driver be.
    runs_13 = is_asked or all(int(driver) >= DRIVER_FOR_13 for *_, driver in gpus)
    in_toolkit = os.environ.get("CUDA_PATH") and Path(os.environ["CUDA_PATH"], "bin/nvcc")
    for nvcc in filter(None, map(shutil.which, ("nvcc", in_toolkit or ""))):
        if (version := _major_version(nvcc)) == OLDEST_NVCC or (version > OLDEST_NVCC and runs_13):
            return Cuda(str(nvcc), chips, is_required)
    problem = (
        f"this NVIDIA driver is older than {DRIVER_FOR_13}, so they need nvcc 12. Install CUDA "
        "Toolkit 12 and put its nvcc on the PATH, or update the driver"
    )
    return Cuda(None, chips, is_required, "" if runs_13 else problem)


def requirements(settings: Mapping[str, str]) -> list[str]:
    """What the build needs from PyPI, beyond what pyproject.toml lists."""
    plan = cuda(settings)
    return [PYPI_TOOLKIT] if plan and not plan.nvcc and not plan.problem else []


def _architectures_for(chips: tuple[int, ...], nvcc: str) -> str:
    """For each chip, the newest architecture up to its own that nvcc knows."""
    known = [int(n) for n in re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))]
    chosen = {max((n for n in known if n <= chip), default=0) for chip in chips}
    return ";".join(str(n) for n in sorted(chosen) if n >= OLDEST_CHIP) or WITHOUT_NVIDIA_GPU


def cuda_variables(settings: Mapping[str, str]) -> dict[str, object]:
    if (plan := cuda(settings)) is None:
        return {}
    nvcc, flags, problem = plan.nvcc, "", plan.problem
    if not (nvcc or problem):
        files = (x for each in metadata.distributions(name="nvidia-cuda-nvcc") for x in each.files)
        if path := next((Path(x.locate()) for x in files if x.name == "nvcc"), None):
            # This nvcc looks for its libraries in `lib64`, and the wheels have them in `lib`.
            nvcc, flags = str(path), f"-L{path.parents[1] / 'lib'}"
        else:
            problem = f'there is no nvcc. Put one on the PATH, or `pip install "{PYPI_TOOLKIT}"`'
    if problem or not nvcc:
        return {"cuda_is_required": plan.is_required, "cuda_problem": problem}
    return {
        "cuda_is_required": plan.is_required,
        "cuda_compiler": nvcc,
        "cuda_flags": flags,
        "cuda_architectures": _asked_architectures(settings)
        or _architectures_for(plan.chips, nvcc),
    }


def hip_variables(settings: Mapping[str, str]) -> dict[str, object]:
    choice, asked = _choice(settings), settings.get("CMAKE_HIP_ARCHITECTURES")
    if choice != ["auto"] and "hip" not in choice:
        return {}
    chips = ";".join(sorted({*re.findall(r"gfx[1-9][0-9a-f]+", _output("rocm_agent_enumerator"))}))
    is_required = bool(asked) or "hip" in choice
    if not (chips or is_required):
        return {}
    return {"hip_is_required": is_required, "hip_architectures": asked or chips or WITHOUT_AMD_GPU}


if __name__ == "__main__":
    given = dict(argument.split("=", 1) for argument in sys.argv[1:])
    for name, value in (cuda_variables(given) | hip_variables(given)).items():
        print(f"set({name} [==[{value}]==])")
