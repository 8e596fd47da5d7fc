"""What the choice of a kernel may know about a device."""

import functools
import platform as host
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxops._core import library

_ASSUMED = {"rocm": "gfx942"}  # Where a program is lowered with no such device at hand.
_ASSUMED_OTHERWISE = "sm_90"


@dataclass(frozen=True)
class Device:
    """`platform` is JAX's name for lowering. `architecture` is a CPU variant, or a GPU's chip."""

    platform: str
    name: str
    architecture: str

    @classmethod
    def default(cls) -> Self:
        """The device that JAX compiles for, unless a program's arguments lie elsewhere."""
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        if chosen is None or isinstance(chosen, str):
            chosen = jax.local_devices(backend=chosen)[0]
        return cls._describe(library.platform_of(chosen), chosen)

    @classmethod
    def of(cls, platform: str) -> Self:
        if (default := cls.default()).platform == platform:
            return default
        try:
            return cls._describe(platform, jax.local_devices(backend=platform)[0])
        except RuntimeError:  # The program is being lowered for another machine.
            return cls._describe(platform, None)

    @classmethod
    def _describe(cls, platform: str, device: Any) -> Self:
        native = library.LIBRARIES.get(platform)
        if isinstance(native, library.CpuLibrary):
            return cls(platform, _processor(), native.variant)
        # CUDA's plugin gives "9.0", and ROCm's "gfx942".
        chip = re.sub(r"^(\d+)\.", r"sm_\1", getattr(device, "compute_capability", ""))
        assumed = _ASSUMED.get(platform, _ASSUMED_OTHERWISE) if native else platform
        return cls(platform, getattr(device, "device_kind", platform), chip or assumed)

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture})"

    @property
    def library(self) -> library.Library | None:
        return library.LIBRARIES.get(self.platform)

    def has_matrix_units(self, dtype: Any, allows_tf32: bool) -> bool:
        """Whether our GPU kernels multiply that dtype with matrix instructions on this chip."""
        if self.architecture.startswith("sm_"):
            return int(self.architecture[3:]) >= 80 and (allows_tf32 or dtype != jnp.float32)
        if self.architecture.startswith(("gfx11", "gfx120")):
            return dtype != jnp.float32
        return self.architecture.startswith(("gfx90a", "gfx942"))


@functools.cache
def _processor() -> str:
    """A virtual machine may give many generations one name, so its numbers count too."""
    path = Path("/proc/cpuinfo")
    text = path.read_text().partition("\n\n")[0] if path.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model|CPU part)\s*: (.*)$", text, re.M))
    name = fields.pop("model name", host.machine())
    return ", ".join([name, *map(" ".join, fields.items())])
