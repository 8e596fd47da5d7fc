"""`jaxops train-naf`: the authors' recipe, at a size that suits a CPU. See docs/naf.md."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.extras import require
from jaxops.cli._upsample import declare_backbone, positive
from jaxops.media import read_image
from jaxops.media._pixels import to_pixels
from jaxops.media._write import check_destination, check_distinct
from jaxops.models import Dinov2, Naf
from jaxops.nn._resize import bilinear

_TARGET, _GUIDE, _BATCH = 32, 128, 4  # The target's side in patches, and the guide's in pixels.


class _Example(NamedTuple):
    guide: Any
    coarse: Any  # The features of the image at half its size.
    target: Any


def declare_train_naf(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, nargs="+", metavar="PHOTO")
    parser.add_argument("--output", type=Path, required=True, metavar="OUT.safetensors")
    parser.add_argument(
        "--held-out",
        type=Path,
        nargs="+",
        default=[],
        metavar="PHOTO",
        help="report the error on these",
    )
    for flag, default, purpose in (
        ("--steps", 400, "of four crops each"),
        ("--crops", 96, "to draw from the photos; each takes 2 MB"),
        ("--channels", 64, "of the guide; the official model has 256"),
    ):
        text = f"{purpose} (default: %(default)s)"
        parser.add_argument(flag, type=positive, default=default, help=text)
    parser.add_argument(
        "--rate",
        type=float,
        default=3e-3,
        help="AdamW's; the authors' is 2e-4 (default: %(default)s)",
    )
    declare_backbone(parser)


@jax.jit
def _from_pixels(backbone: Dinov2, pixels: Array) -> _Example:
    half = bilinear(pixels, (len(pixels) // 2,) * 2)
    return _Example(
        bilinear(pixels, (_GUIDE, _GUIDE)), backbone(half).features, backbone(pixels).features
    )


def _example(backbone: Dinov2, photo: np.ndarray, rng: np.random.Generator | None) -> _Example:
    """From a random square of the photo, perhaps mirrored, or with no `rng` the middle one."""
    side = min(photo.shape[:2])
    top, left = (np.array(photo.shape[:2]) - side) // 2
    if rng is not None:
        side = rng.integers(-(-side // 2), side + 1)
        top, left = rng.integers(np.array(photo.shape[:2]) - side + 1)
        photo = photo[:, :: rng.choice([1, -1])]
    square = photo[top : top + side, left : left + side]
    return jax.device_get(_from_pixels(backbone, to_pixels(square, _TARGET * backbone.patch_size)))


def _error(naf: Naf, example: _Example) -> Array:
    return jnp.square(naf.upsample(example.guide, example.coarse, _TARGET) - example.target).mean()


def _train(naf: Naf, examples: Sequence[_Example], steps: int, rate: float) -> Naf:
    optax, rng = require("optax", "train"), np.random.default_rng(1)
    optimizer = optax.adamw(rate, weight_decay=1e-5)

    @jax.jit
    def step(naf: Naf, state: Any, batch: _Example) -> tuple:
        error, gradient = jax.value_and_grad(_error)(naf, batch)
        updates, state = optimizer.update(gradient, state, naf)
        return optax.apply_updates(naf, updates), state, error

    state = jax.jit(optimizer.init)(naf)
    for _ in require("tqdm", "train").trange(steps, desc="Training", disable=None):
        chosen = [examples[i] for i in rng.integers(len(examples), size=_BATCH)]
        naf, state, error = step(naf, state, jax.tree.map(lambda *xs: np.stack(xs), *chosen))
        if not np.isfinite(error):
            raise ValueError("The training diverged. Pass a lower --rate.")
    return naf


def train_naf(arguments: argparse.Namespace) -> None:
    """Train a small NAF on the DINOv2 features of some photos, for `jaxops upsample`."""
    if not 0 < arguments.rate < 1:
        raise ValueError(f"--rate must be between 0 and 1, got {arguments.rate}.")
    check_destination(arguments.output, (".safetensors",))
    for path in (*arguments.photos, *arguments.held_out):
        check_distinct(path, arguments.output)
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file.")
    naf = jax.jit(lambda key: Naf.init(key, channels=arguments.channels))(jax.random.key(0))
    progress, rng = require("tqdm", "train").tqdm, np.random.default_rng(0)
    backbone = Dinov2.from_pretrained(arguments.backbone)
    held_out = [_example(backbone, read_image(path), None) for path in arguments.held_out]
    photos = np.resize(rng.permutation(len(arguments.photos)), arguments.crops)
    examples = [
        _example(backbone, read_image(arguments.photos[i]), rng)
        for i in progress(photos, desc="Encoding", disable=None)
    ]
    naf = _train(naf, examples, arguments.steps, arguments.rate)
    naf.save(arguments.output)
    print(f"Wrote {arguments.output}")
    for path, example in zip(arguments.held_out, held_out, strict=True):
        plain = np.square(bilinear(example.coarse, (_TARGET, _TARGET)) - example.target).mean()
        print(f"{path.name}: mean squared error {_error(naf, example):.3f} (bilinear: {plain:.3f})")
