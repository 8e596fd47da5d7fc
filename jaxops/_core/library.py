"""Loads the native kernels and registers them with XLA."""

import functools
import importlib
import os
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax.sharding import make_single_device_sharding

VERSION = "0.3.0"  # See `kVersion` in ffi/common/version.h.


def target_name(kernel: str) -> str:
    return f"jaxops_{kernel}"


_TOOLKITS = {
    "CUDA": " With an NVIDIA driver of 580 or later, that fetches nvcc itself. With an older one, "
    "first install CUDA Toolkit 12 and put its nvcc on the PATH.",
    "HIP": " That needs ROCm's compiler.",
}
_SELF_TEST = target_name("self_test")


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


_allow_partitioning = functools.cache(jax.ffi.register_ffi_target_as_batch_partitionable)


class Library:
    """One native module. `module` is `None` if it cannot be used."""

    kind: str  # "cpu" or "gpu", as an op's rules name it.

    def __init__(self, title: str, module_name: str, build_option: str = "") -> None:
        self.title = title
        self.kernels: frozenset[str] = frozenset()
        self._command = f"pip install --force-reinstall --no-deps .{build_option}"
        self.module, self._cause = self._import(module_name)

    @staticmethod
    def _import(name: str) -> tuple[Any, str]:
        try:
            module = importlib.import_module(name)
            offered = _jaxlib_ffi_version()
        except (ImportError, OSError) as error:
            return None, f"they did not load ({error})"
        if module.interface_version != VERSION:
            return None, "they were built from another version of jaxops"
        # Registering a handler that is too new would stop JAX's whole back end from starting.
        if module.ffi_version[0] != offered[0] or module.ffi_version > offered:
            return None, (
                f"they were built for XLA FFI version {module.ffi_version} and this jaxlib "
                f"has {offered}"
            )
        return module, ""

    def _register(self, handlers: Mapping[str, Any], xla_platform: str) -> None:
        for kernel, handler in handlers.items():
            jax.ffi.register_ffi_target(target_name(kernel), handler, platform=xla_platform)
            _allow_partitioning(target_name(kernel))
        self.kernels = frozenset(handlers)

    def _explain(self, cause: str) -> str:
        return (
            f"jaxops has no native {self.title} kernels: {cause}. To rebuild them, run "
            f"`{self._command}` in the jaxops checkout.{_TOOLKITS.get(self.title, '')}"
        )

    def problem(self) -> str:
        """Why the kernels cannot run, if they cannot."""
        return self._cause and self._explain(self._cause)


class CpuLibrary(Library):
    kind = "cpu"

    def __init__(self) -> None:
        super().__init__("CPU", "_jaxops_cpu")
        variants = self.module.variants() if self.module else {}
        self.variants: tuple[str, ...] = tuple(variants)
        self.variant: str = os.environ.get("JAXOPS_CPU_VARIANT") or next(iter(variants), "")
        self._register(variants.get(self.variant, {}), "cpu")

    def problem(self) -> str:
        if self.variants and self.variant not in self.variants:
            raise ValueError(
                f"JAXOPS_CPU_VARIANT is {self.variant!r}, but this processor and build "
                f"have only {', '.join(self.variants)}."
            )
        return super().problem()


class GpuLibrary(Library):
    kind = "gpu"

    def __init__(self, title: str, module_name: str, platform: str, xla_platform: str) -> None:
        super().__init__(title, module_name, f" -C cmake.define.JAXOPS_GPU={title.lower()}")
        self._platform = platform
        if self.module:
            self._register(self.module.handlers(), xla_platform)
            jax.ffi.register_ffi_target(_SELF_TEST, self.module.self_test(), platform=xla_platform)

    @functools.cached_property
    def _fault(self) -> str:
        """What the self-test finds on one device of each kind."""
        try:
            devices = jax.local_devices(backend=self._platform)
        except RuntimeError:  # The program is being lowered for another machine.
            return ""
        # A new thread is outside the caller's trace, mesh and other contexts.
        with ThreadPoolExecutor(1) as thread:
            for kind, device in {d.device_kind: d for d in reversed(devices)}.items():
                if fault := thread.submit(_self_test, device).result():
                    return (
                        f"those built for {self.module.architectures} failed their self-test on "
                        f"{kind} ({fault})"
                    )
        return ""

    def problem(self) -> str:
        problem = super().problem() or (self._fault and self._explain(self._fault))
        if self.module and problem and jax.process_count() > 1:
            raise RuntimeError(
                f"{problem} With plain JAX, this process would differ from its peers."
            )
        return problem


def _self_test(device: Any) -> str:
    """Runs it as any kernel is run, by XLA. Gives what is wrong, or nothing."""
    call = jax.ffi.ffi_call(_SELF_TEST, jax.ShapeDtypeStruct((1,), "float32"))
    try:
        jax.jit(call, out_shardings=make_single_device_sharding(device))().block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        if fault := str(error).partition("jaxops self_test: ")[2]:
            return fault.splitlines()[0]
        raise  # Such as a lack of memory, which may pass.
    return ""


# Loaded on import, so that an exported program finds its targets without tracing an op. Problems
# are reported on first use.
CPU = CpuLibrary()
LIBRARIES: dict[str, Library] = {
    "cpu": CPU,
    "cuda": GpuLibrary("CUDA", "_jaxops_cuda", "cuda", "CUDA"),
    "rocm": GpuLibrary("HIP", "_jaxops_hip", "rocm", "ROCM"),
}


def platform_of(device: Any) -> str:
    """The name by which JAX lowers for a device. `device.platform` says only "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return next((name for name in LIBRARIES if name in device.client.platform_version), "gpu")


@functools.cache
def warn_once(problem: str) -> None:
    warnings.warn(f"{problem} Until then, slower plain JAX is used.", RuntimeWarning, stacklevel=2)
