"""scikit-build-core's build back end, which also asks for PyPI's nvcc where the build needs it."""

from typing import Any

import jaxops_toolchains
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_PREFIX = "cmake.define."


def _toolkit(config_settings: dict[str, Any] | None) -> list[str]:
    given = {key.removeprefix("skbuild."): x for key, x in (config_settings or {}).items()}
    defined = {key.removeprefix(_PREFIX): x for key, x in given.items() if key.startswith(_PREFIX)}
    return jaxops_toolchains.requirements(defined)


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _toolkit(config_settings)


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _toolkit(config_settings)
