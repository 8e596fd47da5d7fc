"""`python -m tests.emulator CHIP [PYTEST ARGUMENTS]` runs the kernel tests on an imitated GPU."""

import os
import sys

from tests.emulator import build

if len(sys.argv) < 2 or sys.argv[1] not in build.CHIPS:
    sys.exit(f"The first argument must be one of {', '.join(build.CHIPS)}.")
# A sanitizer's report goes to the process's own stderr, which pytest would otherwise swallow.
command = [sys.executable, "-m", "pytest", "--capture=sys", "-m", "kernel or gpu", *sys.argv[2:]]
os.execve(sys.executable, command, os.environ | build.environment(build.build(sys.argv[1])))
