"""The objects that the command's flags describe."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxops.media import read_mask
from jaxops.models import Prompt

UNNAMED = "object"
_LONGEST_LABEL = 200  # In bytes, which leaves room for a number in a file's name.
_MOST_LABELS = 255  # In one file. Each object takes 14 MB, and its own pass over each frame.


@dataclass
class Mention:
    """One `--object`, with the flags that follow it."""

    name: str | None
    flags: dict[str, list[Any]] = field(default_factory=dict)

    def once(self, flag: str, default: Any = None) -> Any:
        if len(values := self.flags.get(flag, [default])) > 1:
            raise ValueError(
                f"--{flag} is given {len(values)} times for one object. Start each object, and "
                "each further frame of one, with --object NAME."
            )
        return values[0]

    def prompts(self) -> dict[str | None, Prompt]:
        """By name. A mask with several labels gives an object for each."""
        on, off = self.flags.get("point", []), self.flags.get("exclude", [])
        box, file = self.once("box"), self.once("from-mask")
        if file and (on or off or box):
            raise ValueError("--from-mask cannot be combined with --point, --exclude or --box.")
        if not (file or on or box):
            raise ValueError(
                f"Say where {repr(self.name) if self.name else 'the object'} is with --point X,Y, "
                "--box X0,Y0,X1,Y1 or --from-mask MASK.png, or name it with --text."
            )
        if not file:
            return {self.name: Prompt(on + off, [1] * len(on) + [0] * len(off), box)}
        masks = _masks_in(file)
        if len(masks) == 1:
            return {self.name: Prompt(mask=masks.popitem()[1])}
        prefix = f"{self.name}-" if self.name else ""
        return {f"{prefix}{label}": Prompt(mask=mask) for label, mask in masks.items()}


def _masks_in(file: Path) -> dict[int, np.ndarray]:
    labels = read_mask(file)
    background, *objects = np.unique(labels).tolist()
    if background:
        raise ValueError(
            f"{file} has no background: the mask covers the whole picture. Make all but the object "
            "black or transparent."
        )
    if not objects:
        raise ValueError(f"{file} marks no object: the mask is empty.")
    if len(objects) > _MOST_LABELS:
        raise ValueError(f"{file} has {len(objects)} labels, over the limit of {_MOST_LABELS}.")
    return {label: labels == label for label in objects}


@dataclass(frozen=True)
class Objects:
    """`prompts` are by frame and name. `mask_files` has the (height, width) of each such input.

    With `--text` there are none of those, but only `phrases`, and objects appear as they are found.
    """

    names: list[str]
    are_named: bool
    prompts: dict[int, dict[str, Prompt]]
    mask_files: dict[Path, tuple[int, ...]]
    phrases: tuple[str, ...] = ()

    def may_be_found(self, name: str) -> bool:
        """Whether a detected object may come to have this name."""
        label, _, number = name.casefold().rpartition("-")
        return number.isdecimal() and label in (as_name(x).casefold() for x in self.phrases)


def as_name(label: str) -> str:
    """A detector's label, made fit to start the name of a folder."""
    plain = re.sub(r"^\.|[/\\\x00-\x1f\x7f-\x9f]", "_", label)
    return plain.encode(errors="replace")[:_LONGEST_LABEL].decode(errors="ignore")


def read_objects(mentions: list[Mention] | None, phrases: tuple[str, ...] | None) -> Objects:
    if phrases and mentions:
        raise ValueError("--text finds the objects, so it takes no --object and no prompts.")
    if phrases:
        return Objects([], True, {}, {}, phrases)
    mentions = mentions or [Mention(None)]
    names, are_named = dict[str, None](), True
    prompts, mask_files = dict[int, dict[str, Prompt]](), dict[Path, tuple[int, ...]]()
    for mention in mentions:
        is_stray = mention.name is None and len(mentions) > 1
        given = {} if is_stray and not mention.once("from-mask") else mention.prompts()
        if is_stray and len(given) < 2:
            raise ValueError("Put --object NAME before that object's --point, --box or --frame.")
        frame = mention.once("frame", 0)
        for chosen, prompt in given.items():
            name, are_named = chosen or UNNAMED, chosen is not None
            if name in prompts.setdefault(frame, {}):
                raise ValueError(f"{name!r} is prompted twice on frame {frame}.")
            names[name], prompts[frame][name] = None, prompt
            if prompt.mask is not None:
                mask_files[mention.once("from-mask")] = np.shape(prompt.mask)
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"Names must differ in more than their case, but are {', '.join(names)}.")
    return Objects(list(names), are_named, prompts, mask_files)
