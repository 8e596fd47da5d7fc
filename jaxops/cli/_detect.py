"""`jaxops detect`, and the detector behind `--text` in the other commands."""

import argparse
import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from jaxops._core import options
from jaxops._core.files import replacing
from jaxops._saving import load
from jaxops.checkpoint._folder import Checkpoint
from jaxops.media import draw_boxes, read_image
from jaxops.media._coco import CocoWriter
from jaxops.media._write import check_destination, check_distinct, write_image
from jaxops.models import Detections, GroundingDino, RfDetr
from jaxops.models.detection._text import as_phrases

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-tiny"
NOTHING = "Found nothing. A lower --threshold finds more."
_NO_TEXT = 'Say what to look for with --text, as in --text "cat. remote control".'
_FLAGS = "detector", "threshold", "detector_size"


def declare_detector(parser: argparse.ArgumentParser, *aliases: str) -> None:
    """`aliases` are further flags for the model and its size."""
    add = parser.add_argument_group("detector").add_argument
    add("--text", help='what to look for, with full stops between phrases: "cat. remote control"')
    add(
        *aliases[:1],
        "--detector",
        dest="detector",
        metavar="NAME",
        help="Grounding DINO or RF-DETR: a hub name, a folder, or a file from jaxops.save "
        f"(default: {DEFAULT_DETECTOR})",
    )
    add(
        "--threshold",
        type=float,
        metavar="SCORE",
        help="keep what scores above this (default: 0.35, or 0.5 for RF-DETR)",
    )
    add(
        *aliases[1:],
        "--detector-size",
        dest="detector_size",
        type=int,
        metavar="N",
        help="the shorter side that the detector sees; less is faster",
    )


def declare_detect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("--json", type=Path, metavar="OUT.json", help="write the boxes as COCO")
    parser.add_argument(
        "--overlay", type=Path, metavar="OUT.png", help="write the picture with the boxes on it"
    )
    declare_detector(parser, "--model", "--size")


def phrases_of(arguments: argparse.Namespace, *more_flags: str) -> tuple[str, ...] | None:
    """Those of `--text`, each once. Without it, the flags that depend on it are refused."""
    if arguments.threshold is not None:
        options.fraction("jaxops", "--threshold", arguments.threshold)
    if arguments.text is not None:
        phrases = as_phrases("--text", arguments.text)
        return tuple({phrase.casefold(): phrase for phrase in phrases}.values())
    for flag in (*_FLAGS, *more_flags):
        if getattr(arguments, flag) is not None:
            raise ValueError(f"--{flag.replace('_', '-')} needs --text, to say what to look for.")
    return None


def load_detector(arguments: argparse.Namespace) -> GroundingDino | RfDetr:
    name = arguments.detector or DEFAULT_DETECTOR
    if Path(name).expanduser().is_file():
        detector = load(name)
        if not isinstance(detector, GroundingDino | RfDetr):
            raise TypeError(f"{name} holds a {type(detector).__name__}, and not a detector.")
    elif Checkpoint(name, None).config.model_type in RfDetr._TYPES:
        detector = RfDetr.from_pretrained(name)
    else:
        detector = GroundingDino.from_pretrained(name)
    if arguments.text is None and isinstance(detector, GroundingDino):
        raise ValueError(_NO_TEXT)
    return detector


def finder(
    detector: GroundingDino | RfDetr, arguments: argparse.Namespace
) -> Callable[[np.ndarray], Detections]:
    phrases = None if arguments.text is None else phrases_of(arguments)
    threshold = () if arguments.threshold is None else (arguments.threshold,)
    detect: Callable[..., Detections] = partial(detector.detect, size=arguments.detector_size)
    return lambda image: detect(image, phrases, *threshold)


def printable(label: str) -> str:
    """A class's name comes from a checkpoint, and must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "_", label)


def detect(arguments: argparse.Namespace) -> None:
    """Find the things in a picture that a text names."""
    if arguments.text is None and arguments.detector is None:
        raise ValueError(_NO_TEXT)
    phrases = None if arguments.text is None else phrases_of(arguments)
    if arguments.json:
        check_destination(arguments.json, (".json",))
    if arguments.overlay:
        check_destination(arguments.overlay)
    check_distinct(arguments.image, arguments.json, arguments.overlay)
    image, detector = read_image(arguments.image), load_detector(arguments)
    found = finder(detector, arguments)(image)
    boxes = found.boxes.clip(0, image.shape[1::-1] * 2)
    for box, score, label in zip(boxes, found.scores, found.labels, strict=True):
        print(f"{printable(label)}: {score:.2f} at {','.join(f'{x:.0f}' for x in box)}")
    if not found:
        print(NOTHING)
    if arguments.json:
        names = detector.labels if isinstance(detector, RfDetr) else phrases or ()
        with replacing(arguments.json) as draft, closing(CocoWriter(draft, names)) as writer:
            file, size = arguments.image.name, image.shape[:2]
            writer.add_boxes(0, file, size, boxes, found.scores, found.labels)
        print(f"Wrote {arguments.json}")
    if arguments.overlay:
        write_image(arguments.overlay, draw_boxes(image, boxes, found.labels, found.scores))
        print(f"Wrote {arguments.overlay}")
