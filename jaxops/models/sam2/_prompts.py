"""What SAM 2's methods for pictures take and give."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from jaxops._core.pytree import pytree, static
from jaxops.models.sam2._types import Sam2Features


@pytree
class EncodedImage:
    """A picture's features and its (height, width). It stands in for the picture in `segment`."""

    features: Sam2Features
    size: tuple[int, int] = static()


@dataclass(frozen=True, eq=False)
class Prompt:
    """One object, in the picture's pixel coordinates.

    Attributes:
      points: Clicks, each (x, y).
      labels: For each click, 1 if it is on the object and 0 if not. All 1 unless given.
      box: (x0, y0, x1, y1). It is clipped to the picture.
      mask: A boolean mask of the picture's size, or one mask's `Segmentation.logits`.
    """

    points: ArrayLike | None = None
    labels: ArrayLike | None = None
    box: ArrayLike | None = None
    mask: ArrayLike | None = None


@dataclass(frozen=True, eq=False)
class Segmentation:
    """One object's candidate masks, or all of a picture's objects: best first, as NumPy arrays.

    Attributes:
      masks: At the picture's size.
      scores: Each mask's predicted IoU.
      logits: At the model's resolution. Pass one as `mask` to refine it with further clicks.
    """

    masks: Bool[np.ndarray, "n h w"]
    scores: Float[np.ndarray, "n"]
    logits: Float[np.ndarray, "n 256 256"]
