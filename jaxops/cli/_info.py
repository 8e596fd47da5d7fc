"""`jaxops info`."""

import argparse
import platform
from importlib import metadata

import jax

from jaxops._core import library
from jaxops._core.op import registered_ops
from jaxops._core.plan import Declaration
from jaxops._core.selection import resolve


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _kernel(op: Declaration, backend: str) -> str:
    choice = resolve(None)
    if choice == "reference":
        return "reference (JAXOPS_IMPLEMENTATION)"
    if backend != "cpu" or op.name not in library.CPU.kernels:
        return f"{'none' if choice else 'reference'} (no {backend} kernel)"
    preference = None if choice else op.prefer_reference.get(backend)
    if preference and preference.when is None:
        return f"reference ({preference.reason})"
    native = "native, with a backward kernel" if op.has_backward else "native"
    return f"{native} (reference {preference.reason})" if preference else native


def info(_: argparse.Namespace) -> None:
    """Show versions, devices, the CPU variant, and which kernel each op uses."""
    cpu, backend = library.CPU, jax.default_backend()
    cpu.check_variant()
    rows = {package: _version(package) for package in ("jaxops", "jax", "jaxlib")}
    rows["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    rows["devices"] = ", ".join(f"{d.device_kind}:{d.id}" for d in jax.devices())
    rows["CPU variant"] = cpu.problem or f"{cpu.variant} (of {', '.join(cpu.variants)})"
    kernels = {name: _kernel(op, backend) for name, op in sorted(registered_ops().items())}
    for name, value in rows.items():
        print(f"{name:20}{value}")
    print(f"\nOn {backend}:")
    for name, value in kernels.items():
        print(f"{name:20}{value}")
