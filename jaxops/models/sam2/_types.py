"""What SAM 2's network gives."""

from jaxtyping import Array, Float

from jaxops._core.pytree import pytree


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
