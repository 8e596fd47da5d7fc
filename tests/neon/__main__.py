"""`python -m tests.neon [PYTEST ARGUMENTS]` runs the kernel tests on an emulated Arm processor.

`QEMU_CPU=cortex-a72` chooses one without dot products.
"""

import os
import sys

from tests.neon.build import build

paths = os.pathsep.join(filter(None, [str(build()), os.environ.get("PYTHONPATH")]))
command = [sys.executable, "-m", "pytest", "-p", "tests.neon.plugin", "-m", "kernel", *sys.argv[1:]]
os.execve(sys.executable, command, os.environ | {"PYTHONPATH": paths, "JAXOPS_CPU_VARIANT": "neon"})
