"""`GroundingDino`: the network, with what it needs for checkpoints, pictures and phrases."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxops._core import options
from jaxops._core.pytree import pytree
from jaxops._core.selection import Implementation
from jaxops.checkpoint._names import Entry
from jaxops.checkpoint._pretrained import Pretrained
from jaxops.checkpoint._settings import Config
from jaxops.media._picture import as_picture
from jaxops.media._pixels import to_pixels
from jaxops.models.detection import _grounding_names as names
from jaxops.models.detection import _text
from jaxops.models.detection._grounding_network import GroundingNetwork, GroundingSettings
from jaxops.models.detection._types import Detections, sigmoid

_SHORTEST_TEXT = 16  # Tokens are padded to this many, or to a doubling of it.
# A side is padded to one of these multiples of the shorter side's limit, or to the longer's limit.
_PADDED_SIDES = 1 / 2, 1, 4 / 3, 3 / 2
_LARGEST_SIZE = 2048


def _fitted(shape: tuple[int, ...], shorter: int, longer: int) -> tuple[int, int]:
    """The largest size of that shape whose sides keep within the limits, rounded as DETR does."""
    low, high = sorted(shape)
    side = min(shorter, longer * low / high)
    fits = low == round(side) > shorter / 2
    sides = (low, high) if fits else (max(round(side), 1), int(side * high / low))
    sides = sides[0], min(sides[1], longer)
    return sides if shape[0] <= shape[1] else sides[::-1]


@pytree
class GroundingDino(GroundingNetwork, Pretrained):
    """Finds what a phrase names. It is Grounding DINO, such as "IDEA-Research/grounding-dino-tiny",
    or MM-Grounding-DINO.
    """

    _TITLE, _TYPES, _SETTINGS = "Grounding DINO", names.TYPES, GroundingSettings
    _RENAMES, _SIDE_FILES = names.RENAMES, names.SIDE_FILES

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

    def _tokens(self, name: str, phrases: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        ids, owners = _text.tokenize(name, self.tokenizer, phrases, self.longest_text)
        if ids.max() >= len(self.bert.words):
            raise ValueError(f"{name}: the tokenizer has words that this model does not have.")
        padded = min(max(_SHORTEST_TEXT, 2 ** math.ceil(math.log2(len(ids)))), self.longest_text)
        spare = 0, padded - len(ids)
        return np.pad(ids, spare, constant_values=_text.PAD), np.pad(
            owners, spare, constant_values=-1
        )

    def tokenize(self, phrases: str | Sequence[str]) -> Int[np.ndarray, "t"]:
        """The `input_ids` of a text, padded with 0 to one of a few lengths."""
        name = "GroundingDino.tokenize"
        return self._tokens(name, _text.as_phrases(name, phrases))[0]

    def preprocess(
        self, image: ArrayLike, size: int | None = None
    ) -> tuple[Float[np.ndarray, "h w 3"], Bool[np.ndarray, "h w"]]:
        """The `pixels` and `pixel_mask` of a uint8 picture, padded to one of nine shapes.

        Args:
          size: The limit of the shorter side, in place of the checkpoint's 800. That of the longer
            side changes in proportion.
        """
        image, (shorter, longer) = as_picture(image), self.size
        if size is not None:
            size = options.integer("GroundingDino", "size", size, 1, _LARGEST_SIZE)
            shorter, longer = size, longer * size // shorter
        fitted = _fitted(image.shape[:2], shorter, longer)
        sides = [*(math.ceil(shorter * share) for share in _PADDED_SIDES), longer]
        padding = [(0, min(x for x in sides if x >= n) - n) for n in fitted]
        pixels = np.pad(to_pixels(image, fitted), [*padding, (0, 0)])
        return pixels, np.pad(np.ones(fitted, bool), padding)

    def detect(
        self,
        image: ArrayLike,
        phrases: str | Sequence[str],
        threshold: float = 0.35,
        *,
        size: int | None = None,
        implementation: Implementation = None,
    ) -> Detections:
        """Finds the things that the phrases name, in a uint8 `[h, w, 3]` picture of any size.

        Args:
          phrases: A list, or one string such as "cat. remote control".
          threshold: A box's score, which is that of its best token, must be above it.
          size: See `preprocess`.
        """
        name = "GroundingDino.detect"
        threshold, image = options.fraction(name, "threshold", threshold), as_picture(image)
        phrases = _text.as_phrases(name, phrases)
        ids, owners = self._tokens(name, phrases)
        pixels, mask = self.preprocess(image, size)
        arrays: Any = pixels, ids, None, mask
        out = self(*arrays, implementation=implementation)
        logits = np.asarray(out.logits)
        classes = owners[np.where(owners >= 0, logits, -np.inf).argmax(-1)]
        scores = sigmoid(logits.max(-1))
        return Detections._best(
            np.asarray(out.boxes), scores, classes, phrases, image.shape[:2], threshold
        )
