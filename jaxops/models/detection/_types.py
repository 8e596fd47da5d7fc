"""What the detectors return."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Array, Float, Int

from jaxops._core.pytree import pytree, static
from jaxops.checkpoint._settings import setting


@dataclass(frozen=True)
class LossSettings:
    """The matching minimises a sum with the `cost`s, and the loss is a sum with the `weight`s.

    The defaults are Grounding DINO's.
    """

    class_cost: float = setting(1.0, "class_cost")
    l1_cost: float = setting(5.0, "bbox_cost")
    giou_cost: float = setting(2.0, "giou_cost")
    class_weight: float = setting(2.0, "class_loss_coefficient")
    l1_weight: float = setting(5.0, "bbox_loss_coefficient")
    giou_weight: float = setting(2.0, "giou_loss_coefficient")
    alpha: float = setting(0.25, "focal_alpha")
    auxiliary: bool = setting(False, "auxiliary_loss")


@pytree
class DetectorOutput:
    """What a call of `GroundingDino` or `RfDetr` returns, in f32.

    Attributes:
      logits: For each query, one for each class, or for each token. Those of padding are -inf.
      boxes: As (centre x, centre y, width, height), in shares of the unpadded picture.
      auxiliary_logits, auxiliary_boxes: The same after each decoder layer but the last.
      proposal_logits, proposal_boxes: The same before the first.
      selected: The pixel of the flattened feature maps that each query started from.
      phrases: The number of each token's phrase, or -1 if it is in none. `None` for classes.
      groups: How many equal runs of queries are each matched to the targets on their own.
      loss: The model's settings for `detection_loss`.
    """

    logits: Float[Array, "*b q t"]
    boxes: Float[Array, "*b q 4"]
    auxiliary_logits: Float[Array, "*b layers q t"]
    auxiliary_boxes: Float[Array, "*b layers q 4"]
    proposal_logits: Float[Array, "*b q t"]
    proposal_boxes: Float[Array, "*b q 4"]
    selected: Int[Array, "*b q"]
    phrases: Int[Array, "*b t"] | None
    groups: int = static()
    loss: LossSettings = static()


@dataclass(frozen=True, eq=False)
class Detections:
    """The things found in one picture, best first, as NumPy arrays.

    Attributes:
      boxes: As (x0, y0, x1, y1) in the picture's pixels. They may reach a little past its edges.
      scores: From 0 to 1.
      labels: Each box's phrase, or the name of its class.
      classes: The number of each label, among the phrases or the model's classes.
    """

    boxes: Float[np.ndarray, "n 4"]
    scores: Float[np.ndarray, "n"]
    labels: list[str]
    classes: Int[np.ndarray, "n"]

    def __len__(self) -> int:
        return len(self.boxes)

    @classmethod
    def _best(
        cls,
        boxes: np.ndarray,
        scores: np.ndarray,
        classes: np.ndarray,
        names: tuple[str, ...],
        size: tuple[int, ...],
        threshold: float,
    ) -> Self:
        """Of a model's raw boxes, those that score above `threshold`, in a picture of `size`."""
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > threshold)]
        centres, halves = boxes[order, :2], boxes[order, 2:] / 2
        corners = np.hstack([centres - halves, centres + halves]) * np.array(size[::-1] * 2, "f4")
        return cls(corners, scores[order], [names[i] for i in classes[order]], classes[order])


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
