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
    choice, native = resolve(None), library.LIBRARIES.get(backend)
    if choice == "reference":
        return "reference (JAXOPS_IMPLEMENTATION)"
    if native is None or native.problem() or op.name not in native.kernels:
        return f"{'none' if choice else 'reference'} (no {backend} kernel)"
    preference = None if choice else op.prefer_reference.get(native.kind)
    if preference and preference.when is None:
        return f"reference ({preference.reason})"
    text = "native, with a backward kernel" if op.has_backward else "native"
    if preference is None:
        return text
    return f"{text} ({'smaller ops' if preference.instead else 'reference'} {preference.reason})"


def print_setup() -> None:
    """What a bug report needs to know."""
    cpu, backend = library.CPU, library.platform_of(jax.devices()[0])
    rows = {package: _version(package) for package in ("jaxops", "jax", "jaxlib")}
    rows["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    rows["devices"] = ", ".join(f"{d.device_kind}:{d.id}" for d in jax.devices())
    rows["CPU variant"] = cpu.problem() or f"{cpu.variant} (of {', '.join(cpu.variants)})"
    for name, each in library.LIBRARIES.items():
        if each.kind == "gpu":
            built = f"built for {each.module.architectures}" if each.module else "none"
            rows[f"{each.title} kernels"] = (name == backend and each.problem()) or built
    for name, value in rows.items():
        print(f"{name:28}{value}")


def info(_: argparse.Namespace) -> None:
    """Show versions, devices, the kernels that were built, and which one each op uses."""
    backend = library.platform_of(jax.devices()[0])
    kernels = {name: _kernel(op, backend) for name, op in sorted(registered_ops().items())}
    print_setup()
    print(f"\nOn {backend}:")
    for name, value in kernels.items():
        print(f"{name:28}{value}")
