import pytest

from jaxops._core.library import CPU
from tests.support import output_of, run_python


@pytest.mark.parametrize("variant", [name for name in CPU.variants if name != CPU.variant])
def test_kernels_of_the_other_variants(variant):
    chosen = "from jaxops._core.library import CPU; print(CPU.variant)"
    assert output_of(chosen, JAXOPS_CPU_VARIANT=variant).strip() == variant
    arguments = [
        "-m",
        "pytest",
        "-q",
        "-m",
        "kernel",
        "-k",
        "not (reference or handler or (backward and (float16 or no-)))",
        "-p",
        "no:cacheprovider",
        "tests/conformance",
        "tests/ops",
    ]
    result = run_python(*arguments, JAXOPS_CPU_VARIANT=variant)
    assert result.returncode == 0, result.stdout[-4000:]
