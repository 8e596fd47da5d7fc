"""`--every-kernel` fails a run unless each kernel passed a test in every dtype that it has."""

import inspect
import re

import jax
import pytest

_FLOATS = ("float32", "float16", "bfloat16")
_ran = set()


def pytest_addoption(parser):
    parser.addoption("--every-kernel", action="store_true", help=__doc__)


@pytest.fixture
def run_counted(record_property):
    """Runs a function, and credits the kernels in its program to `dtype` if the test passes."""

    def run(dtype, function, *inputs):
        compiled = jax.jit(function).lower(*inputs).compile()
        results = compiled(*inputs)
        if all(x.size for x in jax.tree.leaves((inputs, results))):  # Or no kernel had any work.
            for kernel in re.findall(r'custom_call_target="jaxops_(\w+)"', compiled.as_text()):
                record_property("kernel", f"{kernel} in {dtype}")
        return results

    return run


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _ran.update(value for name, value in report.user_properties if name == "kernel")


def required():
    # Not at the top, since an emulator must be in place before jaxops is imported.
    from jaxops import ops
    from jaxops._core.apply import registered_ops
    from jaxops._core.device import Device

    native, wanted = Device.default().library, set()
    assert native.kernels, native.problem()
    for kernel in native.kernels:
        op = registered_ops().get(kernel.removesuffix("_backward"))
        if op is None:  # That of tests/kernels.
            wanted.add(f"{kernel} in float16")
            continue
        dtypes = set(_FLOATS)
        if kernel == op.name:
            dtypes |= set(op.signature.dtypes.get(next(iter(op.signature.inputs)), ())) - {
                "float64"
            }
            has_int8 = "int8" in inspect.signature(getattr(ops, kernel)).parameters
            # `window_block` leaves int8 to the kernels of `linear` and `mlp`.
            if native.kind == "cpu" and has_int8 and kernel != "window_block":
                dtypes.add("int8")
        wanted |= {f"{kernel} in {dtype}" for dtype in dtypes}
    return wanted


def pytest_sessionfinish(session):
    config = session.config
    if not config.getoption("--every-kernel") or hasattr(config, "workerinput"):
        return
    wanted, terminal = required(), config.pluginmanager.get_plugin("terminalreporter")
    terminal.ensure_newline()
    terminal.write_line(f"{len(wanted & _ran)} of {len(wanted)} pairs of kernel and dtype ran.")
    if missing := sorted(wanted - _ran):
        terminal.write_line(f"These did not: {', '.join(missing)}.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
