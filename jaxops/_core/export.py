"""What `jax.export` needs to know of the kernels."""

import jax

from jaxops._core.library import LIBRARIES, target_name


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts the native kernels.

    The program then runs where the same version of jaxops has been imported.
    """
    kernels = sorted({name for library in LIBRARIES.values() for name in library.kernels})
    return [jax.export.DisabledSafetyCheck.custom_call(target_name(name)) for name in kernels]
