"""What SAM 2's methods take and give."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxops._core.pytree import pytree, static


@pytree
class Sam2Features:
    """An image's features at 1/4, 1/8 and 1/16 of the input's resolution."""

    fine: Float[Array, "*b 256 256 32"]
    medium: Float[Array, "*b 128 128 64"]
    coarse: Float[Array, "*b 64 64 256"]


@pytree
class Sam2Masks:
    """What `Sam2.decode` and `Sam2.track` give.

    Attributes:
      logits: Positive inside a mask, at 1/4 of the input's resolution.
      scores: Each mask's predicted IoU.
      object_score: A logit, positive if the object is in the picture.
    """

    logits: Float[Array, "*b n 256 256"]
    scores: Float[Array, "*b n"]
    object_score: Float[Array, "*b"]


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
