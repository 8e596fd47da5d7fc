"""`RfDetr`: the network, with what it needs for checkpoints and pictures."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxops._core import options
from jaxops._core.pytree import pytree
from jaxops._core.selection import Implementation
from jaxops.checkpoint._names import Entry
from jaxops.checkpoint._pretrained import Pretrained
from jaxops.checkpoint._settings import Config, checked
from jaxops.media._picture import as_picture
from jaxops.media._pixels import to_pixels
from jaxops.models.detection import _processor
from jaxops.models.detection import _rf_names as names
from jaxops.models.detection._rf_network import RfDetrSettings, RfNetwork, class_head
from jaxops.models.detection._text import as_phrases
from jaxops.models.detection._types import Detections, sigmoid

_LARGEST_SIZE = 2048


@pytree
class RfDetr(RfNetwork, Pretrained):
    """Finds things of fixed classes. It is RF-DETR, such as "Roboflow/rf-detr-base"."""

    _TITLE, _TYPES, _SETTINGS = "RF-DETR", ("rf_detr",), RfDetrSettings
    _RENAMES, _SIDE_FILES = names.RENAMES, tuple(_processor.FILES)

    @classmethod
    def _read(cls, config: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return names.read_settings(config, tensors)

    @classmethod
    def _completed(cls, tensors: dict[str, Any]) -> dict[str, Any]:
        return names.completed(tensors)

    def _in_stored_form(self, tensors: dict[str, Any], stored: Set[str]) -> dict[str, Any]:
        return names.in_stored_form(tensors, stored)

    def _table(self) -> Entry:
        return names.table(self)

    def _owned(self) -> tuple[str, ...]:
        return names.OWNED

    def with_labels(self, key: Array, labels: Sequence[str]) -> Self:
        """A copy to fine-tune on other classes. Its class heads start afresh."""
        labels = checked(RfDetrSettings, "RfDetr.with_labels", {"labels": labels}).labels
        keys = jax.random.split(key, 1 + len(self.proposal_heads))
        last, *others = (class_head(own, self.queries.shape[-1], len(labels)) for own in keys)
        pairs = zip(self.proposal_heads, others, strict=True)
        heads = tuple(replace(head, class_head=own) for head, own in pairs)
        return replace(self, labels=labels, class_head=last, proposal_heads=heads)

    def preprocess(self, image: ArrayLike, size: int | None = None) -> Float[np.ndarray, "h w 3"]:
        """The `pixels` of a uint8 picture, which is stretched without antialiasing.

        Args:
          size: Their side, in place of the model's own.
        """
        step = self.backbone.patch_size * self.windows
        if size is not None and options.integer("RfDetr", "size", size, 1, _LARGEST_SIZE) % step:
            raise ValueError(f"RfDetr: `size` must be a multiple of {step}, got {size}.")
        return to_pixels(as_picture(image), size or (self.size[0], self.size[1]), antialias=False)

    def _classes(self, name: str, labels: Any) -> np.ndarray:
        if labels is None:
            return np.arange(len(self.labels))
        own, wanted = [x.casefold() for x in self.labels], as_phrases(name, labels)
        if unknown := [x for x in wanted if x.casefold() not in own]:
            raise ValueError(
                f"{name}: the model has no class {unknown[0]!r}. It has {', '.join(self.labels)}."
            )
        return np.flatnonzero(np.isin(own, [x.casefold() for x in wanted]))

    def detect(
        self,
        image: ArrayLike,
        labels: str | Sequence[str] | None = None,
        threshold: float = 0.5,
        *,
        size: int | None = None,
        implementation: Implementation = None,
    ) -> Detections:
        """Finds things in a uint8 `[h, w, 3]` picture of any size.

        A box is given once for each class that passes. There are no more boxes than queries.

        Args:
          labels: The classes to look for, by name. All unless given.
          threshold: A box's score must be above it.
          size: See `preprocess`.
        """
        name = "RfDetr.detect"
        threshold, image = options.fraction(name, "threshold", threshold), as_picture(image)
        classes = self._classes(name, labels)
        out = self(jnp.asarray(self.preprocess(image, size)), implementation=implementation)
        scores = sigmoid(np.asarray(out.logits)[:, classes])
        best = np.argsort(-scores, None, "stable")[: len(scores)]
        queries, columns = np.unravel_index(best, scores.shape)
        boxes, shape = np.asarray(out.boxes)[queries], image.shape[:2]
        return Detections._best(
            boxes, scores[queries, columns], classes[columns], self.labels, shape, threshold
        )
