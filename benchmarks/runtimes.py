"""ONNX Runtime and OpenVINO as peers."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import THREADS


def on_onnx_runtime(model: Path | bytes) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def on_openvino(model: Path | bytes) -> Callable[..., Any]:
    sys.modules["openvino_telemetry"] = None  # Or the import would report itself to its makers.
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def one_operator(
    name: str, inputs: list, constants: dict[int, Any] | None = None, **attributes: Any
) -> dict[str, Callable[[], Any]]:
    """Both runtimes on one ONNX operator. `constants` are further inputs, by their place."""
    from onnx import helper, numpy_helper

    inputs, constants = [np.ascontiguousarray(x) for x in inputs], constants or {}
    names = [f"input{i}" for i in range(len(inputs) + len(constants))]
    fed = [name for i, name in enumerate(names) if i not in constants]
    graph = helper.make_graph(
        [helper.make_node(name, names, ["out"], **attributes)],
        name,
        [
            helper.make_tensor_value_info(each, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for each, x in zip(fed, inputs, strict=True)
        ],
        [helper.make_empty_tensor_value_info("out")],
        [numpy_helper.from_array(np.ascontiguousarray(x), names[i]) for i, x in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    runtimes = {"ONNX Runtime": on_onnx_runtime, "OpenVINO": on_openvino}
    return {
        name: partial(load(model.SerializeToString()), *inputs) for name, load in runtimes.items()
    }
