import json
import os

import jax
import pytest
from hypothesis import settings

from tests.emulator import device
from tests.models import scenes

# `JAX_PLATFORMS=cuda pytest -m "kernel or gpu"` tests a GPU.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
# Compiling many small programs takes most of the tests' time, and LLVM's passes most of that.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version_info__ < (0, 11):  # The older emitters compile in half the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
if "JAXOPS_EMULATED" in os.environ:
    device.install(os.environ["JAXOPS_EMULATED"])
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_itemcollected(item):
    """What the reference computes does not depend on the back end."""
    if hasattr(item, "callspec") and item.callspec.params.get("implementation") == "reference":
        item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Each compiled program holds memory mappings, and a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    """The folder of a small SAM 2 with random weights."""
    shapes = json.loads((scenes.RECORDED / "small_shapes.json").read_text())
    return scenes.write_small_checkpoint(tmp_path_factory.mktemp("small"), shapes)


@pytest.fixture(scope="session")
def video_checkpoint(tmp_path_factory):
    """The folder of one that also tracks."""
    from tests.models import clips  # It imports jaxops, which must wait for the emulator.

    shapes = json.loads((scenes.RECORDED / "small_video_shapes.json").read_text())
    return clips.write_checkpoint(tmp_path_factory.mktemp("video"), shapes)


@pytest.fixture(scope="module")
def sam(video_checkpoint):
    from jaxops.models import Sam2

    return Sam2.from_pretrained(video_checkpoint)
