"""A call as a kernel sees it, and what the kernel says about that call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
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


def operand_dtypes(call: Call, operands: Sequence[Any], native: library.Library) -> list:
    """A GPU kernel takes the factors of its products in one dtype."""
    if native.kind != "gpu":
        return [x.dtype for x in operands]
    choose = call.op.gpu_factor_dtype
    dtype = choose(call.role, **call.arguments(operands)) if choose else operands[0].dtype
    pairs = zip_longest(call.names, operands)
    return [dtype if name in call.op.gpu_factors else x.dtype for name, x in pairs]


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
        given["allow_tf32"] = int(_allows_tf32(call.settings.precision))
    names = {"operands": ",".join(operands), "results": ",".join(results)}
    return {"version": library.VERSION, **names, **given}


def _attribute(option: Any) -> int | float | str:
    if isinstance(option, tuple):  # As text, which can be hashed and so be a primitive's parameter.
        return ",".join(map(str, option))
    return option if isinstance(option, float) else int(option)


def _allows_tf32(precision: str | None) -> bool:
    """False for "highest", and for the dot algorithms that keep more bits than TF32 does."""
    return not re.fullmatch(r"highest|float32|F(32|64)_.*|.*_X\d", precision or "")


def ask(call: Call, operands: Sequence[Any], native: library.Library) -> Answer:
    """It needs no device. The library must have no `problem`."""
    if (kernel := name_of(call)) not in native.kernels:
        return Answer(f"there is no {native.title} kernel")
    call, dtypes = replace(call, workspace=None), operand_dtypes(call, operands, native)
    types = [jax.ShapeDtypeStruct(x.shape, t) for x, t in zip(operands, dtypes, strict=True)]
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
