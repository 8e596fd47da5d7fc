"""`jaxops segment` and `jaxops demo`."""

import argparse
from collections.abc import Callable
from contextlib import closing
from itertools import compress
from pathlib import Path

import numpy as np

from jaxops._core.extras import require
from jaxops._core.files import replacing
from jaxops.cli import _detect
from jaxops.media import draw_boxes, overlay, read_image
from jaxops.media._coco import CocoWriter
from jaxops.media._write import (
    LOSSLESS,
    check_destination,
    check_distinct,
    write_image,
    write_labels,
)
from jaxops.models import Prompt, Sam2
from jaxops.models.sam2._checks import check_side
from jaxops.models.sam2._pictures import check_prompt, has_area

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
_MOST_THINGS = 255  # A palette has no more labels.
PROMPTS = (
    ("--point", "X,Y", "a pixel on the object, from the upright picture's top left; repeatable"),
    ("--exclude", "X,Y", "a pixel that is not on the object; repeatable"),
    ("--box", "X0,Y0,X1,Y1", "a box around the object"),
)


def numbers(form: str) -> Callable[[str], list[float]]:
    def parse(text: str) -> list[float]:
        try:
            values = [float(part) for part in text.split(",")]
        except ValueError:
            values = []
        if len(values) != len(form.split(",")):
            raise argparse.ArgumentTypeError(f"expected {form}, got {text!r}")
        return values

    return parse


def declare_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)"
    )
    parser.add_argument(
        "--size",
        type=int,
        metavar="N",
        help="the side that the model sees: 512 for speed, or the one that it was tuned at",
    )
    parser.add_argument("--revision", help="a branch, tag or commit of a model on the hub")
    parser.add_argument(
        "--int8",
        action="store_true",
        help="multiply in 8 bits: faster on a CPU, a little less exact",
    )


def check_size(arguments: argparse.Namespace) -> None:
    if arguments.size is not None:
        check_side("--size", arguments.size)


def load_model(arguments: argparse.Namespace) -> Sam2:
    return Sam2.from_pretrained(arguments.model, revision=arguments.revision, int8=arguments.int8)


def _declare_shared(parser: argparse.ArgumentParser, default_overlay: str | None) -> None:
    parser.add_argument(
        "--mask",
        type=Path,
        metavar="OUT.png",
        help="write the mask: 255 on the object and 0 off it, or with --text a label for each",
    )
    parser.add_argument(
        "--overlay",
        type=Path,
        default=default_overlay,
        metavar="OUT.png",
        help="write the picture with the mask drawn on it"
        + (" (default: %(default)s)" if default_overlay else ""),
    )
    declare_model(parser)


def declare_demo(parser: argparse.ArgumentParser) -> None:
    _declare_shared(parser, "jaxops-demo.png")


def declare_segment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE")
    for flag, form, purpose in PROMPTS:
        parser.add_argument(
            flag, type=numbers(form), action="append", default=[], metavar=form, help=purpose
        )
    _declare_shared(parser, None)
    parser.add_argument(
        "--json", type=Path, metavar="OUT.json", help="with --text, write each mask as COCO RLE"
    )
    _detect.declare_detector(parser)


def demo(arguments: argparse.Namespace) -> None:
    """Segment a built-in photo."""
    _check_outputs(arguments)
    photo = require("skimage.data", "demo").astronaut()
    _run(arguments, photo, Prompt(points=[(225, 120), (150, 330), (262, 400), (140, 495)]))


def segment(arguments: argparse.Namespace) -> None:
    """Segment one object in a picture from clicks or a box, or all that a text names."""
    if phrases := _detect.phrases_of(arguments, "json"):
        return _segment_text(arguments, phrases)
    if not (arguments.point or arguments.box):
        raise ValueError("Say which object with --point X,Y, --box X0,Y0,X1,Y1 or --text.")
    if len(arguments.box) > 1:
        raise ValueError(f"An object has one --box, but {len(arguments.box)} were given.")
    _check_outputs(arguments, arguments.image)
    labels = [1] * len(arguments.point) + [0] * len(arguments.exclude)
    prompt = Prompt(arguments.point + arguments.exclude, labels, *arguments.box)
    _run(arguments, read_image(arguments.image), prompt)


def _segment_text(arguments: argparse.Namespace, phrases: tuple[str, ...]) -> None:
    if arguments.point or arguments.exclude or arguments.box:
        raise ValueError("--text cannot be combined with --point, --exclude or --box.")
    _check_outputs(arguments, arguments.image, json=arguments.json)
    check_size(arguments)
    image = read_image(arguments.image)
    found = _detect.finder(_detect.load_detector(arguments), arguments)(image)
    if len(found) > _MOST_THINGS:
        raise ValueError(f"Found {len(found)} things, over {_MOST_THINGS}. Raise --threshold.")
    usable = has_area(found.boxes, image.shape[:2])
    boxes, scores = found.boxes[usable], found.scores[usable]
    labels, masks = (
        list(compress(found.labels, usable)),
        np.zeros((len(boxes), *image.shape[:2]), bool),
    )
    if labels:
        sam = load_model(arguments)
        encoded = sam.encode_image(image, arguments.size)
        for number, (box, label, score) in enumerate(zip(boxes, labels, scores, strict=True)):
            masks[number] = sam.segment(encoded, box=box).masks[0]
            share = f"{masks[number].mean():.1%} of the picture"
            print(f"{number + 1}: {_detect.printable(label)}, scoring {score:.2f}, covers {share}.")
    else:
        print(_detect.NOTHING)
    if arguments.mask:
        numbers = np.zeros(image.shape[:2], np.uint8)
        for index in np.argsort(-masks.sum((1, 2)), kind="stable"):  # Small things go on top.
            numbers[masks[index]] = index + 1
        write_labels(arguments.mask, numbers)
    if arguments.json:
        with replacing(arguments.json) as draft, closing(CocoWriter(draft, phrases)) as writer:
            writer.add(0, arguments.image.name, masks, scores, labels)
    if arguments.overlay:
        write_image(arguments.overlay, draw_boxes(overlay(image, masks), boxes, labels, scores))
    for path in filter(None, (arguments.mask, arguments.json, arguments.overlay)):
        print(f"Wrote {path}")


def _check_outputs(arguments: argparse.Namespace, *inputs: Path, json: Path | None = None) -> None:
    outputs = [path for path in (arguments.mask, arguments.overlay, json) if path]
    if not outputs:
        raise ValueError("Say where the result goes with --mask OUT.png or --overlay OUT.png.")
    if arguments.mask:
        check_destination(arguments.mask, LOSSLESS)
    if arguments.overlay:
        check_destination(arguments.overlay)
    if json:
        check_destination(json, (".json",))
    check_distinct(*inputs, *outputs)


def _run(arguments: argparse.Namespace, image: np.ndarray, prompt: Prompt) -> None:
    check_prompt(prompt, image.shape[:2])  # Before a download that may be long.
    check_size(arguments)
    (result,) = load_model(arguments).segment_objects(image, [prompt], size=arguments.size)
    mask = result.masks[0]
    print(
        f"The mask covers {mask.mean():.1%} of the picture; predicted IoU {result.scores[0]:.2f}."
    )
    if arguments.mask:
        write_image(arguments.mask, mask * np.uint8(255))
        print(f"Wrote {arguments.mask}")
    if arguments.overlay:
        write_image(arguments.overlay, overlay(image, mask))
        print(f"Wrote {arguments.overlay}")
