"""Gives each process of pytest an Arm process of its own."""

import os
import subprocess
from pathlib import Path

import _jaxops_cpu

_program = Path(_jaxops_cpu.__file__).with_name("server")
(_input, _to), (_from, _output) = os.pipe(), os.pipe()
_server = subprocess.Popen(["qemu-aarch64", _program], stdin=_input, stdout=_output)
os.close(_input)
os.close(_output)
_jaxops_cpu.connect(_to, _from)


def pytest_unconfigure():
    os.close(_to)
    _server.wait()
