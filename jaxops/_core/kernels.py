"""A call as a kernel sees it, and what the kernel says about that call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import jax

from jaxops._core import library
from jaxops._core.call import Call
from jaxops._core.symbolic import is_known, typical


@dataclass(frozen=True)
class Answer:
    """Why the kernel does not take a call, or else the floats of workspace it wants per item."""

    refusal: str = ""
    workspace: int = 0


def name_of(call: Call) -> str:
    return f"{call.op.name}_backward" if call.role == "backward" else call.op.name


def prepared(call: Call, native: library.Library, *operands: Any) -> list:
    """A GPU kernel takes the factors of its products in one dtype."""

    def factor(x: Any) -> Any:
        if call.op.prepare_gpu_factor is None:
            return x.astype(operands[0].dtype)
        facts = {"is_nvidia": native.module.is_nvidia, "allows_tf32": call.allows_tf32}
        return call.op.prepare_gpu_factor(x, **facts, **call.arguments(operands))

    pairs = zip_longest(call.names, operands)
    return [factor(x) if name in call.op.gpu_factors else x for name, x in pairs]


def attributes(call: Call, native: library.Library) -> dict[str, int | float | str]:
    """Those of the custom call, but for its `batch_rank`. See ffi/common/call.h."""
    operands = [*call.names, *(x.name for x in call.kept)]
    results = [x.name for x in call.made]
    if call.role == "backward":
        operands += ["cotangent" for _ in call.differentiable]
        results = [call.names[i] for i in call.wrt]
    if call.workspace:
        results.append("workspace")
    given = {name: _attribute(value) for name, value in call.options}
    if native.kind == "gpu":
        given["allow_tf32"] = int(call.allows_tf32)
    names = {"operands": ",".join(operands), "results": ",".join(results)}
    return {"version": library.VERSION, **names, **given}


def _attribute(option: Any) -> int | float | str:
    if isinstance(option, tuple):  # As text, which can be hashed and so be a primitive's parameter.
        return ",".join(map(str, option))
    return option if isinstance(option, float) else int(option)


def ask(call: Call, operands: Sequence[Any], native: library.Library) -> Answer:
    """It needs no device. The library must have no `problem`."""
    if (kernel := name_of(call)) not in native.kernels:
        return Answer(f"there is no {native.title} kernel")
    call = replace(call, workspace=None)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    if native.kind == "gpu" and call.op.gpu_factors:
        types = jax.eval_shape(partial(prepared, call, native), *types)
    buffers = (
        [(x.dtype.name, list(map(typical, x.shape))) for x in group]
        for group in (types, call.results(types))
    )
    try:
        described = attributes(call, native) | {"batch_rank": call.rank}
        workspace = native.module.workspace(kernel, *buffers, described)
    except ValueError as error:
        return Answer(f"the {native.title} kernel does not take this call: {error}")
    if workspace and not all(is_known(*x.shape[call.rank :]) for x in types):
        return Answer(f"the {native.title} kernel's workspace would depend on a symbolic size")
    return Answer(workspace=workspace)
