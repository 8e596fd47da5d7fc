"""Makes docs/kernels.md, and the table of defaults in docs/gpu.md, from the ops' records."""

from collections import defaultdict
from dataclasses import replace

from jaxops._core import dispatch, library
from jaxops._core.apply import registered_ops
from jaxops._core.device import Device
from jaxops._core.op import always
from jaxops._core.samples import Tag
from jaxops.cli._info import TITLES, example

INTRODUCTION = """# What each op runs

This page is made from the ops' records, by `python -m tests.docs.reference`. `jaxops info` shows
the choices on your own device.

## Kernels and gradients

A gradient comes from the op's own backward kernel, from the smaller ops that it can be made of, or
from plain JAX. A call that the backward kernel does not take, such as a fused convolution or
[a very wide window layer](windows.md#gradients), uses the next of these. On a GPU,
`window_block` has no backward kernel.

The last two columns count the calls that the tests compare with an oracle, and those that
`jaxops verify` compares with the reference. Each is made in every dtype. FP8 results have tests of
their own, which compare codes.
"""
CPU_RULES = """
## Rules of thumb on a CPU

The default is the kernel, unless a row here applies or the kernel does not take the call.
These rules come from the [benchmarks](benchmarks.md#the-table) of one processor.
[A GPU has its own](gpu.md#the-default).
"""
GPU_HEADER = "Ops", "The default", "Exceptions"


def _capitalized(text):
    return text[0].upper() + text[1:]


def _table(header, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _gradient(op):
    if f"{op.name}_backward" in library.CPU.kernels:
        return "Its backward kernel"
    call, types = example(op)
    choice = dispatch.choose(replace(call, wrt=(0,)), types, Device.of("cpu")).choice
    return "Smaller ops" if choice == "parts" else "Plain JAX"


def _ops():
    for name, op in registered_ops().items():
        kernel, parts = (
            "Yes" if has else "No" for has in (name in library.CPU.kernels, op.decomposition)
        )
        counts = (len(op.samples_for(tag)) for tag in (Tag.CONFORMANCE, Tag.VERIFY))
        yield f"`{name}`", kernel, parts, _gradient(op), *counts


def _cpu_rules():
    names = defaultdict(list)
    for name, op in registered_ops().items():
        for rule in op.rules:
            if rule.kind == "cpu":
                names[TITLES[rule.choice], rule.reason].append(f"`{name}`")
    return [(", ".join(ops), *map(_capitalized, words)) for words, ops in names.items()]


def gpu_table():
    """That of docs/gpu.md."""
    names = defaultdict(list)
    for name, op in registered_ops().items():
        rules = [rule for rule in op.rules if rule.kind == "gpu"]
        exceptions = [f"{_capitalized(TITLES[rule.choice])} {rule.reason}." for rule in rules]
        default = f"Plain JAX, {dispatch.NO_GPU_GAIN}."
        if op.gpu_gain:
            default = f"The kernel, {op.gpu_gain}."
        elif rules and rules[-1].when is always:
            default = exceptions.pop()
        names[default, " ".join(exceptions) or "None"].append(f"`{name}`")
    return _table(GPU_HEADER, [(", ".join(ops), *words) for words, ops in names.items()])


def with_gpu_table(text):
    first = f"| {' | '.join(GPU_HEADER)} |"
    before, _, rest = text.partition(first)
    return before + gpu_table() + rest[rest.index("\n\n") :]


def page():
    header = "Op", "Has a kernel", "Has smaller ops", "Gradient", "Tested", "Verified"
    rules = _table(("Ops", "The default", "When, and why"), _cpu_rules())
    return "\n".join([INTRODUCTION, _table(header, _ops()), CPU_RULES, rules, ""])
