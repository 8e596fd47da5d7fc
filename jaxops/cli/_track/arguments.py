"""The command's arguments, and the objects that they describe."""

import argparse
import re
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxops.cli import _segment
from jaxops.media import read_image
from jaxops.models import Prompt

UNNAMED = "object"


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

    def prompt(self) -> Prompt:
        on, off = self.flags.get("point", []), self.flags.get("exclude", [])
        box, file = self.once("box"), self.once("from-mask")
        if file and (on or off or box):
            raise ValueError("--from-mask cannot be combined with --point, --exclude or --box.")
        if file:
            return Prompt(mask=read_image(file).any(-1))
        if not (on or box):
            raise ValueError(
                f"Say where {repr(self.name) if self.name else 'the object'} is with --point X,Y, "
                "--box X0,Y0,X1,Y1 or --from-mask MASK.png."
            )
        return Prompt(on + off, [1] * len(on) + [0] * len(off), box)


class _InOrder(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        mentions = namespace.mentions = namespace.mentions or []
        if flag == "--object" or not mentions:
            mentions.append(Mention(value if flag == "--object" else None))
        mentions[-1].flags.setdefault(flag.removeprefix("--"), []).append(value)


def _name(text: str) -> str:
    """A name becomes a folder's."""
    if not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*", text) or len(text.encode()) > 255:
        raise argparse.ArgumentTypeError(
            f"expected a short name with no slash and no leading dot, got {text!r}"
        )
    return text


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, got {text!r}")
    return int(text)


def _rate(text: str) -> Fraction:
    if not re.fullmatch(r"\d+(\.\d+|/[1-9]\d*)?", text) or not 0.01 <= Fraction(text) <= 1000:
        raise argparse.ArgumentTypeError(f"expected a rate from 0.01 to 1000, got {text!r}")
    return Fraction(text).limit_denominator(1001)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="VIDEO_OR_FOLDER")
    objects = parser.add_argument_group("objects", "Each flag belongs to the --object before it.")
    flags: list[tuple[str, Any, str, str]] = [
        ("--object", _name, "NAME", "starts an object, or a further prompt for it; one needs none"),
        ("--frame", _count, "N", "the frame that the prompt is on (default: 0, the first)"),
        *(
            (flag, _segment.numbers(form), form, purpose)
            for flag, form, purpose in _segment.PROMPTS
        ),
        ("--from-mask", Path, "MASK.png", "a picture that is black except on the object"),
    ]
    for flag, kind, form, purpose in flags:
        objects.add_argument(
            flag, type=kind, action=_InOrder, dest="mentions", metavar=form, help=purpose
        )
    add = parser.add_argument
    add("--masks", type=Path, metavar="DIR", help="write a PNG a frame; in DIR/NAME if named")
    add("--json", type=Path, metavar="OUT.json", help="write the masks as COCO JSON with RLE")
    add("--overlay", type=Path, metavar="OUT.mp4", help="write a video with the masks drawn on it")
    add("--fps", type=_rate, help="the overlay's frames a second (default: the video's, or 25)")
    add("--size", type=_count, metavar="N", help="the model's input side, such as 512 for speed")
    add("--fill-holes", type=_count, default=0, metavar="N", help="of up to N logits, such as 8")
    add("--skip-damaged", action="store_true", help="leave out frames that cannot be decoded")
    add(
        "--resume",
        action="store_true",
        help="refuse to start over if the unfinished run in these outputs had other settings; "
        "the same command always goes on where it stopped",
    )
    _segment.declare_model(parser)


def read_prompts(arguments: argparse.Namespace) -> tuple[list[str], dict[int, dict[str, Prompt]]]:
    """The objects' names, and their prompts by frame."""
    mentions: list[Mention] = arguments.mentions or [Mention(None)]
    if mentions[0].name is None and len(mentions) > 1:
        raise ValueError("Put --object NAME before that object's --point, --box or --frame.")
    names = list(dict.fromkeys(mention.name or UNNAMED for mention in mentions))
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"Names must differ in more than their case, but are {', '.join(names)}.")
    prompts: dict[int, dict[str, Prompt]] = {}
    for mention in mentions:
        name, frame = mention.name or UNNAMED, mention.once("frame", 0)
        if name in prompts.setdefault(frame, {}):
            raise ValueError(f"{name!r} is prompted twice on frame {frame}.")
        prompts[frame][name] = mention.prompt()
    return names, prompts
