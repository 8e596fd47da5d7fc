"""Cross-compiles the kernels, and compiles the module that calls them."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.emulator.build import ROOT, SHARED, STRICT, compile_object, link

ARM = "aarch64-linux-gnu-g++"
VARIANT = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-DJAXOPS_VARIANT=neon", "-DJAXOPS_NEON"]


def build():
    """A folder with the module, and the server in it."""
    kernels = {
        *ROOT.glob("ffi/ops/*/cpu*.cc"),
        *ROOT.glob("ffi/cpu/*.cc"),
        ROOT / "tests/kernels/cpu.cc",
    }
    kernels = sorted(str(path.relative_to(ROOT)) for path in kernels if path.stem != "context")
    host = SHARED | {"tests/neon/host.cc": ["-O0"]}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        variant = pool.map(lambda s: compile_object(s, VARIANT + STRICT, compiler=[ARM]), kernels)
        rest = pool.map(
            lambda source: compile_object(source, ["-O0", *STRICT], compiler=[ARM]),
            ["ffi/cpu/context.cc", "tests/neon/server.cc"],
        )
        module = link(["g++", "-shared"], list(pool.map(compile_object, host, host.values())))
        variant = list(variant)
        server = link([ARM, "-static"], [*variant, *rest])
    check = ["bash", ".ci/check_objects", "aarch64-linux-gnu-nm", "neon", *variant]
    subprocess.run(check, cwd=ROOT, check=True)
    folder = server.with_suffix(".neon")
    folder.mkdir(exist_ok=True)
    shutil.copy(module, folder / "_jaxops_cpu.so")
    shutil.copy(server, folder / "server")
    return folder
