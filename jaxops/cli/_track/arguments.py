"""The command's arguments."""

import argparse
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxops.cli import _detect, _segment
from jaxops.cli._track.objects import Mention
from jaxops.models.sam2._roster import EVERY, LIMIT, PATIENCE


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
        (
            "--from-mask",
            Path,
            "MASK.png",
            "a mask; one with several labels gives an object for each",
        ),
    ]
    for flag, kind, form, purpose in flags:
        objects.add_argument(
            flag, type=kind, action=_InOrder, dest="mentions", metavar=form, help=purpose
        )
    add = parser.add_argument
    add("--masks", type=Path, metavar="DIR", help="write a PNG a frame; in DIR/NAME if named")
    add("--json", type=Path, metavar="OUT.json", help="write the masks as COCO JSON with RLE")
    add("--overlay", type=Path, metavar="OUT.mp4", help="write a video with the masks drawn on it")
    add(
        "--fps",
        type=_rate,
        help="the overlay's frames a second (default: the video's timing, or 25)",
    )
    add("--fill-holes", type=_count, default=0, metavar="N", help="of up to N logits, such as 8")
    add("--skip-damaged", action="store_true", help="leave out frames that cannot be decoded")
    add(
        "--resume",
        action="store_true",
        help="refuse to start over if the unfinished run in these outputs had other settings; "
        "the same command always goes on where it stopped",
    )
    _segment.declare_model(parser)
    _detect.declare_detector(parser)
    for flag, purpose, default in (
        ("--every", "detect on one frame in so many", EVERY),
        ("--patience", "retire an object that is gone for more frames than this", PATIENCE),
        ("--limit", "follow no more objects at one time", LIMIT),
    ):
        add(flag, type=_count, metavar="N", help=f"with --text, {purpose} (default: {default})")
