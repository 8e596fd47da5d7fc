"""`jaxops upsample`."""

import argparse
import math
from pathlib import Path

import jax
import numpy as np

from jaxops._core.files import replacing
from jaxops.media import feature_pictures, read_image
from jaxops.media._pixels import to_pixels
from jaxops.media._write import check_destination, check_distinct, write_image
from jaxops.models import Dinov2, Naf

_LARGEST_SIDE, _MOST_PIXELS = 2048, 2**22
_NO_WEIGHTS = (
    "Pass NAF's weights with --weights FILE. The official ones are naf_release.pth, among the "
    "releases of https://github.com/valeoai/NAF. To train your own, run "
    "`jaxops train-naf PHOTO ... --output naf.safetensors`."
)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def declare_backbone(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backbone",
        default="facebook/dinov2-small",
        help="a DINOv2 model's hub name or folder (default: %(default)s)",
    )


def declare_upsample(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="of NAF: safetensors or .pth")
    parser.add_argument(
        "--features",
        type=Path,
        metavar="OUT.npy",
        help="write the f32 [height, width, channels] map",
    )
    parser.add_argument(
        "--picture",
        type=Path,
        metavar="OUT.png",
        help="write the principal components, coarse beside fine. With neither output named, both "
        "go to the current folder, as IMAGE's name with -features.npy and -features.png",
    )
    parser.add_argument(
        "--size",
        type=positive,
        default=448,
        help="the result's longer side, rounded to whole patches (default: %(default)s)",
    )
    declare_backbone(parser)


def _grid(shape: tuple[int, ...], longer: int, patch: int, least: int) -> list[int]:
    """Patches along each side. A thin picture grows until a window fits, and keeps its shape."""
    scale = max(longer / patch / max(shape), least / min(shape))
    grid = [round(side * scale) for side in shape]
    if math.prod(grid) * patch**2 > _MOST_PIXELS:
        raise ValueError(
            f"The result would be {grid[1] * patch} x {grid[0] * patch} pixels, over the limit of "
            f"{_MOST_PIXELS // 10**6} megapixels. Crop the picture, or pass a smaller --size."
        )
    return grid


def upsample(arguments: argparse.Namespace) -> None:
    """Write a picture's DINOv2 features at full resolution, upsampled by NAF."""
    if arguments.weights is None:
        raise ValueError(_NO_WEIGHTS)
    if arguments.size > _LARGEST_SIDE:
        raise ValueError(f"--size is at most {_LARGEST_SIDE}, got {arguments.size}.")
    array, picture = arguments.features, arguments.picture
    if not (array or picture):
        array, picture = (Path(f"{arguments.image.stem}-features.{x}") for x in ("npy", "png"))
    if array:
        check_destination(array, (".npy",))
    if picture:
        check_destination(picture)
    check_distinct(arguments.image, arguments.weights, array, picture)
    image, naf = read_image(arguments.image), Naf.from_pretrained(arguments.weights)
    backbone = Dinov2.from_pretrained(arguments.backbone)

    patch = backbone.patch_size
    rows, columns = _grid(image.shape[:2], arguments.size, patch, naf.kernel_size)
    pixels = jax.device_put(to_pixels(image, (rows * patch, columns * patch)))
    coarse = backbone(pixels).features
    fine = np.asarray(naf.upsample(pixels, coarse))
    if not np.isfinite(fine.sum()):
        raise ValueError(f"The features are not finite; {arguments.weights} may be damaged.")
    print(f"Upsampled the features from {tuple(coarse.shape)} to {fine.shape}.")
    if array:
        with replacing(array) as draft, draft.open("wb") as file:
            np.save(file, fine)
        print(f"Wrote {array}")
    if picture:
        left, right = feature_pictures(np.asarray(coarse), fine)
        write_image(picture, np.hstack([left.repeat(patch, 0).repeat(patch, 1), right]))
        print(f"Wrote {picture}")
