"""Compiles the GPU module's own sources as C++, under AddressSanitizer, for an imitated chip."""

import hashlib
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jaxlib
import nanobind

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("JAXOPS_EMULATOR_CACHE") or ROOT / "build/emulator")
MODULE = "_jaxops_emulated"
CHIPS = {
    "sm_89": ["-DJAXOPS_MMA", "-DJAXOPS_E4M3"],
    "gfx942": ["-DJAXOPS_MFMA"],
    "gfx1100": ["-DJAXOPS_WMMA11"],
    "gfx1201": ["-DJAXOPS_WMMA12", "-DJAXOPS_E4M3"],
    "plain": [],  # No matrix instructions.
}
COUNTING = "sm_90"  # This one counts accesses to memory, and has no sanitizer. See counters.cc.
COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
COMMON += ["-DJAXOPS_WITH_TEST_KERNELS"]
SHARED = {Path(nanobind.source_dir(), "nb_combined.cpp"): ["-O0"], "ffi/common/call.cc": ["-O1"]}
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
SANITIZE = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
COUNT = ["-DJAXOPS_COUNTING", *CHIPS["sm_89"], "-fsanitize=thread", "-fno-threadsafe-statics"]
COUNT += ["--param=tsan-instrument-func-entry-exit=0", "-Wno-class-memaccess"]
HEADERS = [
    f"-isystem{folder}"
    for folder in (
        sysconfig.get_path("include"),
        nanobind.include_dir(),
        Path(nanobind.source_dir()).parent / "ext/robin_map/include",
        Path(jaxlib.__path__[0], "include"),
    )
]


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _make(target, command, folder):
    """Runs `command` for `target`, unless that has been done."""
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", partial], cwd=folder, check=True)
        partial.replace(target)
    return target


def compile_object(source, flags, root=ROOT, compiler=("g++", "-mavx2", "-mf16c")):
    command = [
        *compiler,
        *COMMON,
        *flags,
        "-I.",
        f"-idirafter{ROOT}",
        *HEADERS,
        "-x",
        "c++",
        source,
    ]
    text = subprocess.check_output([*command, "-E"], cwd=root)
    return _make(CACHE / f"{_digest(compiler, flags, text)}.o", [*command, "-c"], root)


def link(command, objects):
    return _make(CACHE / f"{_digest(objects)}.so", [*command, *objects], ROOT)


def compile_kernels(source, chip, root=ROOT):
    vendor = '-DJAXOPS_VENDOR_HEADER="tests/emulator/vendor.h"'
    flags = COUNT if chip == COUNTING else ["-g1", *SANITIZE, *CHIPS[chip]]
    return compile_object(source, ["-O1", *STRICT, vendor, *flags], root)


def build(chip, replacements=None):
    """The path of the module. `replacements` gives objects to use in place of some sources."""
    names = [f"-DJAXOPS_MODULE={MODULE}", '-DJAXOPS_ARCHITECTURES="emulated"']
    host = SHARED | {
        "ffi/gpu_module.cc": ["-O0", *names],
        "tests/emulator/xla.cc": ["-O2", *STRICT],
        "tests/emulator/instructions.cc": ["-O3", *STRICT],
        # Its copies must be calls, which the sanitizer checks.
        "tests/emulator/machine.cc": ["-O2", "-fno-builtin", *STRICT],
    }
    if chip == COUNTING:
        host["tests/emulator/counters.cc"] = ["-O2", "-DJAXOPS_COUNTING", *STRICT]
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("ffi/**/*.cu")}
    sources.add("tests/kernels/gpu.cu")
    replacements = replacements or {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        kernels = pool.map(lambda s: compile_kernels(s, chip), sorted(sources - set(replacements)))
        rest = pool.map(compile_object, host, host.values())
        # The linker keeps the first copy of an inline function.
        objects = [*replacements.values(), *kernels, *rest]
    return link(["g++", "-shared", *([] if chip == COUNTING else SANITIZE)], objects)


def environment(module):
    """The variables under which the tests run `module`'s kernels in place of the CPU's."""
    # libstdc++ too, or the sanitizer does not find the function that throws exceptions.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "JAXOPS_EMULATED": str(module),
        "JAX_PLATFORMS": "cpu",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }
