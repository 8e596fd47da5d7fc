"""`jaxops info`."""

import argparse
import platform
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxops import ops
from jaxops._core import choices, dispatch, library
from jaxops._core.apply import registered_ops
from jaxops._core.device import Device
from jaxops._core.op import Op
from jaxops._core.samples import Tag
from jaxops._core.selection import resolve

TITLES = {"kernel": "the kernel", "parts": "smaller ops", "plain": "plain JAX"}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def example(op: Op) -> tuple[Any, list]:
    """The call that the op's first sample makes, and the types of its operands."""
    sample = op.samples_for(Tag.TRANSFORMS | Tag.VERIFY)[0]
    jaxpr = jax.make_jaxpr(partial(sample.run, ops))(*sample.types()).jaxpr
    (equation,) = _equations(jaxpr, f"jaxops_{op.name}")
    return equation.params["call"], [x.aval for x in equation.invars]


def _equations(jaxpr: Any, name: str) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, name)


def _explain(op: Op, device: Device) -> Iterator[str]:
    """What the op's first sample takes, and each rule that could give a call another choice."""
    if resolve(None) == "reference":
        yield "the reference, as JAXOPS_IMPLEMENTATION says"
        return
    call, types = example(op)
    try:
        alone, paired = (dispatch.choose(c, types, device) for c in (call, replace(call, wrt=(0,))))
    except RuntimeError as error:
        yield f"none: {error}"
        return
    yield f"{TITLES[alone.choice]} ({alone.reason})"
    if paired.choice != alone.choice:
        yield f"under a gradient, {TITLES[paired.choice]} ({paired.reason})"
    has_rules = device.library and not resolve(None) and alone.reason != dispatch.NO_GPU_GAIN
    for rule in op.rules if has_rules else ():
        if device.library and rule.kind == device.library.kind and rule.reason != alone.reason:
            yield f"but {TITLES[rule.choice]} {rule.reason}"


def print_setup() -> None:
    """What a bug report needs to know."""
    cpu, backend = library.CPU, library.platform_of(jax.devices()[0])
    rows = {package: _version(package) for package in ("jaxops", "jax", "jaxlib")}
    rows["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    rows["devices"] = ", ".join(f"{d.device_kind}:{d.id}" for d in jax.devices())
    rows["CPU variant"] = cpu.problem() or f"{cpu.variant} (of {', '.join(cpu.variants)})"
    for name, each in library.LIBRARIES.items():
        if each.kind == "gpu":
            built = f"built for {each.module.architectures}" if each.module else "none"
            rows[f"{each.title} kernels"] = (name == backend and each.problem()) or built
    for name, value in rows.items():
        print(f"{name:28}{value}")


def info(_: argparse.Namespace) -> None:
    """Show versions, devices, the kernels that were built, and what each op uses and why."""
    device, table = Device.default(), choices.active()
    with warnings.catch_warnings(action="ignore"):  # The set-up says why kernels cannot be used.
        lines = {name: list(_explain(op, device)) for name, op in registered_ops().items()}
    print_setup()
    print(f"\nOn {device}:")
    for name, (first, *others) in lines.items():
        print(f"{name:28}{first}")
        for line in others:
            print(textwrap.fill(line, 100, initial_indent=" " * 28, subsequent_indent=" " * 30))
    if table is not None:
        print(f"\n{choices.VARIABLE} overrules these. {table!r}")
