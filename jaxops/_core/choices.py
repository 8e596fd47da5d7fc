"""A table of measured choices, which `jaxops.tune` makes. See docs/tuning.md for its file."""

import functools
import json
import os
import typing
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import jax

from jaxops._core import library
from jaxops._core.device import Device
from jaxops._core.files import replacing
from jaxops._core.formats import VERSION_KEY, cause_of, format_version
from jaxops._core.op import Choice

FORMAT_VERSION = 1
VARIABLE = "JAXOPS_CHOICES"

_active = jax.make_user_context(None)  # It is part of `jax.jit`'s cache key.
_contexts: ContextVar[tuple[AbstractContextManager, ...]] = ContextVar("jaxops_choices", default=())


@dataclass(frozen=True)
class Measurement:
    """`seconds` has each candidate that gave the right result. `rule` is the rule of thumb's."""

    choice: Choice
    rule: Choice
    seconds: Mapping[Choice, float]


class Choices:
    """Which implementation each call of an op takes on one kind of device, as `tune` measured.

    As a context, it applies to what the current thread traces there. Printing it shows the times.
    """

    def __init__(self, device: Device, measurements: Mapping[str, Measurement]) -> None:
        self._device, self._measurements = device, dict(measurements)
        self._key = device, frozenset((key, x.choice) for key, x in measurements.items())

    def __eq__(self, other: object) -> bool:
        return type(other) is Choices and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __len__(self) -> int:
        return len(self._measurements)

    def __repr__(self) -> str:
        lines = [f"Choices on {self._device}"]
        for call, each in self._measurements.items():
            times = ", ".join(f"{name} {1e3 * t:.3g} ms" for name, t in each.seconds.items())
            change = f", in place of {each.rule}" if each.choice != each.rule else ""
            lines += [call, f"    {each.choice}{change}: {times}"]
        return "\n".join(lines)

    def __enter__(self) -> Self:
        self._check_device("This table of choices")
        context = applying(self)
        context.__enter__()
        _contexts.set((*_contexts.get(), context))
        return self

    def __exit__(self, *error: Any) -> None:
        *outer, context = _contexts.get()
        _contexts.set(tuple(outer))
        context.__exit__(*error)

    def _check_device(self, name: object) -> None:
        if self._device != (here := Device.default()):
            raise ValueError(
                f"{name} was measured on {self._device}, but this device is {here}. Run "
                "`jaxops.tune` again here."
            )

    def _look_up(self, call: Any, operands: Sequence[Any], device: Device) -> Choice | None:
        found = self._measurements.get(call.describe(operands)) if device == self._device else None
        return found.choice if found else None

    def save(self, path: str | os.PathLike) -> None:
        """Writes JSON, which `load` reads and the variable `JAXOPS_CHOICES` applies."""
        contents = {
            VERSION_KEY: FORMAT_VERSION,
            "jaxops": library.VERSION,
            "device": asdict(self._device),
            "calls": {call: asdict(each) for call, each in self._measurements.items()},
        }
        with replacing(Path(path).expanduser()) as draft:
            draft.write_text(json.dumps(contents, indent=2) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Reads what `save` wrote. A table from another version of jaxops is refused."""
        path = Path(path).expanduser()
        try:
            contents = dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError):
            contents = {}
        if not format_version(path, contents, FORMAT_VERSION) or "calls" not in contents:
            raise ValueError(f"{path} is cut off, or is not a table from `jaxops.tune`.")
        if (version := contents.get("jaxops")) != library.VERSION:
            raise ValueError(
                f"{path} was measured with the kernels of jaxops {version}, but this is jaxops "
                f"{library.VERSION}. Run `jaxops.tune` again."
            )
        try:
            calls = {call: _measurement(fields) for call, fields in contents["calls"].items()}
            return cls(Device(**contents["device"]), calls)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {cause_of(error)}.") from None


def _measurement(fields: Mapping[str, Any]) -> Measurement:
    choice, seconds = fields["choice"], fields["seconds"].items()
    if choice not in typing.get_args(Choice):
        raise ValueError(f"a choice must be one of {typing.get_args(Choice)}, not {choice!r}")
    return Measurement(choice, fields["rule"], {name: float(time) for name, time in seconds})


def applying(table: Choices | None) -> AbstractContextManager:
    return _active(table)


@functools.cache
def _from_environment() -> Choices | None:
    if not (path := os.environ.get(VARIABLE)):
        return None
    if not Path(path).expanduser().is_file():
        raise FileNotFoundError(f"{VARIABLE} is {path}, which is not a file.")
    table = Choices.load(path)
    table._check_device(path)
    return table


def entered() -> Choices | None:
    """The table of the innermost `with`."""
    return _active.value


def active() -> Choices | None:
    return _from_environment() if entered() is None else entered()
