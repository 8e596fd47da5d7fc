"""What `jax.export` needs to know of the kernels."""

import jax

from jaxops._core.library import target_name
from jaxops._core.op import registered_ops


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts the native kernels.

    The program then runs where the same version of jaxops has been imported.
    """
    kernels = [*registered_ops()]
    kernels += [f"{name}_backward" for name, op in registered_ops().items() if op.has_backward]
    return [jax.export.DisabledSafetyCheck.custom_call(target_name(name)) for name in kernels]
