"""Loads the native kernels and registers them with XLA."""

import functools
import importlib
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import jax

# Must equal `kInterfaceVersion` in ffi/module.cc.
INTERFACE_VERSION = 1


def target_name(kernel: str) -> str:
    return f"jaxops_{kernel}"


@dataclass(frozen=True)
class Library:
    """What loading found. `problem` says why there are no kernels, if there are none."""

    variants: tuple[str, ...] = ()
    variant: str = ""
    kernels: frozenset[str] = frozenset()
    problem: str = ""

    def check_variant(self) -> None:
        if self.variants and self.variant not in self.variants:
            raise ValueError(
                f"JAXOPS_CPU_VARIANT is {self.variant!r}, but this processor and build "
                f"have only {', '.join(self.variants)}."
            )


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def _unusable(cause: str) -> Library:
    return Library(
        problem=f"jaxops has no native CPU kernels: {cause}. To rebuild them, run "
        "`pip install --force-reinstall --no-deps .` in the jaxops checkout."
    )


def _load() -> Library:
    try:
        module = importlib.import_module("_jaxops_cpu")
        offered = _jaxlib_ffi_version()
    except (ImportError, OSError) as error:
        return _unusable(f"they did not load ({error})")
    if module.interface_version != INTERFACE_VERSION:
        return _unusable("they were built from another version of jaxops")
    # Registering a handler that is too new would stop JAX's whole CPU back end from starting.
    if module.ffi_version[0] != offered[0] or module.ffi_version > offered:
        return _unusable(
            f"they were built for XLA FFI version {module.ffi_version} and this jaxlib "
            f"has {offered}"
        )
    variants = module.variants()
    variant = os.environ.get("JAXOPS_CPU_VARIANT") or next(iter(variants))
    handlers = variants.get(variant, {})
    for kernel, handler in handlers.items():
        jax.ffi.register_ffi_target(target_name(kernel), handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(target_name(kernel))
    return Library(tuple(variants), variant, frozenset(handlers))


# Loaded on import, so that an exported program finds its targets without tracing an op. Problems
# are reported on first use.
CPU = _load()


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"{problem} Until then, slower plain JAX is used.", RuntimeWarning, stacklevel=2)


def has_kernel(kernel: str, platform: str, *, required: bool) -> bool:
    """Whether `kernel` can run on `platform`. If `required`, raises where it cannot."""
    if platform == "cpu":
        CPU.check_variant()
        if kernel in CPU.kernels:
            return True
        if CPU.problem and required:
            raise RuntimeError(CPU.problem)
        if CPU.problem:
            _warn_once(CPU.problem)
    if required:
        raise NotImplementedError(
            f"{kernel}: there is no native kernel for {platform}. "
            'Pass `implementation=None` or "reference".'
        )
    return False
