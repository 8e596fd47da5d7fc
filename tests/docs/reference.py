"""Writes docs/api.md and docs/kernels.md from the code: `python -m tests.docs.reference`."""

import dataclasses
import inspect

import jaxops
from jaxops._saving.kinds import BLOCKS
from jaxops.cli._main import _parser
from tests.docs import kernels
from tests.support import ROOT

PAGE, KERNELS_PAGE = ROOT / "docs/api.md", ROOT / "docs/kernels.md"
GPU_PAGE = PAGE.with_name("gpu.md")
MODULES = (jaxops.ops, jaxops.nn, jaxops.models, jaxops.media, jaxops)
# The classes whose fields are public.
RECORDS = {"Prompt", "Segmentation", "Sam2Features", "Sam2Masks", "SwinOutput", "Dinov2Output"}
RECORDS |= {"Detections", "EncodedImage", *BLOCKS}
INTRODUCTION = """# API reference

These are all the public names. A program written against them keeps working in later releases.
`help(name)` gives each one's shapes and arguments. This page is made from the code, by
`python -m tests.docs.reference`.
"""
# This page is checked where Flax is not installed.
FLAX = """## `jaxops.flax`

It has `Block` and `attention_fn`, which have [a page of their own](flax.md).
"""


def _signature(function):
    def plain(parameter):
        default = parameter.default
        if isinstance(default, type) and default is not parameter.empty:
            default = default.__name__
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([plain(each) for each in parameters if each.name != "self"])


def _line(name, thing, arguments=""):
    text = inspect.getdoc(thing) if thing.__doc__ else ""
    summary = " ".join(text.split("\n\n")[0].split())
    return f"- `{name}{arguments}`" + f": {summary}" * bool(summary)


def _class_lines(name, kind):
    yield _line(name, kind, _signature(kind) if name in RECORDS else "")
    if settings := getattr(kind, "_SETTINGS", None):
        defaults = (f"`{field.name}={field.default!r}`" for field in dataclasses.fields(settings))
        yield f"  - Its settings, with their defaults: {', '.join(defaults)}."
    members = {}
    for base in kind.__mro__:
        if base.__module__.startswith("jaxops"):
            members |= {key: member for key, member in vars(base).items() if key not in members}
    for key, member in members.items():
        if key.startswith("_") and key != "__call__":
            continue
        if isinstance(member, property):
            yield "  " + _line(f".{key}", member)
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            function = getattr(kind, key)
            yield "  " + _line(f".{key}", function, _signature(function))


def _command_lines():
    for name, command in _parser()._subparsers._group_actions[0].choices.items():
        usage = " ".join(command.format_usage().split()[3:]).replace("[-h]", "").strip()
        yield f"- `{' '.join(['jaxops', name, usage]).strip()}`: {command.description}"


def page():
    lines = [INTRODUCTION]
    for module in MODULES:
        lines.append(f"## `{module.__name__}`\n")
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing):
                lines += _class_lines(name, thing)
            elif not inspect.ismodule(thing):
                lines.append(_line(name, thing, _signature(thing)))
        lines.append("")
    return "\n".join([*lines, FLAX, "## The command\n", *_command_lines(), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
    KERNELS_PAGE.write_text(kernels.page())
    GPU_PAGE.write_text(kernels.with_gpu_table(GPU_PAGE.read_text()))
