import pytest

from jaxops._core.library import CPU
from tests.support import output_of, run_python


@pytest.mark.any_jax
@pytest.mark.parametrize("variant", [name for name in CPU.variants if name != CPU.variant])
@pytest.mark.processes
def test_kernels_of_the_other_variants(variant):
    chosen = "from jaxops._core.library import CPU; print(CPU.variant)"
    assert output_of(chosen, JAXOPS_CPU_VARIANT=variant).strip() == variant
    arguments = ["-m", "pytest", "-q", "--every-kernel", "-m", "kernel and not exhaustive"]
    arguments += ["-p", "no:cacheprovider"]
    result = run_python(*arguments, JAXOPS_CPU_VARIANT=variant)
    assert result.returncode == 0, result.stdout[-4000:]
