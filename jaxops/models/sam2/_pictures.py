"""Between a picture's pixels and the model's: done on the host, so no size is ever compiled."""

from typing import Any

import numpy as np

from jaxops.media._pixels import bilinear_taps, stretch
from jaxops.models.sam2._prompt_encoder import BOX_LABELS, FED_BACK, PADDING
from jaxops.models.sam2._prompts import EncodedImage, Prompt

# Points are padded to this many, or a doubling of it, so that a further click compiles nothing.
# With the decoder's 8 other tokens they fill whole vectors.
_POINT_SLOTS = 24
_MASK_LOGIT = 10.0  # What a boolean mask prompt becomes inside; its negative outside.
_FILLED_LOGIT = 0.1
_STRIP_PIXELS = 1 << 16  # Masks are enlarged in strips that stay in cache.


def size_of(picture: np.ndarray | EncodedImage) -> tuple[int, int]:
    return picture.size if isinstance(picture, EncodedImage) else picture.shape[:2]


def _numbers(name: str, value: Any, shape: str, fits: Any) -> np.ndarray:
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"`{name}` must be {shape}, got {value!r}.") from None
    if not fits(array):
        raise ValueError(f"`{name}` must be {shape}, got shape {array.shape}.")
    return array


def _clicks(prompt: Prompt, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    given: Any = [] if prompt.points is None else prompt.points
    points = _numbers(
        "points", given, "a list of (x, y)", lambda a: a.shape == (0,) or a.shape[1:] == (2,)
    ).reshape(-1, 2)
    given = np.ones(len(points)) if prompt.labels is None else prompt.labels
    labels = _numbers("labels", given, "a list of 0 and 1", lambda a: a.ndim == 1)
    if len(labels) != len(points):
        raise ValueError(f"There are {len(points)} points but {len(labels)} labels.")
    if not np.isin(labels, (0, 1)).all():
        raise ValueError(f"`labels` must be 1 (on the object) or 0 (not on it), got {given}.")
    for x, y in points:
        if not (0 <= x < width and 0 <= y < height):
            raise ValueError(
                f"The point ({x:g}, {y:g}) is outside the picture, which is "
                f"{width} wide and {height} high."
            )
    return points, labels


def _corners(box: Any, height: int, width: int) -> np.ndarray:
    x0, y0, x1, y1 = _numbers("box", box, "(x0, y0, x1, y1)", lambda a: a.shape == (4,))
    if not (x0 < x1 and y0 < y1):
        raise ValueError(f"The box ({x0:g}, {y0:g}, {x1:g}, {y1:g}) must have x0 < x1 and y0 < y1.")
    # A detector's boxes often reach a little past the picture.
    corners = np.array([[x0, y0], [x1, y1]]).clip(0, (width, height))
    if (corners[0] == corners[1]).any():
        raise ValueError(
            f"The box ({x0:g}, {y0:g}, {x1:g}, {y1:g}) is outside the picture, which is "
            f"{width} wide and {height} high."
        )
    return corners


def has_area(boxes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Whether each of `[n, 4]` covers some of a picture of `size`, and so can be a prompt."""
    clipped = boxes.clip(0, size[::-1] * 2)
    return (clipped[:, 0] < clipped[:, 2]) & (clipped[:, 1] < clipped[:, 3])


def _mask_logits(mask: Any, size: tuple[int, int], side: int) -> np.ndarray:
    mask = np.asarray(mask)
    if mask.dtype == bool and mask.shape == size:
        inside = stretch(mask * np.uint8(255), side) / np.float32(255)
        return (2 * inside - 1) * _MASK_LOGIT
    if mask.dtype.kind == "f" and mask.shape == (side, side) and np.isfinite(mask).all():
        return mask.astype(np.float32)
    raise ValueError(
        f"`mask` must be booleans of the picture's shape {size} or finite logits of shape "
        f"{(side, side)}, got {mask.dtype} of shape {mask.shape}."
    )


def check_prompt(prompt: Prompt, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The clicks and the box's corners, with their labels."""
    points, labels = _clicks(prompt, *size)
    if prompt.box is not None:
        points = np.concatenate([points, _corners(prompt.box, *size)])
        labels = np.concatenate([labels, BOX_LABELS])
    if len(points) == 0 and prompt.mask is None:
        raise ValueError("A prompt needs points, a box or a mask.")
    return points, labels


def _padded(points: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    slots = _POINT_SLOTS
    while slots < len(points):
        slots *= 2
    spare = (0, slots - len(points))
    return {
        "points": np.pad(points, (spare, (0, 0))).astype(np.float32),
        "labels": np.pad(labels, spare, constant_values=PADDING).astype(np.int32),
    }


def to_model(prompt: Prompt, size: tuple[int, int], side: int) -> dict[str, np.ndarray]:
    """A checked prompt as padded points, labels and mask logits for a `side` by `side` input."""
    points, labels = check_prompt(prompt, size)
    arrays = _padded(points * side / size[::-1], labels)
    if prompt.mask is not None:
        arrays["mask"] = _mask_logits(prompt.mask, size, side // 4).clip(-FED_BACK, FED_BACK)
    return arrays


def to_video_model(prompt: Prompt | None, size: tuple[int, int], side: int) -> dict[str, Any]:
    """The arguments of `Sam2.track`, which have the same shapes with a prompt and with none."""
    points, labels = (
        (np.zeros((0, 2)), np.zeros(0)) if prompt is None else check_prompt(prompt, size)
    )
    arrays = _padded(points * side / size[::-1], labels)
    if prompt is None or prompt.mask is None:
        return arrays | {"mask": np.full((side, side), -1, np.int8)}
    if len(points):
        raise ValueError(
            "In a video, a prompt is a mask, or else points and a box. To refine a mask, "
            "give it first and then pass the clicks to `correct`."
        )
    mask = np.asarray(prompt.mask)
    if mask.dtype == bool and mask.shape == size:
        inside = stretch(mask.astype(np.float32), side) >= 0.5
    else:
        inside = to_masks(_mask_logits(mask, size, side // 4)[None], (side, side))[0]
    return arrays | {"mask": inside.astype(np.int8)}


def fill_holes(logits: np.ndarray, largest: int) -> np.ndarray:
    """Makes each patch of background of up to that many logits positive. Corners join patches."""
    if not largest:
        return logits
    from scipy import ndimage  # Slow to import, and nothing else needs it.

    patches, _ = ndimage.label(logits <= 0, np.ones((3, 3)))
    is_hole = (patches > 0) & (np.bincount(patches.ravel())[patches] <= largest)
    return np.where(is_hole, np.float32(_FILLED_LOGIT), logits)


def to_masks(logits: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Where logits `[n, h, w]` are positive after a bilinear resize without antialiasing."""
    masks = np.empty((len(logits), *size), bool)
    for x in range(0, size[1], _STRIP_PIXELS // 16):
        columns = slice(x, x + _STRIP_PIXELS // 16)
        left, right, s = bilinear_taps(logits.shape[2], size[1], columns)
        height = _STRIP_PIXELS // len(s)
        for small, mask in zip(logits, masks, strict=True):
            wide = small.take(left, 1) * (1 - s) + small.take(right, 1) * s
            for y in range(0, size[0], height):
                rows = slice(y, y + height)
                top, bottom, t = bilinear_taps(len(small), size[0], rows)
                t = t[:, None]
                mask[rows, columns] = wide[top] * (1 - t) > wide[bottom] * -t
    return masks
