"""Puts an emulated GPU in the CPU's place, for this process."""

import ctypes
import importlib.util
import sys

import jax


def install(path):
    """Must come before jaxops is imported, so that no CPU kernel can answer for a GPU one."""
    assert "jaxops" not in sys.modules
    sys.modules["_jaxops_cpu"] = None
    from jaxops._core import library

    spec = importlib.util.spec_from_file_location("_jaxops_emulated", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    pointer = ctypes.c_void_p
    emulate = ctypes.PYFUNCTYPE(pointer, pointer)(("emulate", ctypes.CDLL(path)))
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def wrap(handler):
        return jax.ffi.pycapsule(emulate(unwrap(handler, None)))

    handlers = {name: wrap(handler) for name, handler in module.handlers().items()}
    self_test = wrap(module.self_test())
    module.handlers, module.self_test = lambda: handlers, lambda: self_test
    library.LIBRARIES["cpu"] = library.GpuLibrary("emulated GPU", spec.name, "cpu", "cpu")
    return module
