"""The one place that chooses how a call is computed.

What the caller forces comes first, then a measured table, and then the op's rules of thumb. None of
them can pick a kernel that refuses the call. The choice is for the forward and the backward pass
together, and `backward_recipe` says what follows a kernel whose backward one is missing or refuses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxops._core import kernels, library
from jaxops._core.call import Call
from jaxops._core.device import Device
from jaxops._core.op import Choice
from jaxops._core.reference import Recipe

NO_GPU_GAIN = "since XLA moves about as few bytes, and can fuse it with its neighbours"


@dataclass(frozen=True)
class Decision:
    choice: Choice
    reason: str


def choose(call: Call, operands: Sequence[Any], device: Device) -> Decision:
    if call.chosen and call.chosen[0] == device.platform:
        return Decision(call.chosen[1], "as was chosen for both passes")
    call, inputs = replace(call, role="forward", saves=False), operands[: len(call.inputs)]
    native, is_forced = device.library, call.settings.implementation == "native"
    if native is None:
        if is_forced:
            raise NotImplementedError(_advice(call, f"there is no kernel for {device.platform}"))
        return Decision("plain", f"there are no kernels for {device.platform}")
    if problem := native.problem():
        if is_forced:
            raise RuntimeError(problem)
        library.warn_once(problem)
        return Decision("plain", f"the {native.title} kernels cannot be used")

    answer = kernels.ask(call, inputs, native)
    possible = candidates(call, inputs, answer)
    if is_forced:
        if possible == ["plain"]:
            raise NotImplementedError(_advice(call, answer.refusal))
        return _by_kernels(call, possible, answer, native)
    table = call.settings.table
    measured = None if table is None else table._look_up(call, inputs, device)
    if measured in possible:
        return Decision(measured, "as was measured")
    return _by_rule(call, inputs, device) or _by_kernels(call, possible, answer, native)


def candidates(call: Call, inputs: Sequence[Any], answer: kernels.Answer) -> list[Choice]:
    """The ways in which a call can be computed, from the most fused."""
    can: dict[Choice, bool] = {"kernel": not answer.refusal, "parts": _decomposes(call, inputs)}
    return [*(choice for choice in can if can[choice]), "plain"]


def recipe_for(choice: Choice, device: Device) -> Recipe:
    """Smaller ops round their factors as the device's kernels do, and a CPU's do not.

    On a CPU, XLA widens f16 to multiply it, so rounding to f16 would only lose range.
    """
    narrow: tuple[str, ...] = ("bfloat16", "float16")
    if device.library is library.CPU:
        narrow = () if choice == "parts" else ("bfloat16",)
    return Recipe(in_parts=choice == "parts", narrow=narrow)


def backward_recipe(call: Call, operands: Sequence[Any], native: library.Library) -> Recipe | None:
    """What follows a forward kernel, or `None` if a backward kernel takes the call."""
    if not kernels.ask(call, operands, native).refusal:
        return None
    return Recipe(in_parts=_decomposes(call, operands))


def _advice(call: Call, refusal: str) -> str:
    return f'{call.op.name}: {refusal}. Pass `implementation=None` or "reference".'


def _decomposes(call: Call, operands: Sequence[Any]) -> bool:
    parts = call.op.decomposition
    return parts is not None and parts.applies(**call.arguments(operands))


def _by_rule(call: Call, inputs: Sequence[Any], device: Device) -> Decision | None:
    assert device.library
    rules = [rule for rule in call.op.rules if rule.kind == device.library.kind]
    facts = {"device": device, "dtype": inputs[0].dtype, "allows_tf32": call.allows_tf32}
    facts["is_differentiated"] = bool(call.wrt)
    for rule in rules:
        if rule.when(**facts, **call.arguments(inputs)):
            has_parts = rule.choice == "parts" and _decomposes(call, inputs)
            return Decision("parts" if has_parts else "plain", rule.reason)
    if device.library.kind == "gpu" and not call.op.gpu_gain:
        return Decision("plain", NO_GPU_GAIN)
    return None


def _by_kernels(
    call: Call, possible: list[Choice], answer: kernels.Answer, native: library.Library
) -> Decision:
    """The most fused way, unless a gradient would then have to repeat the forward pass."""
    has_backward = kernels.name_of(replace(call, role="backward")) in native.kernels
    if call.wrt and not has_backward and "parts" in possible:
        return Decision("parts", "they have backward kernels")
    gain = call.op.gpu_gain if native.kind == "gpu" else ""
    return Decision(possible[0], answer.refusal or gain or "no rule of thumb speaks against it")
