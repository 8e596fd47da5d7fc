import jax
import numpy as np
import pytest

import jaxops
from jaxops import ops
from jaxops._core.library import CPU
from tests.support import output_of, run_python

X = np.zeros(2, "f4")
USE = """
import warnings, numpy as np, jaxops
x = np.zeros(2, "f4")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(jaxops.ops.softmax(x), jaxops.ops.layer_norm(x, x, x + 1))
print(*(warning.message for warning in caught), sep="\\n")
try:
    jaxops.ops.softmax(x, implementation="native")
except RuntimeError as error:
    print(error)
"""


def test_the_context_reaches_a_function_that_is_already_compiled():
    compiled = jax.jit(lambda x: ops.softmax(x))

    def is_native(function=compiled):
        return "jaxops_softmax" in function.lower(X).as_text()

    assert is_native()
    with jaxops.default_implementation("reference"):
        assert not is_native()
        assert is_native(jax.jit(lambda x: ops.softmax(x, implementation="native")))
        with jaxops.default_implementation(None):
            assert is_native()
    assert is_native()
    with pytest.raises(ValueError, match="got 'fast'"):
        jaxops.default_implementation("fast")


def test_the_environment_variable():
    code = "import jax, jaxops; print(jax.make_jaxpr(jaxops.ops.softmax)(jax.numpy.ones(2)))"
    assert "jaxops_softmax" not in output_of(code, JAXOPS_IMPLEMENTATION="reference")


@pytest.mark.parametrize("variable", ["JAXOPS_IMPLEMENTATION", "JAXOPS_CPU_VARIANT"])
def test_a_wrong_setting_is_an_error(variable):
    result = run_python("-c", USE, **{variable: "turbo"})
    assert result.returncode == 1
    assert f"ValueError: {variable}" in result.stderr
    assert "'turbo'" in result.stderr


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("import sys; sys.modules['_jaxops_cpu'] = None", "did not load"),
        ("import _jaxops_cpu as m; m.ffi_version = (0, 999)", "XLA FFI version (0, 999)"),
        ("import _jaxops_cpu as m; m.interface_version = 0", "another version of jaxops"),
    ],
)
def test_an_unusable_library_warns_once_and_native_raises(sabotage, cause):
    values, warning, error = output_of(sabotage + USE).splitlines()
    assert values == "[0.5 0.5] [1. 1.]"
    for message in (warning, error):
        assert cause in message
        assert "pip install" in message


def test_a_tpu_takes_the_reference_and_native_raises():
    def lower(implementation):
        def loss(x):
            return ops.linear(x, np.eye(2, dtype="f4"), implementation=implementation).sum()

        return jax.jit(jax.value_and_grad(loss)).trace(X).lower(lowering_platforms=("tpu",))

    assert "custom_call" not in lower(None).as_text()
    with pytest.raises(NotImplementedError, match="there is no kernel for tpu"):
        lower("native")


def test_import_needs_no_extra_and_their_absence_names_them():
    absent = ["PIL", "av", "filelock", "huggingface_hub", "imagecodecs", "safetensors", "skimage"]
    absent += ["tifffile", "torch", "transformers"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import jaxops
for use in (jaxops.models.Sam2.from_pretrained, jaxops.media.read_image):
    try:
        use("tests/conftest.py" if use is jaxops.media.read_image else "some/thing")
    except ImportError as error:
        print(error)
"""
    hub, image = output_of(code).splitlines()
    assert '".[hub]"' in hub
    assert '".[image]"' in image


def test_the_fastest_variant_is_the_default():
    code = "from jaxops._core.library import CPU; print(CPU.variant)"
    best = next(name for name in ("avx512", "avx2", "neon", "baseline") if name in CPU.variants)
    assert output_of(code, JAXOPS_CPU_VARIANT="").strip() == best
